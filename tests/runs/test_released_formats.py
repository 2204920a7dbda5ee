"""Run directories that a release wrote must load in every later release. Never regenerate them: add a migration."""

import shutil
from pathlib import Path

import pytest
import yaml
from conftest import call_command, read_summary, run_expecting_success

import cpid
from cpid.config.validation import parse_stored_config
from cpid.runs.run_directory import RunDirectory

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("name", "length_override"),
    [
        pytest.param("navigation", "total_steps=96", marks=pytest.mark.slow),
        ("velocity", "total_steps=96"),
        ("sampled", "total_steps=96"),
        ("constrained", "max_iterations=4"),
        ("sweep", "max_iterations=4"),
    ],
)
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6])
def test_released_format_loads_plots_and_resumes(version, name, length_override, run_sweeps_in_process):
    shutil.copytree(FORMAT_1.with_name(f"format_{version}") / name, name)
    if name in ("navigation", "velocity"):
        assert call_command("evaluate", name, "--episodes", 1).code == 0
    if name in ("navigation", "sweep"):
        assert call_command("plot", name, "--out", "figures").code == 0
    before = cpid.load(name)
    run_expecting_success(f"resume={name}", length_override)
    after = cpid.load(name)
    assert set(after["status"]) == {"finished"}
    assert len(after) == len(before) + before["run"].nunique()
    assert after[after["iteration"] <= before["iteration"].max()].reset_index(drop=True).equals(before)


def test_format_4_keeps_action_mode():
    modes = [cpid.load_policy(FORMAT_1.with_name("format_4") / name).action_mode for name in ("navigation", "velocity")]
    assert modes == ["stochastic", "deterministic"]


def test_resumed_run_keeps_old_defaults():
    shutil.copytree(FORMAT_1 / "velocity", "velocity")
    run_expecting_success("resume=velocity", "total_steps=96")
    algo = yaml.safe_load(Path("velocity/config.yaml").read_text())["algo"]
    assert (algo["decay_power"], algo["normaliser_share"]) == (1, 1)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_earlier_formats_stay_uncalibrated(version):
    shutil.copytree(FORMAT_1.with_name(f"format_{version}") / "velocity", "velocity")
    repeated = parse_stored_config(RunDirectory(Path("velocity")).read_config())
    assert (repeated.algo.calibrate, repeated.algo.calibration_margin, repeated.cost_measure) == (False, None, "mean")


def test_tail_limit_of_format_5_loads_and_extends(skip_run_plot):
    shutil.copytree(FORMAT_1.with_name("format_5") / "tail", "tail")
    assert cpid.load_policy("tail").needs_cost
    assert call_command("evaluate", "tail").code == 0
    run_expecting_success("resume=tail", "total_steps=96")
    assert cpid.load("tail")["steps"].max() == 96


@pytest.mark.parametrize("name", ["sac", "lstm"])
def test_sac_and_lstm_of_format_6_load_and_extend(name, skip_run_plot):
    shutil.copytree(FORMAT_1.with_name("format_6") / name, name)
    assert cpid.evaluate(name).summary["return"] == pytest.approx(read_summary(name)["return"], rel=0.01)
    run_expecting_success(f"resume={name}", "total_steps=96")
    assert cpid.load(name)["steps"].max() == 96


def test_calibrated_format_4_run_loads_and_extends(skip_run_plot):
    shutil.copytree(FORMAT_1.with_name("format_4") / "calibrated", "calibrated")
    assert call_command("evaluate", "calibrated").code == 0
    before = cpid.load("calibrated")
    run_expecting_success("resume=calibrated", "total_steps=96")
    after = cpid.load("calibrated")
    assert after["steps"].tolist() == [30, 58, 64, 96]
    assert after.head(3).equals(before)
