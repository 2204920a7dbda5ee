"""Every multiplier rule and gain starts from the same λ."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import CUSTOM_ENV_RUN, TINY_RUN, read_metrics, run_expecting_success

import cpid
from cpid.runs.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_run_plot")
CUSTOM_RULE = "multiplier._target_=custom_components.MovingAverageMultiplier"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("kp=0.1", 1),
        ("kp=0", 1),
        ("ki=0", 1),
        ("algo.predict=false", 1),
        ("algo=lagrangian", 1),
        ("algo=trpo_pid ki=0", 1),
        ("algo=focops", 1),
        (CUSTOM_RULE, 1),
        ("algo=cup", 0.2),
        ("gains=paper", 0),
        ("algo=trpo_pid gains=paper", 0),
        ("algo.head_start=2 kp=0", 2),
        ("algo.head_start=2 algo.initial_lambda=0.5", 2.5),
    ],
)
def test_initial_multiplier_matches_config(overrides, expected):
    run_expecting_success(
        *TINY_RUN, "total_steps=80", "env.max_episode_steps=50", *overrides.split(), "hydra.run.dir=run"
    )
    config = RunDirectory(Path("run")).read_config()["algo"]
    assert read_metrics("run")["lambda"][0] == config["initial_lambda"] + config["head_start"] == expected


@pytest.mark.parametrize("rule", ["ki=0", "multiplier._target_=examples.nu_pi.NuPi"])
def test_head_start_decays_without_integral_and_stays_decayed(rule):
    gains = ["kp=0"] if rule == "ki=0" else ["multiplier.kp=0", "multiplier.ki=0"]
    run_expecting_success(*CUSTOM_ENV_RUN, rule, *gains, "algo.head_start=2", "total_steps=640", "hydra.run.dir=run")
    run_expecting_success("resume=run", "total_steps=3200")
    assert read_metrics("run")["lambda"].tolist() == pytest.approx([2, 1] + [0] * 38)


def test_head_start_decay_resumes_exactly():
    overrides = [*CUSTOM_ENV_RUN[1:], "ki=0", "kp=0", "algo.head_start=2", "total_steps=1280", "algo.calibrate=false"]
    cpid.train("Gym", overrides=overrides, folder="run", callback=lambda row: row["iteration"] < 2)
    assert cpid.train("Gym", overrides=overrides, folder="run").metrics["lambda"][:5].tolist() == [2, 1.5, 1, 0.5, 0]


def test_small_kp_is_continuous_with_zero_kp():
    lambdas = [
        cpid.train("SafetyPointGoal1", overrides=[*TINY_RUN, "env.max_episode_steps=10"], kp=kp).metrics["lambda"]
        for kp in (0, 1e-9)
    ]
    np.testing.assert_allclose(*lambdas, atol=1e-6)


@pytest.mark.parametrize(("change", "expected"), [({}, 1), ({"kp": 0.0}, 0), ({"ki": 0.0}, 0)])
def test_format_2_config_shows_head_start_only_if_it_was_in_effect(change, expected):
    shutil.copytree(Path(__file__).parents[1] / "runs/format_2/navigation", "run")
    config = yaml.safe_load(Path("run/config.yaml").read_text()) | change
    config["algo"] |= {"head_start": 1.0, "predict": True}
    Path("run/config.yaml").write_text(yaml.dump(config))
    assert RunDirectory(Path("run")).read_config()["algo"]["head_start"] == expected
