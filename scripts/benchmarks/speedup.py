"""Compare training steps per CPU second with another checkout's, on one thread, without start-up and final evaluation.

    python scripts/benchmarks/speedup.py --reference PYTHON [--scale X] [--repeats N] [--env-id ID] [CASE ...]

PYTHON is the interpreter of the other checkout. Both use their default settings. A CASE is a name or a group:
"""

import argparse
import statistics
import sys
from typing import NamedTuple

from processes import measure_rate, resolve_interpreter, unset_openblas_overrides

DEFAULT_ENV_ID = "battery_env:Battery-v0"
TASK_STEPS = {
    "PointGoal1": 2_000_000,
    "PointCircle1": 2_000_000,
    "HalfCheetahVelocity": 500_000,
    "HopperVelocity": 500_000,
    "DoggoGoal1": 400_000,
    "CarGoal1": 1_000_000,
    "AntGoal1": 300_000,
    "PointPush1": 1_000_000,
    "RacecarGoal1": 400_000,
    "HumanoidVelocity": 60_000,
}
BASELINES = ("ppo", "lagrangian", "cpo", "trpo_lagrangian", "trpo_pid", "focops", "cup", "p3o")


class Case(NamedTuple):
    """`mode`, `step_count` and `arguments` are the arguments of `rate_worker.py`."""

    name: str
    group: str
    mode: str
    step_count: int
    arguments: tuple[str, ...] = ()


def list_cases(env_id: str) -> list[Case]:
    point_goal = "env=SafetyPointGoal1"
    return [
        *(Case(task, "tasks", "command", steps, (f"env=Safety{task}",)) for task, steps in TASK_STEPS.items()),
        Case("custom_command", "custom", "command", 100_000, ("env=Gym", f"env.id={env_id}")),
        Case("custom_train", "custom", "train", 100_000, (env_id,)),
        *(Case(algo, "baselines", "command", 600_000, (point_goal, f"algo={algo}")) for algo in BASELINES),
        Case("network", "user", "command", 600_000, (point_goal, "network._target_=rate_worker.create_network")),
        Case("load_policy", "user", "policy", 20_000),
    ]


def main() -> None:
    groups: dict[str, list[str]] = {}
    for case in list_cases(DEFAULT_ENV_ID):
        groups.setdefault(case.group, []).append(case.name)
    description = "\n".join([__doc__, *(f"    {group}: {' '.join(names)}" for group, names in groups.items())])
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = [*groups, *(name for names in groups.values() for name in names)]
    parser.add_argument("cases", nargs="*", choices=choices, metavar="CASE", help="by default, all")
    parser.add_argument("--reference", required=True, type=resolve_interpreter, metavar="PYTHON")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the length of each run")
    parser.add_argument("--repeats", type=int, default=1, help="alternating runs of each, whose median is printed")
    parser.add_argument("--env-id", default=DEFAULT_ENV_ID, help="the custom env; put its module on PYTHONPATH")
    arguments = parser.parse_args()
    unset_openblas_overrides()
    print("| Case | Steps | Reference, per CPU second | This checkout | Ratio |\n|---|---|---|---|---|")
    for case in list_cases(arguments.env_id):
        if arguments.cases and {case.name, case.group}.isdisjoint(arguments.cases):
            continue
        step_count = round(case.step_count * arguments.scale)
        command = ["-m", "rate_worker", case.mode, str(step_count), *case.arguments]
        interpreters = arguments.reference, sys.executable
        rates = [[measure_rate(python, command) for python in interpreters] for _ in range(arguments.repeats)]
        reference, current = map(statistics.median, zip(*rates, strict=True))
        cells = case.name, f"{step_count:,}", f"{reference:,.0f}", f"{current:,.0f}", f"{current / reference:.2f}"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
