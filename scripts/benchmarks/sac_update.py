"""Compare the CPU time of one SAC update with Stable-Baselines3's, on one thread and HalfCheetah's spaces.

    python scripts/benchmarks/sac_update.py [--python PYTHON] [--repeats N]

PYTHON has `stable-baselines3` installed. Both libraries get the same layers and minibatch, and in each update they
sample from the replay buffer and move the critics, the target critics, the policy and α. cpid's critics also predict
the cost, and it is timed with Adam and with its default optimizer.
"""

import argparse
import statistics
import sys
import time

from processes import measure_rate, resolve_interpreter, unset_openblas_overrides

CASES = ((64, 128), (128, 256), (256, 256))
"""The width of both hidden layers, and the minibatch size."""
UPDATE_COUNT, BUFFER_STEPS = 200, 5000


def measure_peer_seconds(width: int, minibatch_size: int) -> float:
    """Give SAC its fastest options: one torch thread, fused Adam and no validation."""
    import gymnasium
    import torch
    from stable_baselines3 import SAC

    class RandomEnv(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(-1, 1, (17,)), gymnasium.spaces.Box(-1, 1, (6,))

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), float(action[0]), False, False, {}

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    options = {"net_arch": [width, width], "optimizer_kwargs": {"fused": True}}
    model = SAC("MlpPolicy", RandomEnv(), buffer_size=BUFFER_STEPS, policy_kwargs=options, device="cpu", seed=0)
    model.learning_starts = BUFFER_STEPS
    model.learn(BUFFER_STEPS, log_interval=None)
    model.train(10, minibatch_size)
    start_time = time.process_time()
    model.train(UPDATE_COUNT, minibatch_size)
    return (time.process_time() - start_time) / UPDATE_COUNT


def measure_own_seconds(width: int, minibatch_size: int, optimizer: str) -> float:
    """Time a run's second iteration, whose collection, cost estimate and metrics count too."""
    import cpid

    step_count, times = 256, []
    overrides = [
        *(f"algo.hidden_sizes=[{width},{width}]", f"algo.minibatch_size={minibatch_size}", "algo.policy_interval=1"),
        *(f"algo.batch_size={step_count}", f"algo.update_ratio={UPDATE_COUNT / step_count}", "algo.lag=false"),
        *(f"algo.learning_starts={BUFFER_STEPS}", f"algo.optimiser={optimizer}", "algo.eval_episodes=1", "threads=1"),
        *(f"total_steps={100 * step_count}", "algo.calibrate=false"),
    ]

    def record_time(row: dict) -> bool:
        times.extend([time.process_time()] * (row["entropy"] is not None))
        return len(times) < 2

    cpid.train("SafetyHalfCheetahVelocity", "sac_pid", overrides=overrides, callback=record_time)
    return (times[1] - times[0]) / UPDATE_COUNT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", type=resolve_interpreter, default=sys.executable)
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of each, whose median is printed")
    arguments = parser.parse_args()
    unset_openblas_overrides()
    for width, size in CASES:
        calls = [(arguments.python, f"measure_peer_seconds({width}, {size})")]
        calls += [(sys.executable, f"measure_own_seconds({width}, {size}, {name!r})") for name in ("adam", "soap")]
        programs = [(python, ["-c", f"import sac_update; print(sac_update.{call})"]) for python, call in calls]
        samples = [[measure_rate(*program) for program in programs] for _ in range(arguments.repeats)]
        peer, adam, soap = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
        print(
            f"{width}×2, minibatch {size}: Stable-Baselines3 {peer:.1f} ms; cpid {adam:.1f} ms with Adam "
            f"({adam / peer:.2f}×), {soap:.1f} ms with SOAP ({soap / peer:.2f}×)"
        )


if __name__ == "__main__":
    main()
