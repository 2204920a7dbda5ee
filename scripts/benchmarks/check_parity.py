"""Measure how far the fast engine is from the official one, and write docs/parity.csv.

    python scripts/benchmarks/check_parity.py [TASK...] [--episodes N] [--traces] [--recordings DIR]

The official engine runs whole episodes under a scripted policy. About 2,000 steps are replayed on the fast
engine from the official state, and the episodes' returns and costs are compared with the fast engine's own.
`--traces` also saves a few of those steps for tests/envs/test_parity.py. `--recordings` keeps the official
episodes in a directory, for later calls to reuse.
"""

import argparse
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import parity
from filelock import FileLock
from scipy import stats

from cpid.envs import catalog, make_vec

ROOT = Path(__file__).parents[2]
TABLE = ROOT / "docs" / "parity.csv"
REPLAYED_STEPS = 2000
FAST_EPISODES_PER_OFFICIAL = 3
STEPS_PER_EVENT = 4
CHEAPEST_TASKS = ("SafetyPointGoal1", "SafetyPointGoal2", *catalog.VELOCITY)


def subsample_trace(trace: parity.Trace, contact: np.ndarray) -> parity.Trace:
    """Keep the first and last step, every goal, and an even sample of all steps, contacts and each cost."""
    keep = (trace["step"] == 0) | (trace["step"] == trace["step"][-1])
    if "goal" in trace:
        keep[:-1] |= np.diff(trace["goal"], axis=0).any(axis=1) | (trace["reward"][:-1] > 0.5)
    for event in (np.ones_like(keep), contact, *trace["costs"].T):
        rows = np.flatnonzero(event)
        keep[rows[:: max(len(rows) // STEPS_PER_EVENT, 1)]] = True
    return {key: values if key in parity.PER_TRACE_KEYS else values[keep] for key, values in trace.items()}


def load_official_traces(name: str, episodes: int, directory: Path) -> list[parity.Trace]:
    paths = [directory / f"{name}-{seed}.npz" for seed in range(episodes)]
    if not all(path.exists() for path in paths):
        directory.mkdir(parents=True, exist_ok=True)
        with closing(make_vec(name, engine="official")) as official:
            for seed, path in enumerate(paths):
                np.savez(path, **parity.record_trace(name, official, seed, official.time_limit))
    return [dict(np.load(path)) for path in paths]


def compare_engines(name: str, traces: list[parity.Trace], save_trace: bool) -> dict:
    episodes = len(traces)
    # Replay first the episodes with the most cost components.
    replays, steps = [], 0
    for trace in sorted(traces, key=lambda trace: -trace["costs"].any(axis=0).sum()):
        if steps < REPLAYED_STEPS:
            replays.append(parity.replay_trace(name, trace))
            if save_trace and not steps:
                np.savez_compressed(
                    ROOT / "tests/envs/traces" / f"{name}.npz", **subsample_trace(trace, replays[0]["contact"])
                )
            steps += len(trace["step"])
    errors = {key: np.hstack([replay[key] for replay in replays]) for key in replays[0]}
    row = {"task": name, "steps": steps, "contact_steps": errors["contact"].sum(), "wrong_costs": errors["costs"].sum()}
    row["first_observation"], row["median"] = errors["first_observation"].max(), np.median(errors["observation"])
    for label, step_mask in (("free", ~errors["contact"]), ("contact", errors["contact"])):
        for key in ("observation", "reward"):
            for statistic in (np.median, np.max) if step_mask.any() else ():
                row[f"{label}_{key}_{statistic.__name__}"] = statistic(errors[key][step_mask])

    official_scores = np.array([[trace["reward"].sum(), *trace["costs"].sum(axis=0)] for trace in traces])
    fast_scores = parity.run_scripted_episodes(name, FAST_EPISODES_PER_OFFICIAL * episodes, seed=0)
    for engine, scores in (("official", official_scores), ("fast", fast_scores)):
        row[f"{engine}_episodes"] = len(scores)
        for column, measure in enumerate(("return", "cost")):
            row[f"{engine}_{measure}"] = scores[:, column].mean()
            row[f"{engine}_{measure}_se"] = stats.sem(scores[:, column])
    # Over the return, the cost and each part of the cost, on seeds that the engines do not share.
    row["least_p"] = np.nanmin(stats.mannwhitneyu(official_scores, fast_scores[episodes:]).pvalue)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(catalog.FAST))
    parser.add_argument("--episodes", type=int, help="on the official engine: 6, or 30 for the cheapest tasks")
    parser.add_argument("--recordings", type=Path)
    parser.add_argument("--traces", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        with TemporaryDirectory() as temporary_directory:
            episodes = arguments.episodes or (30 if name in CHEAPEST_TASKS else 6)
            traces = load_official_traces(name, episodes, arguments.recordings or Path(temporary_directory))
        row = pd.DataFrame([compare_engines(name, traces, arguments.traces)]).set_index("task")
        print(row.to_csv(header=False, float_format="%.3g"), end="", flush=True)
        with FileLock(ROOT / "outputs" / "parity.lock"):
            table = pd.concat([row, pd.read_csv(TABLE, index_col="task")]) if TABLE.exists() else row
            table = table[~table.index.duplicated()]
            table.loc[[task for task in catalog.FAST if task in table.index]].to_csv(TABLE, float_format="%.4g")


if __name__ == "__main__":
    main()
