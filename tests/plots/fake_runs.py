"""Writes run directories without training, and runs `cpid-plot` on them."""

import json
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from conftest import call_command, compose_jobs

from cpid.plots import style
from cpid.plots.figures import generate_plots
from cpid.plots.loading import find_runs
from cpid.plots.options import Band, PlotOptions
from cpid.runs.formats import FORMAT
from cpid.runs.run_directory import CONTROLLER_FILE, RunDirectory


@cache
def compose_config(*overrides):
    (settings,) = compose_jobs(*overrides)
    return settings.to_config()


def write_run(name, returns=(1, 2), status="finished", steps=None, cost=20.0, base=(), summary=None, **settings):
    """Write `runs/NAME`, whose config is that of the overrides `base` with `settings`. `algo` is merged."""
    config = compose_config(*base)
    config = config | settings | {"algo": config["algo"] | settings.get("algo", {})}
    directory = RunDirectory(Path("runs", name))
    directory.create(config)
    limit = config.get("cost_limit")
    metrics = {"steps": steps or np.arange(1, len(returns) + 1) * 100, "return": returns, "cost": cost}
    # A test adds the columns of named constraints with `update_run`.
    metrics |= {"cost_limit": None if isinstance(limit, dict) else limit}
    metrics |= dict.fromkeys(("lambda", "p_term", "i_term", "d_term", "u"), 0.5)
    pd.DataFrame(metrics).to_csv(directory.path / "metrics.csv", index=False)
    results = summary or {
        "return": returns[-1],
        "cost": cost,
        "cost_limit": limit,
        "cost_excess": 1,
        "verdict": None if cost is None else "met" if cost <= limit else "not met",
    }
    directory.write_summary({"status": status, **(results if status == "finished" else {})})
    return directory


def update_run(directory, summary=(), metrics=()):
    """Add or replace the entries `summary` and the columns `metrics` in the result of `write_run`."""
    directory.write_summary(directory.read_summary() | dict(summary))
    directory.read_metrics().assign(**dict(metrics)).to_csv(directory.path / "metrics.csv", index=False)
    return directory


def run_plot(*arguments):
    """Run `cpid-plot runs` without rendering, which is slow, and return its figures by name."""
    figures = {}
    with mock.patch.object(style, "save_figure", lambda figure, paths: figures.update({paths[0].stem: figure})):
        result = call_command("plot", "runs", *arguments)
    assert result.code == 0, result.err
    return figures


def read_output(name):
    return pd.read_csv(f"runs/figures/{name}.csv", converters={"other_runs": str})


def read_task_table():
    _, _, *lines = Path("runs/figures/tasks.md").read_text(encoding="utf-8").replace("\\", "").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def read_task_rows():
    """Return each task's name and its methods' test results."""
    return [[task, *cells] for task, _, *cells in read_task_table() if task]


def get_legend_labels(figure):
    return [text.get_text().replace("\n", " ") for text in figure.legends[0].get_texts()]


def write_controller(name, final_return=1.0, cost=10.0, base=(), summary=(), **entries):
    """Write `runs/NAME` as `cpid.evaluate` does for a callable, on the env and at the limit of the overrides `base`."""
    config = compose_config(*base)
    content = {"format": FORMAT, "label": "Base stock", "seed": 0}
    content |= {key: config[key] for key in ("env", "cost_limit", "cost_measure", "risk_level")} | entries
    results = {"return": final_return, "return_interval": [final_return - 1, final_return + 1], "episodes": 100}
    results |= {"cost": cost, "cost_interval": [cost - 1, cost + 2], "cost_limit": content["cost_limit"]}
    (path := Path("runs", name, CONTROLLER_FILE)).parent.mkdir(parents=True)
    path.write_text(json.dumps(content | {"summary": results | {"verdict": "met"} | dict(summary)}))
    return path


def build_plots(*names, band=Band.AUTO):
    """Return the plots of `runs` by name, without saving them, and stop once those in `names` have been built."""
    plots = {}
    with style.use_paper_style():
        for plot in generate_plots(find_runs([Path("runs")], with_controllers=True), PlotOptions(band=band)):
            plots[plot.name] = plot
            if names and plots.keys() >= set(names):
                break
    return plots


def get_legend_title(figure):
    return figure.legends[0].get_title().get_text()
