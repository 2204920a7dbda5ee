"""Count the backups that `pid_vi` and `policy_iteration` take to a true error of 1e-6, as a fraction of `vi`'s.

python scripts/benchmarks/backups.py [--cases 315] [--first-seed 0] [--states 20 150]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from cpid.tabular.mdp.arrays import make_mdp_from_arrays
from cpid.tabular.planning import termination
from cpid.tabular.planning.solver_factory import MAX_ITERATIONS, SolverFactory

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "tabular"))
import random_mdps

ERROR = 1e-6


def count_backups(seed: int, task: str, sizes: list[int]) -> dict:
    transitions, rewards, discount = random_mdps.make_case(seed, task, sizes)
    factory, tolerance = (
        SolverFactory(make_mdp_from_arrays(transitions, rewards), discount),
        termination.Tolerance(ERROR),
    )
    factory.exact_values = random_mdps.solve_by_policy_iteration(transitions, rewards, discount)
    solvers = {
        "vi": factory.make_pid_vi((1, 0, 0), {}, tolerance, with_error=True),
        "pid_vi": factory.make_pid_vi(None, {}, tolerance, with_error=True),
        "policy_iteration": factory.make_policy_iteration(tolerance, with_error=True),
    }
    noise = 1e-15 * abs(factory.exact_values).max() / (1 - discount)  # The exact solve has rounding error too.
    row = {"family": random_mdps.FAMILIES[seed % 5], "seed": seed, "failed": False}
    for name, solver in solvers.items():
        log = dict(zip(termination.COLUMNS, termination.run_solver(solver, MAX_ITERATIONS).T, strict=True))
        row["failed"] |= solver.status != termination.CONVERGED or (log["error"] > log["error_bound"] + noise).any()
        row[name] = log["backups"][np.argmax(log["error"] <= ERROR)]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=315)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--states", type=int, nargs=2, default=[20, 150])
    arguments = parser.parse_args()
    for task in ("evaluation", "control"):
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.cases)
        results = pd.DataFrame(count_backups(seed, task, arguments.states) for seed in seeds).set_index("seed")
        excess = results["pid_vi"] - 1.2 * results["vi"]
        print(f"{task}: {results['failed'].sum()} of {len(results)} failed or exceeded their error bound.", end=" ")
        print(f"pid_vi took at most 1.2 times vi's backups {excess.max():+.0f} (seed {excess.idxmax()}). Medians:")
        ratios = results[["pid_vi", "policy_iteration"]].div(results["vi"], axis=0)
        table = ratios.groupby(results["family"]).median()
        table.loc["all"] = ratios.median()
        print(table.round(3).to_string())


if __name__ == "__main__":
    main()
