"""Time the whole main job on one core and on two, beside the official simulator and OmniSafe.

    python scripts/benchmarks/training.py [--steps N] [--omnisafe PYTHON]

It needs an idle Linux machine. PYTHON is a Python 3.10 with `omnisafe==0.5.0` and `numpy<1.24` installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
from envs import measure_step_rate
from processes import resolve_interpreter, unset_openblas_overrides

WINDOW_ITERATIONS = 25


def time_main_job(steps: int, cores: int, peer_rates: dict[str, float]) -> float:
    """Time the whole command: start-up, training, the final evaluation and the plot."""
    settings = ["algo=pid_lagrangian", "env=SafetyPointGoal1", "kp=0.1", f"total_steps={steps}", "hydra.run.dir=run"]
    cpu_indices = sorted(os.sched_getaffinity(0))[:cores]
    with tempfile.TemporaryDirectory() as directory:
        start, initial_cpu_times = time.monotonic(), psutil.Process().cpu_times()
        job = psutil.Popen(
            [sys.executable, "-m", "cpid.run", *settings],
            cwd=directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: os.sched_setaffinity(0, cpu_indices),
        )
        job.stderr.readline()
        first_row_seconds, memory = time.monotonic() - start, []
        while job.poll() is None:
            memory.append(job.memory_info().rss / 1e6)
            time.sleep(0.2)
        wall_seconds, seconds = (
            time.monotonic() - start,
            sum(psutil.Process().cpu_times()[2:4]) - sum(initial_cpu_times[2:4]),
        )
        metrics = pd.read_csv(Path(directory, "run", "metrics.csv"))
    print(f"{cores} cores: {wall_seconds:.0f} s, {seconds:.0f} CPU s, {steps / seconds:,.0f} steps per CPU s")
    for name, rate in peer_rates.items():
        print(f"  {steps / seconds / rate:.0f}× {name}")
    recent = metrics[["return", "cost"]].rolling(WINDOW_ITERATIONS).mean()
    target_seconds = (
        metrics["seconds"][(recent["return"] >= 24) & (recent["cost"] <= 26)]
        + first_row_seconds
        - metrics["seconds"][0]
    )
    print(
        f"  first iteration after {first_row_seconds:.1f} s; "
        f"return ≥ 24 at cost ≤ 26 after {target_seconds.min():.0f} s"
    )
    quarters = [f"{memory[len(memory) * quarter // 4]:.0f}" for quarter in (1, 2, 3)]
    print(f"  memory: peak {max(memory):.0f} MB, and {', '.join(quarters)} MB after each quarter", flush=True)
    return wall_seconds


def measure_omnisafe_rate(python: str, settings: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        script = Path(__file__).resolve().with_name("omnisafe_epoch.py")
        return float(subprocess.check_output([python, script, settings], cwd=directory).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--omnisafe", type=resolve_interpreter, metavar="PYTHON")
    arguments = parser.parse_args()
    unset_openblas_overrides()
    peer_rates = {"the official simulator": measure_step_rate("SafetyPointGoal1", "official", num_envs=1, episodes=5)}
    for settings in ("default", "fastest") if arguments.omnisafe else ():
        peer_rates[f"OmniSafe's {settings} settings"] = measure_omnisafe_rate(arguments.omnisafe, settings)
    print("steps per CPU s:", ", ".join(f"{name} {rate:.1f}" for name, rate in peer_rates.items()), flush=True)
    one, two = (time_main_job(arguments.steps, cores, peer_rates) for cores in (1, 2))
    print(f"two cores are {one / two:.2f}× as fast as one")


if __name__ == "__main__":
    main()
