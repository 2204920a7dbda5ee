"""Compare the wall time of the README's command, and of a 12-job sweep, with another checkout's, on two cores.

    python scripts/benchmarks/wall_time.py --reference PYTHON [--only readme|sweep] [--repeats N] [OVERRIDE ...]

PYTHON is the interpreter of the other checkout. The times include start-up, the final evaluation and the plots, so
this needs an idle Linux machine. Both checkouts get each OVERRIDE.
"""

import argparse
import os
import statistics
import sys

from processes import resolve_interpreter, run_python, unset_openblas_overrides

COMMANDS = {
    "readme": ("algo=pid_lagrangian", "env=SafetyPointGoal1", "kp=0.1"),
    "sweep": ("-m", "kp=0,0.1", "ki=0.001,0.01", "seed=0,1,2", "total_steps=1e6"),
}
# This fills the caches of kernels and of bytecode. A sweep's log would hide the message about compiling.
WARM_UP = ("total_steps=1e5", "algo.eval_episodes=1")


def time_command(python: str, arguments: list[str]) -> float:
    return run_python(python, ["-m", "cpid.run", *arguments])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE")
    parser.add_argument("--reference", required=True, type=resolve_interpreter, metavar="PYTHON")
    parser.add_argument("--only", choices=COMMANDS)
    parser.add_argument("--repeats", type=int, default=1, help="alternating runs of each, whose median is printed")
    arguments = parser.parse_args()
    unset_openblas_overrides()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    interpreters = arguments.reference, sys.executable
    for python in interpreters:
        time_command(python, [*WARM_UP])
    for name in [arguments.only] if arguments.only else COMMANDS:
        command = [*COMMANDS[name], *arguments.overrides]
        times = [[time_command(python, command) for python in interpreters] for _ in range(arguments.repeats)]
        reference, current = map(statistics.median, zip(*times, strict=True))
        print(f"{name}: {current:.1f} s against {reference:.1f} s, {current / reference:.2f} of the time", flush=True)


if __name__ == "__main__":
    main()
