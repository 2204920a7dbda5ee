import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from conftest import call_command, run_expecting_error, run_expecting_success
from PIL import Image

import cpid
from cpid.runs.run_directory import RunDirectory

HEATER = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / "own-envs.md").read_text(), re.S)[1]
QUICK = (
    "total_steps=6e4",
    "ki=0.01",
    "algo.batch_size=300",
    "algo.minibatch_size=300",
    "algo.learning_rate=0.005",
    "algo.eval_episodes=300",
    "algo.action_mode=stochastic",  # Training holds that policy's cost at the limit.
)


class SixValueEnv(gymnasium.Env):
    """A step costs its action, 1 or 2, and terminates with probability 0.1 or 0.2, so J = 10 either way."""

    observation_space = gymnasium.spaces.Dict(cell=gymnasium.spaces.Discrete(3))
    action_space = gymnasium.spaces.Discrete(2, start=1)

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(self, cost=None, render_mode=None):
        self.cost, self.render_mode = cost, render_mode

    def render(self):
        return np.full((16, 32, 3), 255, np.uint8) if self.render_mode == "rgb_array" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"cell": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"cell": action}, action == 2, self.cost or action, self.np_random.random() < action / 10, False, {}


gymnasium.register("SixValueEnv-v0", SixValueEnv, max_episode_steps=1000)


@pytest.fixture
def heater():
    Path("heater.py").write_text(HEATER)
    yield "env=Gym", "env.id=heater:Heater-v0", "hydra.run.dir=run"
    sys.modules.pop("heater", None)
    gymnasium.registry.pop("Heater-v0", None)


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [3, 7])
def test_documented_env_reaches_constrained_optimum(heater, num_envs):
    assert len(HEATER.splitlines()) < 30
    run_expecting_success(*heater, *QUICK, "algo.calibrate=false", f"num_envs={num_envs}")
    summary = RunDirectory(Path("run")).read_summary()
    assert summary["cost"] == pytest.approx(25, abs=0.5)
    assert summary["return"] == pytest.approx(17.19, abs=0.4)


@pytest.mark.slow
def test_default_gains_handle_small_cost_scale(heater):
    Path("tiny_heater.py").write_text(HEATER.replace('"cost": gas + oil', '"cost": (gas + oil) / 1000'))
    result = run_expecting_success(
        *heater, *QUICK, "algo.calibrate=false", "env.id=tiny_heater:Heater-v0", "cost_limit=0.025"
    )
    assert RunDirectory(Path("run")).read_summary()["cost"] == pytest.approx(0.025, rel=0.02)
    assert re.search(r"cost 0\.02\d\d ±", result.out)


def test_video_requires_rgb_array_mode(heater):
    overrides = "total_steps=16", "algo.eval_episodes=1"
    run_expecting_success(*heater, *overrides)
    assert "rgb_array" in run_expecting_error("run", "--video", "heater.gif", command="evaluate")
    run_expecting_success("env=Gym", "env.id=SixValueEnv-v0", *overrides, "hydra.run.dir=six_values")
    assert call_command("evaluate", "six_values", "--video", "six_values.gif").code == 0
    with Image.open("six_values.gif") as clip:
        assert (clip.size, clip.convert("RGB").getpixel((0, 0))) == ((32, 16), (255, 255, 255))


@pytest.mark.slow
def test_two_constraints_converge_and_plot(heater):
    evaluation = "algo.eval_episodes=1000", "algo.action_mode=stochastic", "algo.calibrate=false"
    run_expecting_success(*heater, "total_steps=2e5", "cost_limit={gas:8,oil:14}", *evaluation)
    summary = RunDirectory(Path("run")).read_summary()
    assert [summary["cost_gas"], summary["cost_oil"]] == pytest.approx([8, 14], abs=0.4)
    assert summary["return"] == pytest.approx(15.5, abs=0.4)
    assert summary["lambda_gas"] > summary["lambda_oil"] > 0
    assert call_command("plot", "run").code == 0
    assert "lambda_oil" in Path("run/figures/curves.csv").read_text()


@pytest.mark.slow
def test_subprocesses_give_same_metrics(heater):
    overrides = ("total_steps=600", "algo.batch_size=200", "num_envs=2", "algo.eval_episodes=2")
    run_expecting_success(*heater, *overrides)
    run_expecting_success(*heater, *overrides, "env.subprocesses=true", "hydra.run.dir=apart")
    assert cpid.load("run")["return"].equals(cpid.load("apart")["return"])


@pytest.mark.slow
def test_six_value_step_with_discrete_actions_and_termination():
    run_expecting_success(
        "env=Gym", "env.id=SixValueEnv-v0", "total_steps=3e4", "algo.eval_episodes=2000", "hydra.run.dir=run"
    )
    folder = RunDirectory(Path("run"))
    assert folder.read_metrics()["cost"].mean() == pytest.approx(10, abs=0.5)
    assert folder.read_summary()["cost"] == pytest.approx(10, abs=0.7)
    assert folder.read_summary()["return"] > 4.3
    assert cpid.load_policy("run", sample=False)({"cell": 0}) == 2
    assert np.isfinite(folder.read_metrics()["episode_length"]).all()


@pytest.mark.parametrize("cost", ["[1,2]", "{heat:1,wear:2}"])
def test_multiple_costs_under_one_limit_are_rejected(cost):
    assert "never summed" in run_expecting_error("env=Gym", "env.id=SixValueEnv-v0", f"env.kwargs.cost={cost}")


@pytest.mark.slow
def test_ppo_trains_without_cost():
    run_expecting_success(
        "algo=ppo", "env=Gym", "env.id=CartPole-v1", "total_steps=2e4", "algo.eval_episodes=16", "hydra.run.dir=run"
    )
    assert RunDirectory(Path("run")).read_summary()["return"] > 60
