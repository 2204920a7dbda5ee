"""Time a four-job sweep on two cores against one, and `cpid-plot` on many runs. Needs an idle machine.

python scripts/benchmarks/sweeps.py
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from processes import unset_openblas_overrides

import cpid
from cpid.runs.run_directory import RunDirectory

SWEEP = ("-m", "kp=0,0.1", "seed=0,1", "total_steps=2e6", "algo.eval_episodes=100")


def time_command(command: str, *arguments) -> float:
    start_time = time.monotonic()
    subprocess.run([sys.executable, "-m", f"cpid.{command}", *arguments], check=True, capture_output=True)
    return time.monotonic() - start_time


def create_run_copies(original: RunDirectory, parent: Path, count: int) -> Path:
    """Create `count` runs of 500 rows under `parent`, with five seeds per configuration."""
    config, rows = original.read_config(), pd.concat([original.read_metrics()] * 6)[:500]
    table = rows.assign(iteration=range(1, 501), steps=range(20_480, 501 * 20_480, 20_480)).to_csv(index=False)
    for index in range(count):
        directory = RunDirectory(parent / str(index))
        directory.create(config | {"seed": index % 5, "kp": index // 5 % 4 / 10, "ki": (1 + index // 20) / 1000})
        (directory.path / "metrics.csv").write_text(table)
        shutil.copy(original.path / "summary.json", directory.path)
    return parent


def main() -> None:
    unset_openblas_overrides()
    with tempfile.TemporaryDirectory() as temporary_directory:
        serial_path, parallel_path = Path(temporary_directory, "serial"), Path(temporary_directory, "parallel")
        serial_seconds = time_command(
            "run", *SWEEP, "threads=1", "hydra.launcher.n_jobs=1", f"hydra.sweep.dir={serial_path}"
        )
        parallel_seconds = time_command("run", *SWEEP, f"hydra.sweep.dir={parallel_path}")
        first, second = (
            cpid.load(directory).drop(columns=["run", "seconds"]) for directory in (serial_path, parallel_path)
        )
        ratio, is_equal = parallel_seconds / serial_seconds, first.equals(second)
        print(f"sweep: {parallel_seconds:.0f} s against {serial_seconds:.0f} s, {ratio:.2f}; same: {is_equal}")
        for count in (200, 2000):
            directory = create_run_copies(
                RunDirectory(serial_path / "kp=0.1_seed=0"), Path(temporary_directory, str(count)), count
            )
            print(f"plotting {count} runs: {time_command('cli.plot', directory):.1f} s")


if __name__ == "__main__":
    main()
