from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import CUSTOM_ENV_RUN, SHORT_RUN, TINY_RUN, call_command, compose_jobs, run_expecting_success
from known_envs import ScriptedEnv, step_linear
from toy_tasks import ConstantObservationEnv

import cpid
from cpid import envs
from cpid.runs.run_directory import RunDirectory
from cpid.safe_rl.adam import Adam
from cpid.safe_rl.trainer import DeepRlTrainer

SMALL = (
    "algo.hidden_sizes=[16]",
    "num_envs=32",
    "algo.batch_size=320",
    "algo.minibatch_size=320",
    "algo.learning_rate=0.02",
)
PLAIN = (
    "algo.optimiser=adam",
    "algo.momentum=0.9",
    "algo.lidar_power=1",
    "algo.action_repeat=1",
    "algo.initial_log_std=-0.5",
)
"""A toy task stands in for PointGoal1, and must not take the defaults that suit its robot."""


@pytest.fixture
def use_toy_env(monkeypatch):
    def patch_env(step_function):
        monkeypatch.setattr(
            envs, "make_vec", lambda name, num_envs, **_: ConstantObservationEnv(num_envs, step_function)
        )

    return patch_env


def train(*arguments, threads=1):
    paper = () if "algo=lagrangian" in arguments else ("algo.predict=false", "algo.head_start=0")
    by_key = {text.partition("=")[0]: text for text in (*SMALL, *PLAIN, *paper, "algo.calibrate=false", *arguments)}
    return train_with_defaults(*by_key.values(), threads=threads)


def train_with_defaults(*arguments, threads=1):
    (settings,) = compose_jobs(*arguments)
    trainer, rows = DeepRlTrainer(settings, threads), []
    while not trainer.done:
        rows += trainer.run_iteration()
    return trainer, {key: np.array([row[key] for row in rows], float) for key in rows[0]}


def compute_reward_and_cost(action, reward_scale=1.0):
    """With a limit of 6 the best action is 0.2, where the reward's slope over the cost's is 1.2."""
    return reward_scale * -((action - 0.5) ** 2), (action + 1) / 2


def test_critics_converge_across_truncations(use_toy_env):
    use_toy_env(lambda action: (1.0, 0.25))
    trainer, rows = train("discount=0.9", "total_steps=6e4")
    values = [critic(torch.zeros(1, 1)).item() for critic in trainer.algorithm.critics.critics]
    assert values == pytest.approx([10, 2.5], rel=0.01)
    assert (rows["return"][-1], rows["cost"][-1]) == pytest.approx((10, 2.5))


@pytest.mark.slow
def test_multiplier_converges_to_known_optimum(use_toy_env):
    use_toy_env(compute_reward_and_cost)
    _, rows = train(
        *("cost_limit=6", "kp=0.2", "ki=0.05", "discount=0", "total_steps=1e5"),
        *("algo.advantages=raw", "algo.initial_log_std=-1.5"),
    )
    assert rows["cost"][-50:].mean() == pytest.approx(6, abs=0.1)
    assert rows["lambda"][-50:].mean() == pytest.approx(1.2, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["setting", "env"])
@pytest.mark.parametrize("balance", [True, False])
def test_balancing_makes_lambda_invariant_to_reward_scale(use_toy_env, balance, where):
    def train_at_scale(scale):
        use_toy_env(lambda action: compute_reward_and_cost(action, scale if where == "env" else 1.0))
        scaling = f"algo.reward_scale={scale if where == 'setting' else 1}"
        common = (
            "cost_limit=6",
            "kp=0.2",
            "ki=0.05",
            "discount=0.5",
            "total_steps=3e4",
            "algo.advantages=raw",
        )
        return train(*common, f"algo.balance={balance}", scaling)[1]["lambda"]

    plain = train_at_scale(1)
    for scale in (0.01, 100):
        change = np.abs(train_at_scale(scale) - plain).mean() / plain.mean()
        assert change < 0.02 if balance else change > 0.5


@pytest.mark.slow
def test_scaled_gains_make_lambda_invariant_to_cost_scale(use_toy_env):
    def train_at_scale(scale):
        use_toy_env(lambda action: (compute_reward_and_cost(action)[0], scale * compute_reward_and_cost(action)[1]))
        scaling = "algo.balance=true", "algo.scale_gains=true", f"cost_limit={6 * scale}"
        return train(*scaling, "discount=0.5", "total_steps=2e4")[1]["lambda"]

    plain = train_at_scale(1)
    assert plain[-1] > 0
    for scale in (0.001, 1000):
        assert np.abs(train_at_scale(scale) - plain).mean() < 0.02 * plain.mean()


def test_balancing_handles_zero_cost(use_toy_env):
    use_toy_env(lambda action: (action, 0.0))
    _, rows = train("algo.balance=true", "algo.initial_lambda=1", "total_steps=1e4")
    assert (rows["beta"] == 1).all()
    assert rows["return"][-1] > rows["return"][0] + 1


def test_thread_count_does_not_change_metrics():
    settings = (*SMALL, "env=SafetyPointGoal2", "cost_limit=0", "algo.balance=true", "total_steps=4000")
    np.testing.assert_equal(train_with_defaults(*settings)[1], train_with_defaults(*settings, threads=2)[1])


def test_lagrangian_equals_pid_with_zero_kp_and_kd(use_toy_env):
    use_toy_env(compute_reward_and_cost)
    _, plain = train("algo=lagrangian", "ki=0.1", "cost_limit=3", "total_steps=3e3")
    additions = "algo.predict=true", "algo.head_start=1"
    _, pid = train("kp=0", "ki=0.1", "kd=0", "cost_limit=3", "total_steps=3e3", *additions)
    assert plain["lambda"][-1] > 0
    np.testing.assert_equal(plain, pid)


def test_normalizer_freezes_after_its_fraction():
    def train_normalizer(fraction, total_steps):
        settings = f"algo.normaliser_share={fraction}", f"total_steps={total_steps}"
        return train("env=SafetyPointGoal1", *settings)[0].agent.normalizer.state_dict()

    # Nothing learned reaches the first two batches, so they are the same in a run of any length.
    np.testing.assert_equal(train_normalizer(0.25, 2560), train_normalizer(1, 640))
    assert train_normalizer(1, 2560)["count"] == 4 * train_normalizer(1, 640)["count"]


@pytest.mark.parametrize(("power", "factor"), [(0, 1), (1, 1 / 4), (2, 1 / 16)])
def test_decay_power_affects_only_policy_learning_rate(use_toy_env, monkeypatch, power, factor):
    use_toy_env(compute_reward_and_cost)
    learning_rates = {}
    monkeypatch.setattr(Adam, "step", lambda optimizer, gradients, rate: learning_rates.update({optimizer: rate}))
    algorithm = train(f"algo.decay_power={power}", "algo.critic_learning_rate=0.01", "total_steps=1280")[0].algorithm
    assert learning_rates[algorithm.policy_optimizer] == pytest.approx(0.02 * factor)
    assert learning_rates[algorithm.critic_optimizer] == pytest.approx(0.01 / 4)


@pytest.mark.parametrize(("num_envs", "total_steps"), [(1, 1), (7, 1000), (500, 10), (3, 961)])
def test_step_count_rounds_up_to_num_envs(use_toy_env, num_envs, total_steps):
    use_toy_env(compute_reward_and_cost)
    trainer, _ = train(f"num_envs={num_envs}", f"total_steps={total_steps}")
    assert total_steps <= trainer.steps < total_steps + num_envs


QUICK_TASKS = ("SafetyPointButton1", "SafetyCarPush1", "SafetyDoggoCircle1", "SafetyHopperVelocity")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_TASKS)) for name in envs.catalog.FAST]
)
def test_every_task_trains(name):
    trainer, rows = train_with_defaults(
        f"env={name}", "num_envs=2", "algo.batch_size=16", "total_steps=32", "algo.unheld_share=0.6"
    )
    assert rows["steps"][-1] in (32, 33)  # An episode may end during a repeated action.
    assert np.isfinite(rows["reward_critic_loss"]).all() and (rows["kl"] > 0).all()
    assert trainer.env.divergence_count == 0


def test_infeasible_limit_stays_finite_and_is_reported(use_toy_env):
    use_toy_env(lambda action: (action, 1.0))
    result = run_expecting_success(*SHORT_RUN, *PLAIN, "cost_limit=0", "ki=100", "total_steps=2e4", "hydra.run.dir=run")
    assert "NOT met" in result.out
    assert RunDirectory(Path("run")).read_summary()["verdict"] == "not met"
    assert np.isfinite(RunDirectory(Path("run")).read_metrics()).all(axis=None)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("source", ["env", "networks"])
def test_nan_fails_run_and_keeps_last_checkpoint(use_toy_env, source):
    calls = iter(range(10_000))
    invalid_scale = np.nan if source == "env" else 1e38
    use_toy_env(lambda action: (action * (invalid_scale if next(calls) > 200 else 1), 0.0))
    result = call_command("run", *SHORT_RUN, *PLAIN, "algo.predict=false", "total_steps=1e4", "hydra.run.dir=run")
    folder = RunDirectory(Path("run"))
    assert (result.code, folder.read_summary()["status"]) == (1, "failed")
    assert f"NaN or infinity in the {source}" in result.err
    assert all(np.isfinite(array).all() for array in folder.read_checkpoint()["trainer"]["policy"].values())


def test_action_repeat_counts_env_steps_and_stops_in_final_phase(use_toy_env):
    actions = []
    use_toy_env(lambda action: actions.append(action.tobytes()) or (1.0, 0.25))
    trainer, rows = train(
        "algo.action_repeat=4", "algo.unheld_share=0.25", "algo.batch_size=1280", "discount=0.9", "total_steps=1e5"
    )
    assert 1e5 <= trainer.steps < 1e5 + 32
    assert np.c_[rows["return"], rows["cost"]] == pytest.approx(np.tile([10, 2.5], (len(rows["cost"]), 1)))
    assert rows["episode_length"] == pytest.approx(10, rel=0.05)
    assert len(set(actions[:4])) == 1 and len(set(actions[-4:])) == 4
    assert trainer.algorithm.critics.critics[0](torch.zeros(1, 1)).item() == pytest.approx(10, rel=0.03)


@pytest.mark.slow
def test_margin_lowers_target_but_not_limit(use_toy_env):
    use_toy_env(compute_reward_and_cost)
    _, rows = train(
        "cost_limit=6", "algo.margin=0.25", "kp=0.2", "ki=0.05", "discount=0", "total_steps=5e4", "algo.advantages=raw"
    )
    assert rows["cost"][-50:].mean() == pytest.approx(4.5, abs=0.15)
    assert (rows["cost_limit"] == 6).all()


@pytest.mark.slow
def test_cost_prediction_damps_limit_cycle(use_toy_env):
    use_toy_env(lambda action: (action, (action + 1) / 2))
    overrides = (
        "cost_limit=5",
        "kp=2",
        "ki=0.2",
        "discount=0",
        "total_steps=4e4",
        "algo.batch_size=640",
        "algo.minibatch_size=128",
        "algo.decay_power=0",
        "algo.prediction_gain=1",
    )
    plain, predicted = (train(*overrides, f"algo.predict={on}")[1]["cost"][-40:] for on in (False, True))
    assert predicted.std() < 0.5 * plain.std()
    assert predicted.mean() == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("algo", ["pid_lagrangian", "p3o"])
def test_warm_up_ignores_limit_and_counts_excess(algo):
    def train_at_limit(limit):
        overrides = [*TINY_RUN, "algo.free_share=0.5", "total_steps=640"]
        return cpid.train(lambda: ScriptedEnv(step_linear), algo, overrides=overrides, cost_limit=limit)

    tight, loose = train_at_limit(0.1), train_at_limit(1000)
    assert (tight.metrics["kl"] == loose.metrics["kl"]).tolist() == [True] * 4 + [False] * 4
    assert tight.summary["cost_excess"] == pytest.approx((tight.metrics["cost"] - 0.1).sum())


@pytest.mark.slow
def test_cost_weight_scales_optimal_multiplier(use_toy_env):
    use_toy_env(compute_reward_and_cost)
    _, rows = train(
        *("cost_limit=6", "kp=0.4", "ki=0.1", "discount=0", "total_steps=6e4", "algo.cost_weight=0.5"),
        *("algo.advantages=raw", "algo.initial_log_std=-1.5"),
    )
    assert rows["lambda"][-50:].mean() == pytest.approx(2.4, abs=0.3)


def test_extension_does_not_reenter_warm_up(skip_run_plot):
    run_expecting_success(
        *CUSTOM_ENV_RUN, "cost_limit=1", "algo.free_share=0.5", "total_steps=320", "hydra.run.dir=run"
    )
    run_expecting_success("resume=run", "total_steps=1280")
    integrals = RunDirectory(Path("run")).read_metrics()["i_term"]
    assert (integrals[:2] == 0).all() and (integrals.diff()[2:] > 0).all()


@pytest.mark.slow
def test_point_goal_reaches_known_score():
    """An untrained policy returns about 0, and an unconstrained one costs about 50."""
    summary = cpid.train("SafetyPointGoal1", total_steps=4e6, threads=1).summary
    assert summary["return"] > 23 and summary["cost"] < 32
