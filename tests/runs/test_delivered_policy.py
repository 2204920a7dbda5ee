"""Every way of reading a run directory's policy gives the one that its verdict is about."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from conftest import TINY_RUN, call_command, read_summary, run_expecting_success
from gymnasium.spaces import Box, Discrete
from known_envs import ScriptedEnv
from onnx.reference import ReferenceEvaluator
from PIL import Image

import cpid
from cpid.runs.run_writers import DirectoryRunWriter

pytestmark = pytest.mark.usefixtures("skip_run_plot")
OBSERVATIONS = np.zeros((2000, 1), np.float32)


class NoiseEnv(ScriptedEnv):
    """An episode of one step costs 2 if the action is far from 0, or under `needs_noise` if it is near 0."""

    action_space = Box(-4.0, 4.0, (1,), np.float64)

    def __init__(self, needs_noise=False, render_mode=None):
        def step_noise(env, action):
            return 100 + action, 2.0 * ((abs(action) < 1) == needs_noise), True

        super().__init__(step_noise, render_mode)

    def step(self, action):
        self.action = action[0]
        return super().step(action)

    def render(self):
        return np.full((8, 8, 3), round(128 + 30 * self.action), np.uint8)


class ChoiceEnv(ScriptedEnv):
    action_space = Discrete(3, start=5)

    def step(self, action):
        return np.zeros(1), float(action), True, False, {"cost": 0.0}


gymnasium.register("Noise-v0", NoiseEnv)
NOISE_RUN = (*TINY_RUN, "env.id=Noise-v0", "algo.eval_episodes=200", "algo.learning_rate=1e-4", "cost_limit=1.6")


def train_noise_run(*overrides, **arguments):
    return cpid.train("Gym", overrides=[*NOISE_RUN, *overrides], folder="run", **arguments)


def get_mean_action(path):
    return cpid.load_policy(path, sample=False)([0.0]).item()


def interrupt_at(steps):
    def callback(row):
        if row["steps"] >= steps:
            raise KeyboardInterrupt

    return callback


def export_model(*options):
    assert call_command("evaluate", "run", "--export", "policy.onnx", *options).code == 0
    return ReferenceEvaluator("policy.onnx")


@pytest.mark.parametrize(("needs_noise", "mode"), [(False, "deterministic"), (True, "stochastic")])
def test_policies_and_video_follow_action_mode(needs_noise, mode):
    result = train_noise_run(f"env.kwargs.needs_noise={needs_noise}")
    assert (result.summary["action_mode"], result.summary["verdict"]) == (mode, "met")
    in_memory = cpid.train("Gym", overrides=[*NOISE_RUN, f"env.kwargs.needs_noise={needs_noise}"])
    for policy in (result.policy, in_memory.policy, cpid.load_policy("run", seed=1)):
        policy.reset()
        cost = 2 * np.mean((abs(policy(OBSERVATIONS)) < 1) == needs_noise)
        assert policy.action_mode == mode and cost == pytest.approx(result.summary["cost"], abs=0.2)
    for sample in (False, True):
        assert (np.ptp(cpid.load_policy("run", sample=sample)(OBSERVATIONS)) > 0.1) == sample

    output = call_command("evaluate", "run", "--video", "episode.gif").out
    scores, label = json.loads(Path("run/evaluation.json").read_text()), "sampled" if needs_noise else "mean"
    assert f"The saved policy takes {label} actions" in output and scores["action_mode"] == mode
    assert scores[label]["cost_interval"] == result.summary["cost_interval"]
    with Image.open("episode.gif") as clip:
        is_mean_action = abs(clip.convert("L").getpixel((0, 0)) - 128 - 30 * get_mean_action("run")) < 2
    assert is_mean_action != needs_noise


def test_reset_does_not_repeat_samples():
    policy = train_noise_run("algo.action_mode=stochastic").policy
    first_action = policy([0.0])
    policy.reset()
    assert policy([0.0]) != first_action == cpid.load_policy("run", seed=0)([0.0])


def test_default_episode_count_is_reproduced_by_evaluation_command():
    summary = train_noise_run("algo.eval_episodes=null", "env.kwargs.needs_noise=true").summary
    call_command("evaluate", "run")
    scores = json.loads(Path("run/evaluation.json").read_text())["sampled"]
    assert (scores["episodes"], scores["cost"]) == (summary["episodes"], summary["cost"])


def test_stochastic_gaussian_model_samples_and_outputs_distribution():
    result = train_noise_run("env.kwargs.needs_noise=true")
    model = export_model()
    actions, mean, std = model.run(["action", "mean", "std"], {"observation": OBSERVATIONS})
    assert mean == pytest.approx(np.full((2000, 1), get_mean_action("run")), abs=1e-5)
    assert std == pytest.approx(np.full((2000, 1), 4 * np.exp(-0.5)), rel=0.01)
    expected = result.policy(OBSERVATIONS)
    assert (actions.mean(), actions.std()) == pytest.approx((expected.mean(), expected.std()), abs=0.4)
    assert (actions.min(), actions.max()) == (-4, 4)
    assert not np.array_equal(model.run(["action"], {"observation": OBSERVATIONS})[0], actions)


def test_stochastic_categorical_model_samples_and_outputs_probabilities():
    overrides = [*TINY_RUN, "algo.action_mode=stochastic", "algo.learning_rate=0.06"]
    policy = cpid.train(lambda: ChoiceEnv(None), overrides=overrides, folder="run").policy
    actions, probabilities = export_model().run(["action", "probabilities"], {"observation": OBSERVATIONS})
    assert np.ptp(probabilities[0]) > 0.2
    for samples in (actions, policy(OBSERVATIONS)):
        assert np.bincount(samples - 5, minlength=3) / 2000 == pytest.approx(probabilities[0], abs=0.07)


@pytest.mark.slow
def test_deterministic_run_exports_mean_action():
    train_noise_run()
    (actions,) = export_model().run(None, {"observation": OBSERVATIONS})
    assert actions == pytest.approx(np.full((2000, 1), get_mean_action("run")), abs=1e-5)


@pytest.mark.parametrize(("setting", "mode"), [("null", "stochastic"), ("deterministic", "deterministic")])
def test_policy_without_verdict_samples_unless_mode_is_fixed(setting, mode):
    overrides = "snapshot_every=80", f"algo.action_mode={setting}"
    with pytest.raises(KeyboardInterrupt):
        train_noise_run(*overrides, callback=interrupt_at(160))
    assert "verdict" not in read_summary("run") and cpid.load_policy("run").action_mode == mode
    assert train_noise_run(*overrides).policy.action_mode == "deterministic"
    assert cpid.load_policy("run/snapshots/80").action_mode == mode


@pytest.mark.parametrize("is_stopped", [False, True])
def test_extended_run_delivers_evaluated_policy_until_it_has_new_results(is_stopped):
    train_noise_run(f"total_steps={480 if is_stopped else 240}", callback=lambda row: row["steps"] < 240)
    evaluated_action = get_mean_action("run")
    call_command("evaluate", "run")
    for steps in (400, 480):
        with pytest.raises(KeyboardInterrupt):
            train_noise_run("total_steps=480", callback=interrupt_at(steps))
        assert read_summary("run")["steps"] == 240 and Path("run/evaluation.json").exists()
        assert cpid.load_policy("run")([0.0]).item() == evaluated_action != get_mean_action("run/checkpoint.npz")
        assert cpid.load_policy("run/checkpoint.npz").action_mode == "stochastic"

    Path("run/snapshots/240.npz").rename("moved.npz")
    with pytest.raises(ValueError, match=r"240\.npz, which is missing"):
        cpid.load_policy("run")
    assert train_noise_run("total_steps=480").summary["steps"] == 480
    assert cpid.load_policy("run")([0.0]).item() == get_mean_action("run/checkpoint.npz")
    assert not Path("run/evaluation.json").exists() and Path("run/snapshots/240.json").exists()


def test_failure_before_summary_is_written_keeps_earlier_action_mode(monkeypatch):
    train_noise_run("total_steps=238")
    summary = json.loads(Path("run/summary.json").read_text())
    monkeypatch.setattr("cpid.safe_rl.evaluation.PolicyEvaluator.try_validation", lambda *_: None)
    monkeypatch.setattr(DirectoryRunWriter, "finish_run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_noise_run("total_steps=240")
    assert cpid.load_policy("run/checkpoint.npz").action_mode == "stochastic"
    assert cpid.load_policy("run").action_mode == read_summary("run")["action_mode"] == summary["action_mode"]
    assert summary["action_mode"] == "deterministic"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_earlier_format_delivers_sampled_actions_until_it_is_evaluated_again(version):
    shutil.copytree(Path(__file__).with_name(f"format_{version}") / "velocity", "run")
    assert cpid.load_policy("run").action_mode == read_summary("run")["action_mode"] == "stochastic"
    if version == 3:
        run_expecting_success("resume=run", "total_steps=96")
        assert cpid.load_policy("run").action_mode == read_summary("run")["action_mode"]
        assert cpid.load_policy("run/snapshots/64").action_mode == "stochastic"
