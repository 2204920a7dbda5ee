"""Tune TD learning, Q-learning and their PID forms alike, and save the best settings as their defaults.

    python scripts/benchmarks/tune_sampled.py [--generations 20] [--algos td q_learning] [--mdps PATTERN]

Each method gets the same two cross-entropy searches: generations of 30 trials, each on fresh samples. A trial's
score is the geometric mean of its final `error` and `relative_error`. Each built-in MDP gets a search of its own.
One more, for every other MDP, is scored on variants of them all. A PID form that then fails to beat the plain method
on fresh samples gets that method's settings. `sampled.py` evaluates the results on other seeds.
"""

import argparse
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import yaml

from cpid.tabular.learning import pid_td
from cpid.tabular.mdp import examples
from cpid.tabular.mdp.policies import apply_policy
from cpid.tabular.planning.solver_factory import SolverFactory
from cpid.tabular.settings.td_learning import SCHEDULE_NAMES

SEED, STEP_COUNT, RUN_COUNT, TRIAL_COUNT, ELITE_COUNT = 1000, 100_000, 16, 30, 7
DEFAULTS_PATH = Path(__file__).parents[2] / "conf" / "tuned_steps.yaml"
PLAIN_STARTS, NO_PID = ([0.6, 0.6], [0.9, 0.4]), [0.5, 0.5, 0.5, 0.5, 0.25, 0.5, 0.5]
KI_STARTS = (0.05, 0.5)
"""One of each sign, since either may help."""


class TuningCase:
    """An MDP and a discount, with the policy of `algo=td` unless it is for Q-learning."""

    def __init__(self, mdp, policy, discount, control):
        self.mdp, table = (mdp, None) if control else apply_policy(mdp, policy)
        weights = None if control else (table if table.ndim == 2 else np.eye(len(mdp.action_names))[table]).ravel()
        self.transitions, self.probabilities = pid_td.list_transitions(mdp, weights)
        self.discount, self.norm_order = discount, 2 if control else 1
        self.values = SolverFactory(self.mdp, discount).exact_values
        self.exact_table = self.mdp.compute_action_values(self.values, discount)

    def draw_samples(self, rng, run_count):
        self.samples = rng.choice(len(self.probabilities), (run_count, STEP_COUNT), p=self.probabilities).astype(
            np.uint32
        )

    def compute_log_errors(self, settings):
        mdp, run_count = self.mdp, len(self.samples)
        schedules = np.array([settings.get(name, (0, 1)) for name in SCHEDULE_NAMES]) * [1, 1 / (1 - self.discount)]
        hyperparameters = pid_td.TdHyperparameters(
            self.discount, settings.get("alpha", 0.0), settings.get("beta", 0.0), 0.0, 0.0, schedules
        )
        tables, visit_counts = (
            np.zeros((run_count, pid_td.TABLE_COUNT, len(mdp.rewards))),
            np.zeros((run_count, mdp.state_count)),
        )
        gains = np.tile([1.0, settings.get("ki", 0.0), settings.get("kd", 0.0)], (run_count, 1))
        pid_td.apply_updates(
            self.samples, self.transitions, mdp.pair_offsets, hyperparameters, tables, visit_counts, gains, 0, run_count
        )
        x = tables[:, pid_td.X]
        with np.errstate(all="ignore"):
            error = abs(np.maximum.reduceat(x, mdp.first_pairs, axis=1) - self.values).max(axis=1).mean()
            distance = np.linalg.norm(x - self.exact_table, self.norm_order, axis=1).mean()
            # An error that is already negligible must not outweigh the others.
            error_floor = 1e-4 * abs(self.values).max()
            return np.nan_to_num(np.log([error + error_floor, distance + error_floor]), nan=1e3, posinf=1e3)


def decode_settings(point):
    """Map a point of the unit cube to settings, with each M as a multiple of the horizon 1 / (1 − γ)."""

    def interpolate_log(index, low, high):
        return float(f"{low * (high / low) ** point[index]:.2g}")

    # A step above 1 may converge, but only after the error has grown by many powers of ten.
    settings = {"value_rate": [interpolate_log(0, 0.03, 1), interpolate_log(1, 0.03, 100)]}
    if len(point) > len(PLAIN_STARTS[0]):  # kp stays 1, as it only rescales the step size.
        alpha = interpolate_log(8, 0.02, 0.9)
        settings["integrator_rate"] = [interpolate_log(2, 0.01, 1), interpolate_log(3, 0.01, 100)]
        settings["lag_rate"] = [interpolate_log(4, 0.01, 1), interpolate_log(5, 0.01, 100)]
        settings |= {"alpha": alpha, "beta": round(1 - alpha, 3)}
        settings |= {"ki": round(float(np.sinh(4 * point[6] - 1)), 2), "kd": round(2 * float(point[7]) - 1, 2)}
    return settings


def run_cross_entropy_search(cases, start, generations, baseline=None):
    """Return the best point. The worst error relative to a `baseline` has twice the weight of the mean."""
    rng, center, covariance = np.random.default_rng(SEED), np.array(start), 0.04 * np.eye(len(start))
    for _ in range(generations):
        for case in cases:
            case.draw_samples(rng, max(RUN_COUNT // len(cases), 4))
        points = rng.multivariate_normal(center, covariance, TRIAL_COUNT).clip(0, 1)
        errors = np.array([[case.compute_log_errors(decode_settings(point)) for case in cases] for point in points])
        scores = errors.mean(axis=(1, 2))
        if baseline:
            scores += 2 * (errors - [case.compute_log_errors(baseline) for case in cases]).max(axis=(1, 2))
        elites = points[np.argsort(scores)[:ELITE_COUNT]]
        center, covariance = (
            elites.mean(axis=0),
            0.6 * covariance + 0.4 * (elites - center).T @ (elites - center) / ELITE_COUNT,
        )
    return center


def iterate_problems():
    """Yield a name and the MDPs, with their policies and discounts, that it stands for."""
    chain, cliff, grid = examples.make_chain_walk(), examples.make_cliff_walk(), examples.make_slippery_grid()
    garnets = [(examples.make_garnet(seed=SEED + index), 0, 0.99) for index in range(8)]
    yield "ChainWalk", [(chain, 0, 0.99)]
    yield "ChainWalk of the PID TD paper", [(examples.make_chain_walk(50, 0.2, 0.7, reward_on_arrival=True), 0, 0.99)]
    yield "CliffWalk", [(cliff, "uniform", 0.99)]
    yield "Garnet", garnets
    yield "Grid", [(grid, "uniform", 0.99)]
    variants = [(examples.make_chain_walk(rewards={10: 1.0}), 0), (cliff, "uniform"), garnets[0][:2], (grid, "uniform")]
    # A deterministic ring is the first MDP on which large gains diverge.
    ring = (examples.make_chain_walk(50, 1.0, 0.0), 0, 0.999)
    yield "any other", [*((*variant, discount) for variant in variants for discount in (0.9, 0.99, 0.999)), ring]


def select_best_settings(cases, points):
    """Return the settings that do best on fresh samples, which are the same at each call, and their errors."""
    rng = np.random.default_rng(SEED + 1)
    for case in cases:
        case.draw_samples(rng, max(4 * RUN_COUNT // len(cases), RUN_COUNT))
    scored = [
        (settings, np.array([case.compute_log_errors(settings) for case in cases]))
        for settings in map(decode_settings, points)
    ]
    return min(scored, key=lambda entry: entry[1].mean())


def tune_algorithm(cases, generations):
    """Return the settings of the plain method and of its PID form, and the ratios of their errors."""
    points = [run_cross_entropy_search(cases, start, generations) for start in PLAIN_STARTS]
    plain, plain_errors = select_best_settings(cases, points)
    point = next(point for point in points if decode_settings(point) == plain)
    pair_offsets = [[*point, *NO_PID[:4], ki, *NO_PID[5:]] for ki in KI_STARTS]
    pid, errors = select_best_settings(
        cases, [run_cross_entropy_search(cases, start, generations, baseline=plain) for start in pair_offsets]
    )
    ratios = np.exp(errors - plain_errors)
    is_improvement = ratios.max() < 1.1 and ratios.mean(axis=0).max() < 0.99
    return plain, pid if is_improvement else decode_settings([*point, *NO_PID]), ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=20)
    parser.add_argument("--algos", nargs="+", default=["td", "q_learning"])
    parser.add_argument("--mdps", default="*", help="a pattern for the names of those to tune again")
    arguments, tuned = parser.parse_args(), yaml.safe_load(DEFAULTS_PATH.read_bytes())
    for name, mdps in iterate_problems():
        for algo in arguments.algos if fnmatch(name, arguments.mdps) else ():
            plain, pid, ratios = tune_algorithm(
                [TuningCase(*mdp, control=algo != "td") for mdp in mdps], arguments.generations
            )
            tuned.setdefault(name, {}).update({algo: plain, f"pid_{algo}": pid})
            print(name, algo, plain, pid, ratios.T.round(2).tolist(), flush=True)
    heading = "# Written by scripts/benchmarks/tune_sampled.py. Each M is a multiple of the horizon 1 / (1 − γ).\n"
    DEFAULTS_PATH.write_text(
        heading + yaml.safe_dump(tuned, default_flow_style=None, sort_keys=False), encoding="utf-8"
    )


if __name__ == "__main__":
    main()
