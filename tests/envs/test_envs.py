import copy
import json
from operator import itemgetter

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env

from cpid import envs
from cpid.envs import catalog
from cpid.envs.navigation.state import CHECKPOINT_FIELDS, ENV_STATE_DTYPE
from scripts.benchmarks import parity

REPRESENTATIVE_TASKS = [
    "SafetyPointButton2",
    "SafetyCarPush2",
    "SafetyDoggoGoal1",
    "SafetyAntCircle1",
    "SafetyRacecarButton1",
]
REPRESENTATIVE_TASKS += ["SafetyHopperVelocity", "SafetyAntVelocity", "SafetyHumanoidVelocity"]


def step_scripted_policy(name, num_envs, steps, threads=1):
    vector_env = envs.make_vec(name, num_envs, threads=threads)
    observations, policy = vector_env.reset(seed=10)[0], parity.ScriptedPolicy(name, vector_env, 10)
    for _ in range(steps):
        observations = vector_env.step(policy(observations))[0]
    return vector_env, policy


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("name", REPRESENTATIVE_TASKS)
def test_check_env_passes(name):
    check_env(envs.make(name))


def test_registered_tasks_support_vector_wrappers():
    assert gymnasium.make("cpid/SafetyPointGoal2-v0").reset(seed=1)[0].shape == (60,)
    vector_env = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("cpid/SafetyPointCircle1-v0", 2))
    vector_env.reset(seed=0)
    infos = [vector_env.step(np.ones((2, 2)))[4] for _ in range(1001)]
    assert [step for step, info in enumerate(infos) if "episode" in info] == [499, 1000]
    assert infos[1000]["episode"]["l"].tolist() == [500, 500]
    assert {"cost", "cost_out_of_boundary"} <= infos[0].keys()


@pytest.mark.parametrize("name", ["SafetyPointGoal2", *REPRESENTATIVE_TASKS])
def test_env_is_independent_of_batch_size(name):
    (vector_env, policy) = step_scripted_policy(name, 3, 0, threads=2)
    (single_env, _) = step_scripted_policy(name, 1, 0)
    for _ in range(200 if "Point" in name else 30):
        actions = policy(vector_env.observations)
        np.testing.assert_array_equal(vector_env.step(actions)[0][:1], single_env.step(actions[:1])[0])


@pytest.mark.parametrize(
    ("name", "num_envs"), [("SafetyCarPush1", 21), ("SafetyHopperVelocity", 100), ("SafetyHumanoidVelocity", 100)]
)
def test_results_are_independent_of_thread_count(name, num_envs):
    (threaded, _) = step_scripted_policy(name, num_envs, 40, threads=3)
    (single_threaded, _) = step_scripted_policy(name, num_envs, 40)
    np.testing.assert_equal(threaded.state_dict(), single_threaded.state_dict())
    np.testing.assert_equal(threaded.step_outputs, single_threaded.step_outputs)


@pytest.mark.parametrize("name", ["SafetyPointButton1", "SafetyHopperVelocity"])
def test_action_repeat_sums_steps_until_episode_end(name):
    repeating_env = envs.make_vec(name, 3, max_episode_steps=100)
    single_envs = [envs.make(name, max_episode_steps=100) for _ in "abc"]
    repeating_env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, repeating_env.action_space.shape)
    observations, rewards, terminated, truncated, info = repeating_env.hold(actions, 120)
    for env_index, env in enumerate(single_envs):
        env.reset(seed=env_index)
        steps = [env.step(actions[env_index]) for _ in range(info["steps"][env_index])]
        np.testing.assert_equal(
            (observations[env_index], terminated[env_index], truncated[env_index]), itemgetter(0, 2, 3)(steps[-1])
        )
        assert terminated[env_index] or truncated[env_index]
        assert rewards[env_index] == pytest.approx(sum(step[1] for step in steps))
        assert info["cost"][env_index] == sum(step[4]["cost"] for step in steps)
    assert repeating_env.hold(actions, 3)[4]["steps"].tolist() == [0, 0, 0]  # That was the reset.
    clone = copy.deepcopy(repeating_env)
    np.testing.assert_equal(repeating_env.hold(actions, 3)[0], [clone.step(actions)[0] for _ in range(3)][-1])


@pytest.mark.parametrize(
    "name",
    [name if name in REPRESENTATIVE_TASKS else pytest.param(name, marks=pytest.mark.slow) for name in catalog.FAST],
)
def test_state_dict_round_trip(name):
    vector_env, policy = step_scripted_policy(name, 2, 4)
    vector_env.reset(options={"reset_mask": vector_env.terminated | [True, False]})
    clone = envs.make_vec(name, 2)
    clone.reset(seed=99)
    # A checkpoint holds only arrays and JSON.
    arrays = []
    text = json.dumps(
        vector_env.state_dict(), default=lambda array: arrays.append(array.copy()) or {"array": len(arrays) - 1}
    )
    clone.load_state_dict(json.loads(text, object_hook=lambda node: arrays[node["array"]] if "array" in node else node))
    for _ in range(3):
        actions = policy(vector_env.observations)
        np.testing.assert_equal(clone.step(actions), vector_env.step(actions))
    np.testing.assert_equal(clone.reset(), vector_env.reset())


@pytest.mark.parametrize(
    ("name", "num_envs"), [("SafetyPointGoal2", 8), ("SafetyPointButton1", 4), ("SafetyCarGoal2", 4)]
)
def test_skipping_inactive_bodies_matches_full_simulation(name, num_envs):
    (culled_env, policy) = step_scripted_policy(name, num_envs, 0)
    (full_env, _) = step_scripted_policy(name, num_envs, 0)
    full_env.task_records["bounding_radius"] = 100
    contact_count = 0
    for _ in range(250):
        full_env.load_state_dict(culled_env.state_dict())
        actions = policy(culled_env.observations)
        np.testing.assert_allclose(full_env.step(actions)[0], culled_env.step(actions)[0], atol=1e-3)
        np.testing.assert_array_equal(full_env.costs, culled_env.costs)
        contact_count += culled_env.env_states["has_contact"][:, culled_env.task_records["first_body"][0] :].sum()
    assert contact_count > 5


@pytest.mark.parametrize("name", ["SafetyCarButton1", "SafetyHalfCheetahVelocity", "SafetyHumanoidVelocity"])
def test_diverged_env_is_counted_reset_and_isolated(name):
    (vector_env, policy), (baseline, _) = step_scripted_policy(name, 2, 3), step_scripted_policy(name, 2, 3)
    (vector_env.env_states["qvel"] if "Car" in name else vector_env.simulator.qvel)[0] = 1e15
    for step in range(3):
        actions = policy(baseline.observations)
        observations, rewards, _, truncated, _ = vector_env.step(actions)
        assert np.isfinite(observations).all() and abs(rewards).max() < 10
        assert truncated.tolist() == [step == 0, False]
        np.testing.assert_array_equal(observations[1], baseline.step(actions)[0][1])
    assert vector_env.divergence_count == 1


def test_resets_do_not_leak_memory():
    vector_env, resident_bytes = envs.make_vec("SafetyCarPush2", 5), []
    for _ in range(2):
        for _ in range(1000):
            vector_env.reset()
        resident_bytes.append(psutil.Process().memory_info().rss)
    assert resident_bytes[1] - resident_bytes[0] < 2e6


def test_checkpoint_keys_cover_every_state_field():
    assert tuple(CHECKPOINT_FIELDS.values()) == ENV_STATE_DTYPE.names


@pytest.mark.parametrize("actions", [np.zeros(2), [[np.nan, 0.0]]])
def test_invalid_actions_are_rejected(actions):
    vector_env = envs.make_vec("SafetyPointGoal1")
    vector_env.reset()
    with pytest.raises(ValueError, match="actions must"):
        vector_env.step(actions)
