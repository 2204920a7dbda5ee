"""Run the exact constrained methods, with default settings, on seeded Garnets of very different scales.

python scripts/benchmarks/constrained.py [MDPS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import cpid
from cpid.tabular.mdp import examples


def save_mdp(seed: int, path: Path) -> float:
    """Save a Garnet whose rewards and costs are each scaled by 0.01 to 100, and return a discount for it."""
    rng = np.random.default_rng(seed)
    mdp = examples.make_garnet(30, rewarded=rng.choice([3, 30]), seed=seed)
    rewards, costs = (values.reshape(30, 4) * 10 ** rng.uniform(-2, 2) for values in (mdp.rewards, mdp.costs))
    np.savez(path, transitions=mdp.transitions.toarray().reshape(30, 4, 30), rewards=rewards, costs=costs)
    return (0.9, 0.95, 0.99)[seed % 3]


def measure_errors(seed: int, algo: str, directory: Path) -> dict:
    path = directory / f"{seed}.npz"
    discount = save_mdp(seed, path)
    summary = cpid.train("MdpFile", algo, overrides=[f"env.path='{path}'"], discount=discount, threads=1).summary
    return {
        "algo": algo,
        "return error": abs(summary["gap"] / summary["optimal_return"]),
        "cost error": abs(summary["cost"] / summary["cost_limit"] - 1),
        "excess over limit": summary["cost_excess"] / summary["cost_limit"],
    }


def main() -> None:
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 50)
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            measure_errors(seed, algo, Path(directory)) for seed in seeds for algo in ("lagrangian", "pid_lagrangian")
        ]
    print(pd.DataFrame(rows).groupby("algo").agg(["median", "max"]).to_string(float_format="%.3g"))


if __name__ == "__main__":
    main()
