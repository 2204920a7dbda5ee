"""Time training with `device=cuda` against `device=cpu`, for networks of several sizes.

python scripts/benchmarks/device.py [--steps N] [OVERRIDE ...]
"""

import argparse

from processes import unset_openblas_overrides

import cpid

CASES = [
    ("SafetyPointGoal1", [64, 64]),
    ("SafetyPointGoal1", [256, 256]),
    ("SafetyHalfCheetahVelocity", [64, 64]),
    ("SafetyDoggoGoal1", [256, 256]),
]


def measure_steps_per_second(env: str, overrides: list[str], **settings: object) -> float:
    """Exclude the first fifth of the run, which includes the start-up of CUDA and of the kernels."""
    rows = cpid.train(env, overrides=["algo.eval_episodes=1", *overrides], **settings).metrics
    first, last = rows.iloc[len(rows) // 5], rows.iloc[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500_000)
    arguments, overrides = parser.parse_known_args()
    unset_openblas_overrides()
    for env, sizes in CASES:
        case_overrides = [f"algo.hidden_sizes={sizes}", f"total_steps={arguments.steps}", *overrides]
        cpu, gpu = (measure_steps_per_second(env, case_overrides, device=device) for device in ("cpu", "cuda"))
        print(f"{env} {sizes}: {cpu:,.0f} steps/s on the CPU, {gpu:,.0f} with the GPU, {gpu / cpu:.2f}×", flush=True)


if __name__ == "__main__":
    main()
