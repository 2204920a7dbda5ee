"""`algo.lidar_power`, from the training to the saved policy."""

import numpy as np
import pytest
from conftest import SHORT_RUN, call_command, run_expecting_error, run_expecting_success
from onnx.reference import ReferenceEvaluator

import cpid
from cpid.envs import catalog
from cpid.safe_rl.normalizer import Normalizer

pytestmark = pytest.mark.usefixtures("skip_run_plot")


def test_obstacle_columns_exclude_goal_and_box():
    # After 12 sensors, the official order is the goal, the hazards and the vases; in Push the box is last.
    assert catalog.NAVIGATION["SafetyPointGoal1"].get_obstacle_columns(60) == list(range(28, 60))
    assert catalog.NAVIGATION["SafetyPointPush1"].get_obstacle_columns(76) == list(range(28, 60))
    assert catalog.NAVIGATION["SafetyPointCircle1"].get_obstacle_columns(28) == []


def test_normalizer_moments_use_powered_readings():
    readings = np.random.default_rng(0).random((100, 3))
    normalizer, expected_inputs = Normalizer(3, [1], 8), readings ** [1, 8, 1]
    normalizer.update(readings)
    assert normalizer(readings) == pytest.approx(
        (expected_inputs - expected_inputs.mean(0)) / expected_inputs.std(0), abs=1e-5
    )


def test_lidar_power_is_saved_with_policy():
    run_expecting_success(
        *SHORT_RUN, "total_steps=1024", "algo.lidar_power=4", "algo.learning_rate=0.1", "hydra.run.dir=run"
    )
    assert call_command("evaluate", "run", "--export", "policy.onnx", "--action-mode", "deterministic").code == 0
    observations = np.random.default_rng(0).random((20, 60), np.float32)
    exported = ReferenceEvaluator("policy.onnx").run(None, {"observation": observations})[0]
    assert exported == pytest.approx(cpid.load_policy("run", sample=False)(observations), abs=1e-4)
    assert "lidar_power: 4" in run_expecting_success("init=run", "--show").out
    assert "algo.lidar_power=4" in run_expecting_error("init=run", "algo.lidar_power=8")
