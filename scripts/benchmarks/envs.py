"""Time the fast engine, in env steps per CPU second through `make_vec`, resets included.

python scripts/benchmarks/envs.py mujoco [TASK...]    against cpid's earlier MuJoCo-based engine; writes docs/speed.csv
python scripts/benchmarks/envs.py policies RUN...     the same under the policies of these run directories
python scripts/benchmarks/envs.py official            against the official simulator, under the scripted policy
python scripts/benchmarks/envs.py threads             two threads against one, which needs an idle machine
python scripts/benchmarks/envs.py scaling             time and memory per env, up to 10,000 envs
"""

import argparse
import importlib
import re
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import parity
import platformdirs

import cpid
from cpid.envs import catalog, make_vec
from cpid.envs.navigation.env import NavigationEnv
from cpid.envs.navigation.state import CHECKPOINT_FIELDS

ROOT = Path(__file__).parents[2]
BASELINE_REVISION = "e4a8d79"
BATCH_SIZES = (1, 64, 1024)
SAMPLED_ENV_COUNT = 32
OFFICIAL_COMPARISON_TASKS = (
    "PointGoal1",
    "PointGoal2",
    "PointCircle1",
    "PointButton1",
    "PointPush1",
    "CarGoal1",
    "DoggoGoal1",
)


def time_episode(name, envs, steps, seed) -> float:
    """Return the seconds spent in the env, excluding the policy's."""
    policy, start = parity.ScriptedPolicy(name, envs, seed), time.process_time()
    observations, _ = envs.reset(seed=seed)
    seconds = time.process_time() - start
    for _ in range(steps):
        actions = policy(observations)
        start = time.process_time()
        observations = envs.step(actions)[0]
        seconds += time.process_time() - start
    return seconds


def measure_step_rate(name: str, engine: str, num_envs: int, episodes: int) -> float:
    with closing(make_vec(name, num_envs, engine=engine)) as envs:
        time_episode(name, envs, 2, seed=0)  # Compiles, or loads the textures.
        start = envs.get_cpu_seconds() if engine == "official" else 0.0
        seconds = sum(time_episode(name, envs, envs.time_limit, episode * num_envs) for episode in range(episodes))
        return (
            envs.time_limit
            * episodes
            * num_envs
            / (envs.get_cpu_seconds() - start if engine == "official" else seconds)
        )


def compare_with_official() -> None:
    for task in OFFICIAL_COMPARISON_TASKS:
        official = measure_step_rate(f"Safety{task}", "official", 1, 2)
        fast = measure_step_rate(f"Safety{task}", "fast", 128 if "Point" in task else 32, 1)
        print(f"| {task} | {official:,.0f} | {fast:,.0f} | {fast / official:,.0f}× |", flush=True)


@cache
def import_baseline_make_vec():
    """Import the package as it was at `BASELINE_REVISION` under another name, so that both run in one process."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")

    directory = platformdirs.user_cache_path("cpid") / BASELINE_REVISION
    for source in run_git("ls-tree", "-r", "--name-only", BASELINE_REVISION, "cpid").splitlines():
        if not (path := directory / f"old_{source}").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            text = run_git("show", f"{BASELINE_REVISION}:{source}")
            path.write_text(re.sub(r'(?<=from )cpid|(?<=")cpid(?=[./])', "old_cpid", text), encoding="utf-8")
    sys.path.append(str(directory))
    return importlib.import_module("old_cpid.envs").make_vec


def make_random_policy(envs):
    rng, space = np.random.default_rng(0), envs.single_action_space
    return lambda observations: rng.uniform(space.low, space.high, (len(observations), *space.shape))


def get_state_arrays(envs) -> list[np.ndarray]:
    """Return the live arrays of the state, each with a row for every env, in the same order on both engines."""
    if isinstance(envs, NavigationEnv):
        return [envs.observations, *(envs.env_states[field] for field in CHECKPOINT_FIELDS.values())]
    if hasattr(envs, "worlds"):  # The earlier engine names its fields by their checkpoint keys.
        return [envs.observations, *(envs.worlds[key] for key in CHECKPOINT_FIELDS)]
    return [envs.observations, envs.position, envs.steps, *envs.state_dict()["fields"].values()]


def sample_states(name: str, act, count: int) -> list[list[np.ndarray]]:
    """Return `count` env states spread evenly over the steps of an episode, as in training."""
    envs, states = make_vec(name, SAMPLED_ENV_COUNT, autoreset_mode="Disabled"), []
    observations, _ = envs.reset(seed=0)
    for step in range(envs.time_limit):
        while len(states) * envs.time_limit < (step + 1) * count:
            states.append([array[len(states) % SAMPLED_ENV_COUNT].copy() for array in get_state_arrays(envs)])
        observations, _, terminated, truncated, _ = envs.step(act(observations))
        if (is_done := terminated | truncated).any():
            observations, _ = envs.reset(options={"reset_mask": is_done})
    return states


def load_states(envs, states):
    """Load an even sample of `states` into the envs of either engine, in random order."""
    envs.reset(seed=0)
    envs.step(make_random_policy(envs)(envs.observations))  # Compiles.
    envs.reset(seed=0)
    arrays, state_indices = get_state_arrays(envs), (np.arange(envs.num_envs) + 0.5) * len(states) / envs.num_envs
    for env_index, state_index in enumerate(np.random.default_rng(0).permutation(state_indices.astype(int))):
        for array, values in zip(arrays, states[state_index], strict=True):
            # The two engines have different item capacities.
            common_slices = tuple(map(slice, np.minimum(array.shape[1:], np.shape(values))))
            array[env_index, *common_slices] = values[common_slices]
    return envs


def measure_step_seconds(vector_envs: list, act, seconds: float, clock=time.process_time) -> np.ndarray:
    """Interleave the vector envs, so that machine load affects all equally. Time spent in `act` is excluded."""
    elapsed, steps, steps_per_round = np.zeros(len(vector_envs)), 0, max(256 // vector_envs[0].num_envs, 1)
    while elapsed.sum() < seconds or steps < 4:
        for index, envs in enumerate(vector_envs):
            for _ in range(steps_per_round):
                actions, start = act(envs.observations), clock()
                envs.step(actions)
                elapsed[index] += clock() - start
        steps += steps_per_round
    return elapsed / steps / [envs.num_envs for envs in vector_envs]


def compare_with_baseline(name: str, act=None) -> dict:
    act, row = act or make_random_policy(make_vec(name)), {"task": name}
    states = sample_states(name, act, max(BATCH_SIZES))
    for num_envs in BATCH_SIZES:
        current, baseline = (
            load_states(make(name, num_envs), states) for make in (make_vec, import_baseline_make_vec())
        )
        if hasattr(baseline, "scene"):  # It would otherwise build these models while it is timed.
            for body_count in range(baseline.tasks["bodies"][0] + 1):
                baseline.scene(body_count)
        current_seconds, baseline_seconds = measure_step_seconds([current, baseline], act, 1.0)
        row |= {
            f"speed_{num_envs}": round(1 / current_seconds),
            f"gain_{num_envs}": round(baseline_seconds / current_seconds, 2),
        }
    print(*row.values(), sep="\t", flush=True)
    return row


def write_speeds(names: list[str]) -> None:
    path = ROOT / "docs" / "speed.csv"
    table = pd.DataFrame(map(compare_with_baseline, names or catalog.FAST)).set_index("task")
    if names:
        table = table.combine_first(pd.read_csv(path, index_col="task")).loc[list(catalog.FAST), table.columns]
    table.to_csv(path, float_format="%.10g")


def compare_under_policies(run_directories: list[str]) -> None:
    for directory in run_directories:
        compare_with_baseline(cpid.load(directory)["env"].iloc[0], cpid.load_policy(directory, sample=True, seed=0))


def compare_thread_counts() -> None:
    for name in ("SafetyCarGoal1", "SafetyDoggoGoal1", "SafetyPointGoal1", "SafetyHalfCheetahVelocity"):
        states = sample_states(name, act := make_random_policy(make_vec(name)), 1024)
        vector_envs = [load_states(make_vec(name, 1024, threads=threads), states) for threads in (1, 2)]
        single_thread_seconds, two_thread_seconds = measure_step_seconds(vector_envs, act, 6.0, time.perf_counter)
        print(f"{name}: {single_thread_seconds / two_thread_seconds:.2f}×", flush=True)


def measure_scaling() -> None:
    for name in ("SafetyCarGoal1", "SafetyDoggoGoal1"):
        states = sample_states(name, act := make_random_policy(make_vec(name)), 1024)
        for num_envs in (100, 1000, 10_000):
            tracemalloc.start()
            envs = make_vec(name, num_envs)
            size, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            (seconds,) = measure_step_seconds([load_states(envs, states)], act, 1.0)
            print(f"{name}, {num_envs:,} envs: {seconds * 1e6:.1f} µs a step and {size / num_envs / 1e3:.1f} kB each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["mujoco", "policies", "official", "threads", "scaling"])
    parser.add_argument("names", nargs="*")
    match parser.parse_args():
        case argparse.Namespace(measure="mujoco", names=names):
            write_speeds([catalog.resolve_task_name(name) for name in names])
        case argparse.Namespace(measure="policies", names=names):
            compare_under_policies(names)
        case argparse.Namespace(measure=measure):
            {"official": compare_with_official, "threads": compare_thread_counts, "scaling": measure_scaling}[measure]()


if __name__ == "__main__":
    main()
