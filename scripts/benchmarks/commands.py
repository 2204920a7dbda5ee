"""Time each command and Python call from a new process, at a typical size and at ten times that, with warm caches.

python scripts/benchmarks/commands.py [WORD]     only the cases whose name has WORD
"""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from processes import unset_openblas_overrides

from cpid.tabular.mdp import examples

SOLVE = (
    "from cpid.tabular.mdp.examples import make_garnet; mdp = make_garnet({}); "
    "cpid.solve(mdp.transitions, mdp.rewards.reshape(-1, 4), 0.99)"
)
TRAIN = "cpid.train('SafetyPointGoal1', total_steps={}, overrides=['algo.eval_episodes=10'])"
ACT = "act = cpid.load_policy('trained'); [act([0.0] * 60) for _ in range({})]"
# Each case has its command and its typical size, if it has one.
CASES = {
    "help": ("cpid.run --help", None),
    "a mistyped setting": ("cpid.run kpp=1", None),
    "PPO, steps": ("cpid.run total_steps={} algo.eval_episodes=10", 100_000),
    "policy iteration, Garnet states": ("cpid.run algo=policy_iteration env=Garnet env.states={}", 100_000),
    "vi, Garnet states": ("cpid.run algo=vi env=Garnet env.states={}", 10_000),
    "adaptive, Garnet states": ("cpid.run algo=pid_vi gains=adaptive env=Garnet env.states={}", 1_000),
    "exact Lagrangian, Garnet states": ("cpid.run env=Garnet env.states={}", 100),
    "pid_td, samples": ("cpid.run algo=pid_td total_steps={}", 100_000),
    "pid_q_learning, samples": ("cpid.run algo=pid_q_learning total_steps={}", 100_000),
    "an MDP file, rows": ("cpid.run algo=policy_iteration env=MdpFile env.path={}.csv", 120_000),
    "evaluation, episodes": ("cpid.cli.evaluate trained --episodes {}", 50),
    "video": ("cpid.cli.evaluate trained --episodes 1 --video episode.mp4", None),
    "plot": ("cpid.cli.plot trained", None),
    "export": ("cpid.cli.evaluate trained --export policy.onnx", None),
    "cpid.train, steps": (TRAIN, 100_000),
    "cpid.solve, states": (SOLVE, 100_000),
    "cpid.load_policy, actions": (ACT, 10_000),
}


def time_command(command: str, directory: Path) -> float:
    arguments = (
        ["-m", *shlex.split(command)]
        if command.startswith(("cpid.run", "cpid.cli"))
        else ["-c", f"import cpid; {command}"]
    )
    start_time = time.monotonic()
    result = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    if result.returncode and "kpp" not in command:
        sys.exit(result.stderr)
    return time.monotonic() - start_time


def write_mdp(row_count: int, directory: Path) -> None:
    mdp = examples.make_garnet(row_count // 12)
    matrix = mdp.transitions.tocoo()
    columns = {"state": matrix.row // 4, "action": matrix.row % 4, "next_state": matrix.col}
    columns |= {"probability": matrix.data, "reward": mdp.rewards[matrix.row]}
    pd.DataFrame(columns).to_csv(directory / f"{row_count}.csv", index=False)


def main() -> None:
    unset_openblas_overrides()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        time_command("cpid.run total_steps=1e3 algo.eval_episodes=1 hydra.run.dir=trained", directory)
        for name, (command, size) in CASES.items():
            if "".join(sys.argv[1:]) not in name:
                continue
            sizes = [size, 10 * size] if size else [None]
            for row_count in sizes if "file" in name else ():
                write_mdp(row_count, directory)
            times = [f"{time_command(command.format(size), directory):.1f} s" for size in sizes]
            print("", name, f"{size:,}" if size else "", *times, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
