import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import call_command, run_expecting_error
from fake_runs import get_legend_labels, read_output, run_plot, write_run
from matplotlib.image import imread

import cpid
from cpid.plots import run_summary, style


def plot_returns(*arguments):
    run_plot(*arguments)
    return read_output("curves").query("metric == 'return'")


def test_mean_aligns_seeds_on_steps_and_excludes_unfinished_runs():
    write_run("a", [1, 2, 3], kp=0.1, seed=0)
    write_run("b", [3, 5, 9], kp=0.1, seed=1, steps=[100, 300, 400])
    write_run("failed", [100], "failed", kp=0.1, seed=2)
    write_run("rerun", [100], "interrupted", kp=0.1, seed=0)
    write_run("nested/single", [7, 8, 9], kp=1, cost=30)
    data = plot_returns("--band", "ci")
    mean = data.query("setting == 'K_P = 0.1' and line == 'mean'")
    assert mean[["steps", "value", "seeds"]].to_numpy().tolist() == [[100, 2, 2], [200, 3, 2], [300, 4, 2]]
    assert mean["high"].tolist() == pytest.approx(mean["value"] + 12.7062, rel=1e-4)
    assert data.query("line == 'seed 1 (finished)'")["value"].tolist() == [5, 9]
    assert data.query("line == 'seed 2 (failed)'")["value"].tolist() == [100]
    assert data.query("setting == 'K_P = 1'")["high"].isna().all()
    assert read_output("results")[["seeds", "feasible", "best", "other_runs"]].to_numpy().tolist() == [
        [2, True, False, "1 failed, 1 repeated"],
        [1, False, False, "2 missing"],
    ]


def test_partial_last_row_is_ignored():
    with (write_run("a", [1, 2], "running").path / "metrics.csv").open("a") as file:
        file.write("300,12")
    assert plot_returns()["value"].tolist() == [1, 2]


def test_mean_starts_once_every_seed_has_an_estimate():
    write_run("a", [np.nan, 2, 3], seed=0)
    write_run("b", [np.nan, np.nan, 5], seed=1)
    assert plot_returns().query("line == 'mean'")[["steps", "value"]].to_numpy().tolist() == [[300, 4]]


def test_user_text_is_escaped_in_figures_and_tables():
    for index, name in enumerate(("a$\\b_{%|$", "plain")):
        write_run(f"${index}", env={"name": "Gym", "id": "Env-v0", "kwargs": {"id": name}})
    for figure in run_plot().values():
        figure.draw_without_rendering()  # Raises on invalid mathtext.
    assert set(read_output("curves")["setting"]) == {"id = a$\\b_{%|$", "id = plain"}
    assert r"a\$\textbackslash{}b\_\{\%\textbar{}\$" in Path("runs/figures/results.tex").read_text()
    assert r"a\$\\b\_{%\|\$" in Path("runs/figures/results.md").read_text()


def test_colorbar_replaces_legend_for_many_configurations():
    for index in range(20):
        write_run(str(index), [1, index], kp=index)
    figure = run_plot()["curves"]
    figure.draw_without_rendering()
    assert get_legend_labels(figure)[0] == "20 settings (n = 1)"
    assert read_output("curves")["setting"].nunique() == 20


def test_empty_or_missing_directory_is_rejected():
    Path("empty").mkdir()
    assert "no runs in empty" in run_expecting_error("empty", command="plot")
    assert "absent is not a directory" in run_expecting_error("absent", command="plot")
    assert not Path("empty/figures").exists()


def test_load_returns_one_row_per_logged_row():
    write_run("a", [1, 2], kp=0.1, seed=3)
    write_run("b", [5], "failed", kp=1)
    assert cpid.load("runs")[["kp", "seed", "status", "steps", "return"]].to_numpy().tolist() == [
        [0.1, 3, "finished", 100, 1],
        [0.1, 3, "finished", 200, 2],
        [1, 0, "failed", 100, 5],
    ]


def test_command_writes_png_and_pdf_at_requested_width_without_importing_torch():
    write_run("a")
    command = [sys.executable, "-X", "importtime", "-m", "cpid.cli.plot", "runs", "--widths", "3", "5.5"]
    assert "torch" not in subprocess.run(command, check=True, capture_output=True, text=True).stderr.split()
    assert imread("runs/figures/curves.png").shape[1] == 5.5 * style.DPI
    assert Path("runs/figures/curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--widths", 85, 170), "--widths takes inches"),
        (("--smooth", 0), "--smooth must be at least 1"),
        (("--order", "cpo"), "requires runs of several methods on several tasks"),
    ],
)
def test_invalid_option_is_rejected_before_writing(arguments, expected):
    write_run("a")
    assert expected in run_expecting_error("runs", *arguments, command="plot")
    assert not Path("runs/figures").exists()


def test_each_gymnasium_id_gets_separate_figures():
    for name in ("Near-v0", "Far-v0"):
        write_run(name, env={"name": "Gym", "id": name, "kwargs": {}})
    assert list(run_plot()) == ["Far-v0_curves", "Far-v0_control", "Near-v0_curves", "Near-v0_control"]


def test_facets_are_sorted_by_value_regardless_of_labels():
    for label, kp in (("A", 0.1), ("B", 0.1), ("B", 0.0), ("C", 0.0)):
        write_run(f"{label}{kp}", label=label, kp=kp)
    assert [axes.get_title() for axes in run_plot()["curves"].axes[:2]] == ["$K_P$ = 0", "$K_P$ = 0.1"]


def test_run_summary_finds_pid_terms_by_name(monkeypatch):
    directory, figures = write_run("a"), []
    pd.read_csv(path := directory.path / "metrics.csv").set_index("steps").sort_index(axis=1).to_csv(path)
    monkeypatch.setattr("cpid.plots.run_figure.apply_fallback_fonts", figures.append)
    run_summary.write_run_summary(directory, Path("curves.png"))
    assert [line.get_label() for line in figures[0].axes[3].lines] == ["P", "I", "D"]


def test_console_table_aligns_wide_characters():
    write_run("a", status="waiting", label="基线方法").path.joinpath("metrics.csv").unlink()
    assert call_command("plot", "runs").out.splitlines()[:2] == [
        "method    seeds  feasible  other runs",
        "基线方法  0                1 waiting",
    ]
