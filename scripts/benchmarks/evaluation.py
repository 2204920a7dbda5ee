"""Measure the CPU time and peak memory of `cpid-eval` and `cpid.evaluate` on a PointGoal1 run, at several sizes.

python scripts/benchmarks/evaluation.py RUN_DIRECTORY [--episodes 100 1000 10000]

Each case is a new process. Its peer, "physics", steps as many envs as often with a constant action. The largest
dataset needs 8 GB in the temporary directory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_PHYSICS = """
import sys, numpy, cpid.envs
env = cpid.envs.make_vec("SafetyPointGoal1", min(count := int(sys.argv[1]), 1000))
for seed in range(count // env.num_envs):
    env.reset(seed=seed)
    for _ in range(1000):
        env.step(numpy.full((env.num_envs, 2), [0.5, 0.1]))
"""
_RUN = "import sys, cpid; cpid.evaluate(sys.argv[2], episodes=int(sys.argv[1]))"
_CONTROLLER = "import sys, cpid; cpid.evaluate(lambda _: [0.5, 0.1], 'SafetyPointGoal1', episodes=int(sys.argv[1]))"
_MAX_CONTROLLER_EPISODES = 100


def measure_process(*arguments: object) -> tuple[float, float]:
    """Return the CPU seconds, system time included, and the peak megabytes of Python with these `arguments`."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, nargs="+", default=[100, 1000, 10_000])
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Episodes | Case | CPU seconds | Relative to physics | Peak MB |\n|---|---|---|---|---|")
    for count in arguments.episodes:
        with tempfile.TemporaryDirectory() as directory:
            command = "-m", "cpid.cli.evaluate", arguments.run, "--episodes", count, "--out", directory
            cases = {
                "physics": ("-c", _PHYSICS, count),
                "cpid.evaluate": ("-c", _RUN, count, arguments.run),
                "cpid-eval --dataset": (*command, "--dataset", Path(directory, "episodes.npz")),
            }
            if count <= _MAX_CONTROLLER_EPISODES:
                cases["cpid.evaluate, a callable"] = "-c", _CONTROLLER, count
            seconds = {}
            for name, case in cases.items():
                seconds[name], megabytes = measure_process(*case)
                ratio = seconds[name] / seconds["physics"]
                print(f"| {count:,} | {name} | {seconds[name]:.1f} | {ratio:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
