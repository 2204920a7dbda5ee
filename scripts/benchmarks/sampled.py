"""Evaluate the default TD learning, Q-learning and their PID forms on held-out seeds.

python scripts/benchmarks/sampled.py [RUNS]
"""

import sys
import time

import cpid

PROBLEMS = [
    "ChainWalk",
    "ChainWalk env.forward=0.2 env.backward=0.7 env.reward_on_arrival=true",
    "CliffWalk",
    "Grid",
    *(f"Garnet env.seed={seed}" for seed in range(4)),
    "CliffWalk discount=0.999",
    "ChainWalk discount=0.9",
    "Gym env.id=FrozenLake-v1",
]


def main() -> None:
    run_count, start_time, sample_count = int(sys.argv[1]) if sys.argv[1:] else 200, time.process_time(), 0
    print("Each cell has the plain method's mean, and the PID form's as a fraction of it.")
    print("| MDP | TD, error | TD, relative error | Q-learning, error | Q-learning, relative error |")
    for problem in PROBLEMS:
        (env, *overrides), cells = problem.split(), []
        for algo in ("td", "q_learning"):
            plain, pid = (
                cpid.train(env, name, overrides=[*overrides, f"algo.runs={run_count}"], threads=1).summary
                for name in (algo, f"pid_{algo}")
            )
            cells += [f"{plain[key]:.3g}, {pid[key] / plain[key]:.2f}" for key in ("error", "relative_error")]
            sample_count += run_count * (plain["steps"] + pid["steps"])
        print(f"| {problem} | {' | '.join(cells)} |", flush=True)
    print(f"{sample_count / (time.process_time() - start_time) / 1e6:.0f} million samples a CPU second")


if __name__ == "__main__":
    main()
