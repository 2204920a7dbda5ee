"""Time `cpid-plot` and `cpid.load_results` on sweeps over limits, against minimal scripts that read the same files.

    python scripts/benchmarks/plotting.py RUN

The sweeps are copies of the finished deep run RUN. Times are CPU seconds after imports, and the least of two rounds.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pandas as pd
import yaml
from matplotlib.figure import Figure

import cpid
from cpid.cli import plot
from cpid.plots import style
from cpid.runs.run_directory import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, RunDirectory

LIMITS = (1.0, 5.0, 10.0, 25.0, 50.0)
SEED_COUNT = 3
RUN_COUNTS = (2, 15, 150)


def create_sweep(original: RunDirectory, parent: Path, run_count: int) -> None:
    """Vary the limit fastest, then the seed, then the method's label."""
    config, summary = original.read_config(), original.read_summary()
    for index in range(run_count):
        method_index, seed = divmod(index // len(LIMITS), SEED_COUNT)
        limit, directory = LIMITS[index % len(LIMITS)], RunDirectory(parent / f"run_{index}")
        directory.create(config | {"cost_limit": limit, "seed": seed, "label": f"Method {method_index}"})
        directory.write_summary(summary | {"cost_limit": limit})
        shutil.copy(original.path / METRICS_FILE, directory.path)


def run_cpid_plot(sweep: Path) -> None:
    with mock.patch.object(sys, "argv", ["cpid-plot", str(sweep)]), redirect_stdout(StringIO()):
        plot._write_outputs()


def plot_with_matplotlib(sweep: Path) -> None:
    """Draw every run's return, cost and λ in one figure, as PNG and PDF."""
    figure = Figure((6.75, 2.2), dpi=style.DPI, layout="constrained")
    panels = figure.subplots(1, 3)
    for path in sweep.glob(f"*/{METRICS_FILE}"):
        metrics = pd.read_csv(path)
        for axes, metric in zip(panels, ("return", "cost", "lambda"), strict=True):
            axes.plot(metrics["steps"], metrics[metric])
    for extension in ("png", "pdf"):
        figure.savefig(sweep / f"reference.{extension}")


def load_with_pandas(sweep: Path) -> pd.DataFrame:
    return pd.DataFrame(
        yaml.load(path.read_bytes(), yaml.CSafeLoader) | json.loads(path.with_name(SUMMARY_FILE).read_bytes())
        for path in sweep.glob(f"*/{CONFIG_FILE}")
    )


def measure_cpu_seconds(function: Callable[[Path], object], sweep: Path) -> float:
    start_time = time.process_time()
    function(sweep)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN")
    original = RunDirectory(parser.parse_args().run)
    pairs = {"cpid-plot": (run_cpid_plot, plot_with_matplotlib), "load_results": (cpid.load_results, load_with_pandas)}
    for run_count in RUN_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            create_sweep(original, sweep := Path(directory), run_count)
            for name, functions in pairs.items():
                rounds = [[measure_cpu_seconds(function, sweep) for function in functions] for _ in range(2)]
                seconds, reference_seconds = map(min, zip(*rounds, strict=True))
                print(f"{name}, {run_count} runs: {seconds:.3f} s, {seconds / reference_seconds:.1f} × the reference")


if __name__ == "__main__":
    main()
