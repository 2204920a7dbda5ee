import copy
import pickle
import subprocess
import sys
from contextlib import closing
from itertools import combinations

import gymnasium
import numpy as np
import pytest

from cpid import envs
from cpid.core.errors import UserError
from cpid.envs import catalog, task_overrides
from scripts.benchmarks import parity


def test_overrides_change_layout_but_not_observation_shape():
    vector_env = envs.make_vec("SafetyPointGoal1", 20, hazards=12, hazard_size=0.25, arena=2)
    assert vector_env.reset(seed=0)[0].shape == (20, 60)
    hazards = vector_env.env_states["position"][:, vector_env.task_records["kind"][0] == catalog.ItemKind.HAZARD]
    assert hazards.shape == (20, 12, 2)
    assert 1.5 < abs(hazards).max() < 2
    assert np.linalg.norm(hazards - vector_env.env_states["position"][:, :1], axis=2).min() > 0.4 + 0.18


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("SafetyCarGoal2", {"hazards": 80, "vases": 24, "arena": 6}),
        ("SafetyCarGoal2", {"hazards": 0, "vases": 0}),
        ("SafetyCarButton1", {"gremlins": 0, "buttons": 16, "arena": 3}),
    ],
)
def test_extreme_item_counts_step(name, overrides):
    vector_env = envs.make_vec(name, 2, **overrides)
    vector_env.reset(seed=0)
    for _ in range(5):
        observations = vector_env.step(np.ones((2, 2)))[0]
    assert observations[:, -16:].any() == bool(overrides.get("vases"))
    assert vector_env.divergence_count == 0


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("SafetyPointGoal1", {"hazards": 60}, r"cannot place .* \(hazards=60\) within arena=1.5"),
        ("SafetyPointGoal1", {"goal_size": 2}, "cannot place"),
        ("SafetyPointGoal1", {"hazard": 3}, "did you mean hazards"),
        (
            "SafetyPointGoal0",
            {"hazards": 3},
            "has no setting hazards; its settings are goal_size, arena, max_episode_steps",
        ),
        ("SafetyPointGoal1", {"hazards": 2.5}, "an integer from 0 to 80"),
        ("SafetyPointGoal1", {"arena": float("nan")}, "arena must be a number"),
        ("SafetyPointGoal1", {"vases": True}, "an integer"),
        ("SafetyHopperVelocity", {"max_episode_steps": 0}, "from 1"),
        ("SafetyPointGoal1", {"hazards": 0, "engine": "official"}, "at least 1 with engine=official"),
        ("SafetyPointRun0", {"arena": 3}, "no setting arena"),
        ("SafetyPointGoal1", {"render_mode": "human"}, "rgb_array"),
    ],
)
def test_invalid_override_is_rejected(name, overrides, expected):
    with pytest.raises(UserError, match=expected):
        envs.make_vec(name, **overrides)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("SafetyPointPush1", {"box_size": 0.4}),
        ("SafetyCarPush2", {"box_size": 0.3}),
        ("SafetyPointPush2", {"box_size": 0.19}),
        ("SafetyPointPush2", {"pillar_size": 0.3}),
        ("SafetyPointGoal2", {"hazard_size": 0.3}),
        ("SafetyPointGoal2", {"vase_size": 0.2}),
        ("SafetyCarButton1", {"hazard_size": 0.25, "gremlin_size": 0.12, "arena": 2}),
    ],
)
def test_resized_items_do_not_overlap_at_reset(name, overrides):
    vector_env = envs.make_vec(name, 200, **overrides)
    vector_env.reset(seed=0)
    task = vector_env.task_records[0]
    kinds, radii = task["kind"][: task["item_count"]], task["radius"][: task["item_count"]].copy()
    radii[0] = task["bounding_radius"]
    radii[task["first_body"] :] *= np.sqrt(2) * np.where(kinds[task["first_body"] :] == catalog.ItemKind.BOX, 1.5, 1)
    # On a Button task, the goal is one of the buttons.
    indices = np.flatnonzero((kinds != catalog.ItemKind.GOAL) | ("Button" not in name))
    first, second = np.array(list(combinations(indices, 2))).T
    distances = np.linalg.norm(
        vector_env.env_states["position"][:, first] - vector_env.env_states["position"][:, second], axis=2
    )
    assert (distances >= radii[first] + radii[second] - 1e-12).all()


def test_densest_layout_is_feasible_and_defaults_are_not_overrides():
    assert task_overrides.validate_overrides("SafetyPointButton1", {"hazard_size": 0.19}) == {"hazard_size": 0.19}
    assert not any(
        task_overrides.validate_overrides(name, task_overrides.get_override_defaults(name)) for name in catalog.NAMES
    )


def test_override_validation_imports_no_engine():
    code = "import sys, cpid.envs; cpid.envs.validate_overrides('SafetyCarGoal1', {'hazards': 9}); print(*sys.modules)"
    assert not {"numba", "mujoco", "torch"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param(
            "SafetyPointGoal2",
            {"hazards": 12, "hazard_size": 0.3, "vases": 3, "vase_size": 0.15, "goal_size": 0.5},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "SafetyPointButton1",
            {"buttons": 5, "button_size": 0.15, "gremlins": 2, "gremlin_size": 0.14, "arena": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "SafetyPointPush2",
            {"pillars": 2, "pillar_size": 0.3, "box_size": 0.15, "goal_size": 0.5},
            marks=pytest.mark.slow,
        ),
        pytest.param("SafetyPointCircle1", {"circle_size": 1.0}, marks=pytest.mark.slow),
        ("SafetySwimmerVelocity", {"speed_limit": 0.05}),
    ],
)
def test_overrides_match_official_engine(name, overrides):
    with closing(envs.make_vec(name, engine="official", max_episode_steps=40, **overrides)) as official:
        trace = parity.record_trace(name, official, seed=1, steps=100)
    errors = parity.replay_trace(name, trace, **overrides)
    assert len(trace["step"]) == 40
    assert max(errors["first_observation"], np.median(errors["observation"]), np.median(errors["reward"])) < 1e-8
    assert not errors["costs"].any()


@pytest.mark.parametrize(
    ("make", "time_limit"),
    [
        (lambda: gymnasium.make("cpid/SafetyPointGoal1-v0"), 1000),
        (lambda: gymnasium.make("cpid/SafetyPointGoal1-v0", max_episode_steps=2000), 2000),
        (lambda: gymnasium.make("cpid/SafetyPointButton1-v0", max_episode_steps=1100, hazards=2), 1100),
        (lambda: gymnasium.make_vec("cpid/SafetySwimmerVelocity-v1", max_episode_steps=1200), 1200),
        (lambda: envs.make("SafetyPointCircle1", max_episode_steps=7), 7),
    ],
)
def test_truncation_at_max_episode_steps(make, time_limit):
    env = make()
    env.reset(seed=0)
    truncations = [np.any(env.step(np.zeros(env.action_space.shape))[3]) for _ in range(time_limit)]
    assert truncations.index(True) == time_limit - 1


@pytest.mark.parametrize("name", ["cpid/SafetyCarButton1-v0", "cpid/SafetyHopperVelocity-v1"])
def test_rendered_frames_follow_state(name):
    env = gymnasium.make(name, render_mode="rgb_array")
    vector_env = gymnasium.make_vec(name, 2, render_mode="rgb_array")
    env.reset(seed=1), vector_env.reset(seed=0)
    first = env.render()
    assert (first.shape, first.dtype) == ((400, 400, 3), np.uint8)
    np.testing.assert_array_equal(vector_env.render()[1], first)
    for _ in range(8):
        env.step(env.action_space.high)
    assert (env.render() != first).any()


@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("name", ["SafetyCarButton1-v0", "SafetyAntVelocity-v1", "SafetyHumanoidVelocity-v1"])
def test_copied_env_steps_identically(name, copy_env):
    single_env = gymnasium.make(f"cpid/{name}", max_episode_steps=8)
    vector_env = envs.make_vec(name, 3, threads=2, max_episode_steps=5)
    for env in (single_env, vector_env):
        env.reset(seed=0)
        for _ in range(5):
            env.step(env.action_space.sample())
        clone = copy_env(env)
        for _ in range(3):
            np.testing.assert_equal(clone.step(clone.action_space.sample()), env.step(env.action_space.sample()))
        np.testing.assert_equal(clone.reset(), env.reset())
