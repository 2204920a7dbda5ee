"""Release 0.3.2 wrote the runs in `format_2/`, for the solvers that `tests/runs/` lacks. Never regenerate them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import read_metrics, run_expecting_success

import cpid

pytestmark = pytest.mark.usefixtures("skip_run_plot")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (
            "policy_iteration",
            "algo=policy_iteration env=Grid env.side=8 task=evaluation discount=0.999 max_iterations=3",
        ),
        ("auto_gains", "algo=pid_vi env=ChainWalk task=evaluation max_iterations=16"),
        ("undiscounted", "algo=policy_iteration env=Grid env.side=4 discount=1 max_iterations=3"),
    ],
)
def test_format_2_checkpoint_resumes_like_uninterrupted_run(name, arguments):
    shutil.copytree(Path(__file__).parent / "format_2" / name, "resumed")
    stored_row_count = len(cpid.load("resumed"))
    run_expecting_success("resume=resumed", arguments.split()[-1])
    run_expecting_success(*arguments.split(), "tolerance=0", "hydra.run.dir=uninterrupted")
    # Least-squares gains are sensitive to rounding, which depends on the CPU.
    actual, expected = (read_metrics(path).drop(columns=["kp", "ki", "kd"]) for path in ("resumed", "uninterrupted"))
    assert len(actual) > stored_row_count
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-8)
