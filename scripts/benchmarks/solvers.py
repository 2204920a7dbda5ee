"""Time `cpid.solve` beside every mode of QuantEcon, mdpsolver and SciPy, to a true error of 1e-6.

    pip install ".[benchmark]"
    python scripts/benchmarks/solvers.py [examples random full iterations] [--states 10000 100000 1000000]

`examples` are the built-in MDPs, `random` are sparse with a reward on every pair, and `full` are (S, A, S) arrays with
no zeros. `iterations` times `pid_vi` beside `vi` instead. mdpsolver is left out where it is not installed.

Times are CPU seconds on one thread, from the same matrix, so each solver's conversion is included. Each
mode runs in a forked process that is stopped once it is slower than the best peer so far, or than
`--timeout-factor` times cpid. A peer gets the loosest tolerance from 1e-4 down that gives the required error.
"""

import os

os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"))

import argparse
import math
import multiprocessing
import signal
import time
from functools import partial
from importlib.util import find_spec
from itertools import product
from statistics import geometric_mean

import numpy as np
import quantecon
from scipy import sparse
from scipy.sparse import linalg
lazy import mdpsolver

import cpid
from cpid.tabular.mdp import examples

ERROR = 1e-6
KINDS = ("examples", "random", "full", "iterations")
FAMILIES = {
    "chain": (examples.make_chain_walk, 0),
    "garnet": (examples.make_garnet, 0),
    "grid": (lambda states: examples.make_slippery_grid(round(states**0.5)), "uniform"),
}


def restrict_to_policy(policy, transitions, rewards):
    states, actions = rewards.shape
    if policy is None:
        return transitions, rewards
    if policy == 0:
        return transitions[::actions], rewards[:, :1]
    policy_matrix = sparse.kron(sparse.eye_array(states), np.full((1, actions), 1 / actions), format="csr")
    return policy_matrix @ transitions, rewards.mean(axis=1, keepdims=True)


def solve_with_quantecon(method, transitions, rewards, discount, tolerance):
    if sparse.issparse(transitions):
        states, actions = np.divmod(np.arange(rewards.size), rewards.shape[1])
        model = quantecon.markov.DiscreteDP(rewards.ravel(), sparse.csr_matrix(transitions), discount, states, actions)
    else:
        model = quantecon.markov.DiscreteDP(rewards, transitions, discount)
    return model.solve(method, epsilon=2 * tolerance, max_iter=10**6).v


def solve_with_mdpsolver(algorithm, update, transitions, rewards, discount, tolerance):
    pointers, actions = transitions.indptr.tolist(), rewards.shape[1]

    def to_nested_lists(entries):
        rows = [entries[pointers[row] : pointers[row + 1]] for row in range(rewards.size)]
        return [rows[first : first + actions] for first in range(0, len(rows), actions)]

    model = mdpsolver.model()
    probabilities, columns = to_nested_lists(transitions.data.tolist()), to_nested_lists(transitions.indices.tolist())
    model.mdp(discount, rewards.tolist(), tranMatProbs=probabilities, tranMatColumns=columns)
    model.solve(algorithm, tolerance, update, parallel=False, makeFinalCheck=False)
    return np.array(model.getValueVector())


def solve_with_scipy(method, transitions, rewards, discount, tolerance):
    system = sparse.eye_array(len(rewards), format="csr") - discount * transitions
    if method is linalg.spsolve:
        return method(system.tocsc(), rewards[:, 0])
    return method(system, rewards[:, 0], rtol=0, atol=tolerance)[0]


def list_peer_solvers(family: str, task: str) -> dict:
    """The solver that is likely to be fastest comes first, so that the rest can be stopped early."""
    solvers = {f"QuantEcon {name}": partial(solve_with_quantecon, name) for name in ("mpi", "vi", "pi")}
    for algorithm, update in (("mpi", "standard"), ("mpi", "gs"), ("pi", "standard"), ("vi", "standard"), ("vi", "gs")):
        if find_spec("mdpsolver") and family != "full":
            solvers[f"mdpsolver {algorithm} {update}"] = partial(solve_with_mdpsolver, algorithm, update)
    if task == "evaluation":
        for method in (linalg.bicgstab, linalg.spsolve, linalg.lgmres):
            solvers[f"SciPy {method.__name__}"] = partial(solve_with_scipy, method)
    first = {
        ("chain", "evaluation"): "SciPy spsolve",
        ("grid", "evaluation"): "SciPy bicgstab",
    }
    return dict(sorted(solvers.items(), key=lambda solver: solver[0] != first.get((family, task))))


def time_solver(solve, exact, timeout=0.0):
    """Return the CPU seconds of `solve` and its true error, or infinity and 0 if it exceeds `timeout`."""
    result = multiprocessing.Array("d", [math.inf, 0.0])

    def run_timed():
        for _ in range(3):  # A quick solve is repeated: the first includes the fork's page faults.
            signal.setitimer(signal.ITIMER_PROF, timeout + 0.02 if timeout else 0)
            start = time.thread_time()
            values = solve()
            result[:] = min(result[0], time.thread_time() - start), np.nan_to_num(abs(values - exact).max(), nan=1)
            if result[0] > 0.3:
                break

    process = multiprocessing.get_context("fork").Process(target=run_timed)
    process.start()
    process.join()
    return result[:]


def compare_solvers(family, transitions, rewards, task, discount, timeout_factor):
    policy = FAMILIES[family][1] if task == "evaluation" else None
    solve = partial(cpid.solve, transitions, rewards, discount, policy=policy, threads=1)
    exact = solve(tolerance=ERROR / 100).values
    cpid_seconds, error = time_solver(lambda: solve(tolerance=ERROR).values, exact)
    assert error <= ERROR
    best_seconds, fastest_peer = timeout_factor * cpid_seconds, "none within the timeout"
    for name, solver in list_peer_solvers(family, task).items():
        for tolerance in (1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9):
            if tolerance > ERROR and not name.startswith("SciPy") and len(rewards) > 10_000:
                continue  # These bound the error itself, and on large problems a retry costs minutes.
            run = lambda: solver(*restrict_to_policy(policy, transitions, rewards), discount, tolerance)  # noqa: B023, E731
            seconds, error = time_solver(run, exact, best_seconds)
            if error <= ERROR or seconds >= best_seconds:
                break
        if error <= ERROR and seconds < best_seconds:
            best_seconds, fastest_peer = seconds, name
    cells = (
        task,
        family,
        f"{len(rewards):,}",
        discount,
        f"{cpid_seconds:.4f}",
        f"{best_seconds:.4f}",
        fastest_peer,
        f"{best_seconds / cpid_seconds:.1f}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return best_seconds / cpid_seconds


def get_arrays(mdp):
    return mdp.transitions, mdp.rewards.reshape(mdp.state_count, -1)


def iterate_problems(kind, sizes):
    """Yield a family's name, transitions and rewards."""
    rng = np.random.default_rng(0)
    if kind == "full":
        for states, actions in product((200, 2000), (4, 8)):
            yield "full", rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions))
    elif kind == "random":
        for states, actions, successors in product(sizes, (4, 8), (4, 8)):
            transitions = examples.make_garnet(states, actions, successors, seed=1).transitions
            yield f"{actions} actions, {successors} successors", transitions, rng.random((states, actions))
    else:
        for (family, (build, _)), states in product(FAMILIES.items(), sizes):
            yield family, *get_arrays(build(states))


def compare_iterations(discounts, states=100_000):
    for family, policy, discount in product(("chain", "garnet"), (None, 0), discounts):
        solve = partial(cpid.solve, *get_arrays(FAMILIES[family][0](states)), discount, policy=policy, threads=1)
        exact = solve(tolerance=ERROR / 100).values
        (vi, _), (pid_vi, error) = (
            time_solver(lambda: solve(method=method).values, exact)  # noqa: B023
            for method in ("vi", "pid_vi")
        )
        assert error <= ERROR
        task = "control" if policy is None else "evaluation"
        print(f"| {task} | {family} | {discount} | vi {vi:.2f} | pid_vi {pid_vi:.2f} | {pid_vi / vi:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", choices=KINDS)
    parser.add_argument("--states", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--discounts", type=float, nargs="+", default=[0.99, 0.999])
    parser.add_argument("--timeout-factor", type=float, default=4)
    arguments = parser.parse_args()
    transitions, rewards = get_arrays(examples.make_chain_walk())
    # Compiles every kernel before anything is timed.
    for method, policy in product(("mpi", "vi", "pi"), (None, 0, "uniform")):
        solve_with_quantecon(method, *restrict_to_policy(policy, transitions, rewards), 0.9, 1e-3)
        solve_with_quantecon(method, transitions.toarray().reshape(50, 2, 50), rewards, 0.9, 1e-3)
        cpid.solve(transitions, rewards, 0.99, policy=policy, method="pid_vi")
    for kind in arguments.kinds or KINDS:
        if kind == "iterations":
            compare_iterations(arguments.discounts)
            continue
        for task in ("control", "evaluation") if kind == "examples" else ("control",):
            ratios = [
                compare_solvers(*problem, task, discount, arguments.timeout_factor)
                for problem in iterate_problems(kind, arguments.states)
                for discount in arguments.discounts
            ]
            print(f"{kind}, {task}: geometric mean {geometric_mean(ratios):.1f}, minimum {min(ratios):.1f}")


if __name__ == "__main__":
    main()
