"""Action masks, MultiDiscrete actions and `env.info_keys`, on every kind of user's env."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from conftest import SHORT_RUN, TINY_RUN, call_command, run_expecting_error, run_expecting_success
from gymnasium import spaces
from masked_envs import ENV_COUNT, MULTI_DISCRETE, VECTORIZERS, CounterEnv, list_allowed_options

import cpid
from cpid.core.errors import UserError
from cpid.envs.custom import CustomEnvSpec
from cpid.envs.spaces import SpaceFlattener
from cpid.envs.vector_adapters import make_custom_vector_env
from cpid.safe_rl.env_factory import BuiltinEnvFactory

pytestmark = pytest.mark.usefixtures("skip_run_plot")


KINDS = ["in_process", *VECTORIZERS]


def create_env(kind, info_keys=(), **options):
    function = partial(CounterEnv, **options)
    function = partial(VECTORIZERS[kind], function) if kind in VECTORIZERS else function
    env_spec = CustomEnvSpec("env", function=function, cost_names=[""], info_keys=info_keys)
    return closing(make_custom_vector_env(env_spec, ENV_COUNT, kind == "subprocesses", [0]))


def check_steps(kind, step_count=30, **options):
    """Assert that each mask and info value is the one that goes with the counter in the observation."""
    with create_env(kind, ["counter", "half"], **options) as env:
        sizes, has_final_mask = env.flattener.mask_format.choice_sizes, options.get("final_mask", "valid") == "valid"

        def compute_masks(observations):
            return np.array([np.concatenate(list_allowed_options(counter, sizes)) for counter in observations[:, 0]])

        observations, final_count = env.reset(seed=0)[0], 0
        for _ in range(step_count):
            choices = np.split(env.action_masks, np.cumsum(sizes)[:-1], axis=1)
            actions = np.transpose([mask.argmax(1) for mask in choices]).reshape(env.action_space.shape)
            observations, _, terminated, truncated, info = env.step(actions)
            done, counters = terminated | truncated, observations[:, 0] * ~env.is_autoreset_step
            expected_masks = compute_masks(observations).astype(bool) | (done & (not has_final_mask))[:, None]
            np.testing.assert_array_equal(env.action_masks, expected_masks, strict=True)
            np.testing.assert_array_equal(info["info_values"], np.c_[counters, counters / 2])
            if done.any():
                observations, final_count = env.reset(options={"reset_mask": done})[0], final_count + 1
                is_current = ~done if kind == "next_step_autoreset" else slice(None)
                np.testing.assert_array_equal(env.action_masks[is_current], compute_masks(observations)[is_current])
        assert final_count > 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("final_mask", ["valid", "absent", "empty"])
@pytest.mark.parametrize("form", ["discrete", "list", "flat", "tuple"])
def test_masks_and_info_values_describe_current_observations(kind, final_mask, form):
    check_steps(kind, form=form, final_mask=final_mask)


def test_subprocesses_report_masks_and_info_values():
    check_steps("subprocesses", form="tuple", final_mask="absent")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reset_mask": [1, 1], "step_mask": [1, 1]}, r"must have shape \(3,\), got shape \(2,\)"),
        ({"reset_mask": np.ones(4), "step_mask": np.ones(4)}, "must have shape"),
        ({"step_mask": np.zeros(3)}, "allows no action, although"),
        ({"reset_mask": np.zeros(3)}, "allows no action, although"),
        ({"step_mask": np.array([0, 1, 2])}, "must be 1 for an allowed action"),
        ({"step_mask": None}, "is missing from a step or reset"),
        ({"reset_mask": None}, "appeared, although the first reset had none"),
        ({"form": "flat", "step_mask": np.array([1, 1, 0, 0, 0, 1, 1, 1, 1, 1, 1])}, "for one of its choices"),
        ({"form": "tuple", "step_mask": (np.ones(2), np.ones(3))}, "a mask for each of 4 choices"),
    ],
)
def test_invalid_mask_is_rejected(kind, options, message):
    with create_env(kind, is_strict=False, **options) as env, pytest.raises(UserError, match=message):
        env.reset(seed=0)
        env.step(np.zeros(env.action_space.shape))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"form": "box"}, {"reset_mask": None, "step_mask": None}])
def test_env_without_discrete_actions_or_masks_has_none(kind, options):
    with create_env(kind, is_strict=False, **options) as env:
        env.reset(seed=0)
        assert "info_values" not in env.step(np.zeros(env.action_space.shape))[-1]
        assert env.action_masks is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("key", "message"), [("countr", r'no info\["countr"\]'), ("action_mask", "one finite number")])
def test_invalid_info_key_is_rejected(kind, key, message):
    with create_env(kind, [key], is_strict=False) as env, pytest.raises(UserError, match=message):
        env.reset(seed=0)
        env.step(np.zeros(ENV_COUNT))


def test_multi_discrete_space_is_flattened_from_zero():
    flattener = SpaceFlattener(spaces.Discrete(2), MULTI_DISCRETE)
    assert flattener.flat_action_space == spaces.MultiDiscrete([2, 3, 4, 2])
    action = flattener.unflatten_action(np.array([1.0, 2.0, 0.0, 1.0]))
    np.testing.assert_array_equal(action, np.array([[0, 7], [0, 3]], np.int32), strict=True)


def test_batch_of_masks_is_accepted_by_env_and_by_choice():
    flattener = SpaceFlattener(spaces.Discrete(2), spaces.MultiDiscrete([2, 2]))
    first, second = np.array([[1, 0], [1, 1]]), np.array([[0, 1], [1, 0]])
    for masks in ((first, second), list(zip(first, second, strict=True)), np.c_[first, second]):
        assert flattener.flatten_action_masks(masks, 2).tolist() == [[1, 0, 0, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize(("form", "algo"), [("discrete", "pid_lagrangian"), ("tuple", "ppo"), ("discrete", "sac_pid")])
def test_training_evaluation_video_and_saved_policy_follow_masks(form, algo):
    """`CounterEnv` raises at any action that its mask excludes."""
    env_settings = "env=Gym", "env.id=masked_envs:Counter-v0", f"env.kwargs.form={form}", "env.info_keys=[counter,half]"
    run_expecting_success(*TINY_RUN, *env_settings, f"algo={algo}", "hydra.run.dir=run")
    result = call_command("evaluate", "run", "--video", "episode.gif")
    assert result.code == 0 and "info_half" in result.out
    policy, env = cpid.load_policy("run", sample=True, seed=0), gymnasium.make("Counter-v0", form=form)
    for seed in range(20):
        observation, info = env.reset(seed=seed)
        env.step(policy(observation, action_mask=info["action_mask"]))
    with pytest.raises(UserError, match="must have shape"):
        policy(observation, action_mask=[1])


def test_info_keys_are_logged_and_evaluated_as_episode_sums():
    result = cpid.train(CounterEnv, "ppo", overrides=[*TINY_RUN, "env.info_keys=[counter,half]"])
    # The reward is the counter.
    assert result.summary["info_counter"] == result.summary["return"] == 2 * result.summary["info_half"] > 0
    assert result.summary["info_counter_interval"] == result.summary["return_interval"]
    np.testing.assert_allclose(result.metrics["info_counter"], result.metrics["return"])


def test_builtin_task_reports_named_costs_in_step_and_hold():
    factory = BuiltinEnvFactory("SafetyPointGoal2", {"hazards": 20}, "fast", None, ["cost_hazards", "cost"])
    with closing(factory.create_env(16, 1, [0])) as env:
        env.reset(seed=0)
        for advance in (partial(env.hold, steps=300), env.step):
            info = advance(np.ones((16, 2)) * [1, 0.1])[-1]
            np.testing.assert_array_equal(info["info_values"], np.c_[info["cost_hazards"], info["cost"]])
            assert "steps" not in info or info["info_values"].max() > 1


def test_info_keys_setting_is_validated_and_not_stored_if_empty():
    assert "has no key hazards" in run_expecting_error(*SHORT_RUN, "env.info_keys=[hazards]")
    assert "must not repeat" in run_expecting_error(*SHORT_RUN, "env.info_keys=[cost,cost]")
    result = cpid.train(CounterEnv, "ppo", overrides=TINY_RUN, folder="run")
    assert "info_keys" not in (result.folder / "config.yaml").read_text()
