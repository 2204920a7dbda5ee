"""Score the policies of run directories on both engines, with sampled actions.

python scripts/benchmarks/check_policies.py RUN... [--episodes N]
"""

import argparse
from contextlib import closing

import numpy as np
import parity
from scipy import stats

import cpid
from cpid.envs import make_vec

FAST_EPISODES = 192


def evaluate_policy(name: str, act, engine: str, seeds: range) -> np.ndarray:
    """Return each episode's return and cost. The episodes are run `seeds.step` at a time."""
    with closing(make_vec(name, seeds.step, engine=engine)) as envs:
        return np.vstack([parity.run_episodes(envs, act, seed)[:, :2] for seed in seeds])


def compare_engines(run_directory: str, episodes: int) -> str:
    name, act = cpid.load(run_directory)["env"].iloc[0], cpid.load_policy(run_directory, sample=True, seed=0)
    # The engines share no seed, so their samples are independent.
    official = evaluate_policy(name, act, "official", range(0, episodes, 2))
    fast, cells = evaluate_policy(name, act, "fast", range(episodes, episodes + 1, FAST_EPISODES)), [name]
    for pair in zip(official.T, fast.T, strict=True):
        cells += [", ".join(f"{sample.mean():.1f} ± {stats.sem(sample):.1f}" for sample in pair)]
        cells += [f"{stats.mannwhitneyu(*pair).pvalue:.2f}"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_directories", nargs="+")
    parser.add_argument("--episodes", type=int, default=16, help="on the official engine")
    arguments = parser.parse_args()
    for run_directory in arguments.run_directories:
        print(compare_engines(run_directory, arguments.episodes), flush=True)
