"""`device=cuda`. These tests are skipped where there is no GPU."""

import copy
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from conftest import CUSTOM_ENV_RUN, SHORT_RUN, TINY_RUN, call_command, read_metrics, run_expecting_success
from custom_components import GatedNetwork
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import DiscretizeAction
from known_envs import ScriptedEnv

import cpid
from cpid.safe_rl.adam import Adam
from cpid.safe_rl.networks import Mlp
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.registry import ALGORITHMS
from cpid.safe_rl.soap import Soap
from cpid.safe_rl.updates.interface import Samples
from cpid.safe_rl.updates.trust_region import TrustRegion

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("skip_run_plot"),
]

REPEATED_ACTIONS = (*SHORT_RUN, "env.max_episode_steps=30", "total_steps=2048", "cost_limit=0")
USER_NETWORK = "network._target_=custom_components.GatedNetwork"


@pytest.mark.parametrize("optimizer_class", [Adam, Soap])
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
def test_optimizer_matches_cpu_across_a_change_of_device(optimizer_class, devices):
    """Each half of the steps includes an update of SOAP's eigenbases, which are unique for these square gradients."""
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(2, 6, 6, generator=generator) / 3 + torch.eye(6)
    gradients = left @ (torch.randn(70, 6, 6, generator=generator) + 0.5) @ right

    def optimize(devices):
        parameters, state = [torch.zeros(6, 6), torch.zeros(6)], None
        for device, half in zip(devices, gradients.chunk(2), strict=True):
            weights, biases = parameters = [parameter.detach().to(device).requires_grad_() for parameter in parameters]
            optimizer = optimizer_class(parameters, 0.9)
            if state:
                optimizer.load_state_dict(state)
            for gradient in half.to(device):
                optimizer.step({weights: gradient.clone(), biases: gradient[0].clone()}, 0.01)
            state = optimizer.state_dict()
        return torch.cat([parameter.flatten() for parameter in parameters]).numpy(force=True)

    expected = optimize(["cpu", "cpu"])
    assert np.abs(expected).mean() > 0.02
    np.testing.assert_allclose(optimize(devices), expected, atol=1e-4)


@pytest.mark.parametrize("space", [Box(-1.0, 1.0, (2,)), Discrete(3)], ids=str)
@pytest.mark.parametrize("network", [lambda *sizes: Mlp(*sizes, [16, 16], "tanh"), GatedNetwork], ids=["mlp", "user"])
def test_fisher_product_matches_cpu(space, network):
    torch.manual_seed(0)
    policy, observations = create_policy(network, 5, space, -0.5).eval(), torch.randn(64, 5)
    vector = torch.randn(sum(parameter.numel() for parameter in policy.parameters()))

    def multiply(device):
        samples = Samples(observations.to(device), None, torch.zeros(64, device=device), None)
        optimizer = SimpleNamespace(rng=np.random.default_rng(0))
        update = SimpleNamespace(policy=copy.deepcopy(policy).to(device), samples=samples, optimizer=optimizer)
        # Without damping, whose term would dominate the product.
        return TrustRegion(update, 0.01, 10, 0.0, 48).multiply_by_fisher(vector.to(device)).numpy(force=True)

    expected = multiply("cpu")
    assert np.linalg.norm(multiply("cuda") - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("algo", "extra"),
    [
        *((name, ()) for name, spec in ALGORITHMS.items() if spec.family == "on_policy"),
        *((name, ("network=lstm",)) for name in ("pid_lagrangian", "trpo_pid")),
        *((name, ("algo.learning_starts=1", "algo.update_ratio=0.02")) for name in ("sac", "sac_pid")),
    ],
    ids=str,
)
def test_cuda_matches_cpu_and_resumes_exactly(algo, extra):
    def train(device, **options):
        result = cpid.train("SafetyPointGoal2", algo, overrides=REPEATED_ACTIONS + extra, device=device, **options)
        return result.metrics.drop(columns="seconds")

    uninterrupted = train("cuda")
    assert (uninterrupted["alpha" if algo.startswith("sac") else "kl"] > 0).all()
    # Rounding differs between devices, and the difference grows with each update.
    np.testing.assert_allclose(
        uninterrupted[:1].to_numpy(float), train("cpu")[:1].to_numpy(float), rtol=0.02, atol=1e-4
    )
    train("cuda", callback=lambda row: row["iteration"] < 2, folder="run")
    run_expecting_success("resume=run")
    assert read_metrics("run").equals(uninterrupted)


@pytest.mark.parametrize("extra", ["algo.optimiser=adam", "algo.optimiser=soap", "algo=trpo_pid", USER_NETWORK])
def test_checkpoint_resumes_on_another_device(extra):
    run_expecting_success(*SHORT_RUN, extra, "total_steps=512", "algo.balance=true", "hydra.run.dir=moved")
    run_expecting_success("resume=moved", "total_steps=1024", "device=cuda")
    run_expecting_success("resume=moved", "total_steps=1536", "device=cpu")
    assert (read_metrics("moved")["kl"] > 0).tolist() == [True] * 3


@pytest.mark.parametrize(
    "extra",
    [(), ("algo.predict=true",), (USER_NETWORK,), (USER_NETWORK, "algo.optimiser=soap"), (USER_NETWORK, "algo=cpo")],
    ids=str,
)
def test_custom_env_and_network_train_on_cuda(extra):
    run_expecting_success(
        *(text for text in CUSTOM_ENV_RUN if "hidden" not in text), *extra, "device=cuda", "hydra.run.dir=run"
    )
    assert (read_metrics("run")["kl"] > 0).all()
    assert call_command("evaluate", "run", "--episodes", 2).code == 0
    run_expecting_success(
        *(text for text in CUSTOM_ENV_RUN if "hidden" not in text),
        *extra,
        "device=cuda",
        "init=run",
        "hydra.run.dir=next",
    )


def test_discrete_actions_train_on_cuda():
    result = cpid.train(
        lambda: DiscretizeAction(gymnasium.make("known_envs:linear-v0"), 3), overrides=CUSTOM_ENV_RUN[2:], device="cuda"
    )
    assert (result.metrics["kl"] > 0).all()


def test_discrete_sac_matches_cpu():
    overrides = "env.id=memory_envs:NoisyDoor-v0", *TINY_RUN, "algo.learning_starts=1"
    actual, expected = (
        cpid.train("Gym", "sac_pid", overrides=overrides, device=name).metrics for name in ("cuda", "cpu")
    )
    np.testing.assert_allclose(actual["reward_critic_loss"][:2], expected["reward_critic_loss"][:2], rtol=0.02)


@pytest.mark.parametrize(("algo", "extra"), [("pid_lagrangian", ["algo.learning_rate=0.005"]), ("cpo", [])])
def test_soap_and_trust_region_converge_on_cuda(algo, extra):
    """Unconstrained, an episode would cost 9 and return 0. At a limit of 6, the best mean action is 0.2."""

    def make_env():
        return ScriptedEnv(lambda env, action: (-((action - 0.8) ** 2), (action + 1) / 2, env.episode_step == 10))

    overrides = [*TINY_RUN, "algo.batch_size=200", "total_steps=24000", "algo.gae_lambda=0", "algo.optimiser=soap"]
    rows = cpid.train(make_env, algo, overrides=overrides + extra, discount=0, cost_limit=6, device="cuda").metrics
    assert rows["cost"][-20:].mean() == pytest.approx(6, abs=0.5)
    assert rows["return"][-20:].mean() > rows["return"][0] + 2.5
