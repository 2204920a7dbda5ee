"""Compare training steps per CPU second on a cheap custom env with Stable-Baselines3's PPO, without start-up.

    python scripts/benchmarks/stable_baselines.py [--python PYTHON] [--steps N] [--repeats N] [--env-id ID]

PYTHON has `stable-baselines3` installed. Both libraries get the same number of envs, batch, minibatch, passes and
layers, on one thread. cpid also trains a cost critic, updates its multiplier, normalizes observations and logs.
"""

import argparse
import statistics
import sys
import time

from processes import measure_rate, resolve_interpreter, unset_openblas_overrides
from speedup import DEFAULT_ENV_ID

ENV_COUNT, BATCH_SIZE, MINIBATCH_SIZE, PASSES, HIDDEN_SIZES = 8, 1024, 256, 4, [64, 64]
CPID_OVERRIDES = (
    f"num_envs={ENV_COUNT}",
    f"algo.batch_size={BATCH_SIZE}",
    f"algo.minibatch_size={MINIBATCH_SIZE}",
    f"algo.critic_minibatch_size={MINIBATCH_SIZE}",
    f"algo.policy_passes={PASSES}",
    f"algo.critic_passes={PASSES}",
    f"algo.hidden_sizes={HIDDEN_SIZES}",
    "algo.activation=relu",
)


def measure_peer_rate(env_id: str, steps: int) -> float:
    """Give PPO its fastest options: one torch thread, no wrappers, no validation, and envs in this process.

    `SubprocVecEnv` adds a pipe round trip to each step, which costs more CPU time than a cheap env's step.
    """
    import gymnasium
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: gymnasium.make(env_id, disable_env_checker=True)] * ENV_COUNT),
        n_steps=BATCH_SIZE // ENV_COUNT,
        batch_size=MINIBATCH_SIZE,
        n_epochs=PASSES,
        policy_kwargs={"net_arch": HIDDEN_SIZES, "activation_fn": torch.nn.ReLU, "optimizer_kwargs": {"fused": True}},
        device="cpu",
        seed=0,
    )
    model.learn(BATCH_SIZE, log_interval=None)
    first_step, start_time = model.num_timesteps, time.process_time()
    model.learn(steps, log_interval=None, reset_num_timesteps=False)
    return (model.num_timesteps - first_step) / (time.process_time() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", type=resolve_interpreter, default=sys.executable)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of each, whose median is printed")
    parser.add_argument("--env-id", default=DEFAULT_ENV_ID, help="put its module on PYTHONPATH")
    arguments = parser.parse_args()
    unset_openblas_overrides()
    env_id, steps = arguments.env_id, arguments.steps
    peer_program = f"import stable_baselines; print(stable_baselines.measure_peer_rate({env_id!r}, {steps}))"
    worker = ["-m", "rate_worker"]
    cases = {
        "Stable-Baselines3's PPO": (arguments.python, ["-c", peer_program]),
        "cpid-run": (sys.executable, [*worker, "command", str(steps), "env=Gym", f"env.id={env_id}", *CPID_OVERRIDES]),
        "cpid.train": (sys.executable, [*worker, "train", str(steps), env_id, *CPID_OVERRIDES]),
    }
    samples = [[measure_rate(*case) for case in cases.values()] for _ in range(arguments.repeats)]
    rates = list(map(statistics.median, zip(*samples, strict=True)))
    for name, rate in zip(cases, rates, strict=True):
        print(f"{name}: {rate:,.0f} steps per CPU second, {rate / rates[0]:.2f}×")


if __name__ == "__main__":
    main()
