"""Prints one rate per CPU second for `speedup.py` or `stable_baselines.py`, under the interpreter to be measured.

    python -m rate_worker command STEPS OVERRIDE...          training steps, through cpid-run
    python -m rate_worker train STEPS ENV_ID OVERRIDE...     training steps, through cpid.train with an env factory
    python -m rate_worker policy ACTIONS                     single actions of a saved policy

It uses only cpid's documented interface, so it runs on other revisions.
"""

import os
import runpy
import sys
import time

import cpid


class RateLogger:
    """Prints the steps per CPU second between the second iteration and the last but one, and ends the process.

    Start-up ends with the first checkpoint, which follows the first iteration and traces a user's network. The last
    iteration collects no batch under `algo.lag`, and the evaluation follows it.
    """

    def __init__(self, total_steps, run=None):
        self.total_steps, self.samples = total_steps, []

    def log(self, step, values=None):
        if step < self.total_steps:
            self.samples.append((step, time.process_time()))
            return
        if len(self.samples) < 3:
            print(f"total_steps={self.total_steps} gives fewer than 4 iterations", file=sys.stderr, flush=True)
            os._exit(1)
        _, (first_step, first_time), *_, (last_step, last_time) = self.samples
        print((last_step - first_step) / (last_time - first_time), flush=True)
        os._exit(0)


def create_network(inputs, outputs):
    """A user's network of the default size, which cpid cannot recognize as its own."""
    from torch import nn

    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def measure_command(steps, *overrides):
    logger = "logger._target_=rate_worker.RateLogger", f"logger.total_steps={steps}"
    sys.argv = ["cpid-run", f"total_steps={steps}", "threads=1", *logger, *overrides]
    runpy.run_module("cpid.run", run_name="__main__")


def measure_train(steps, env_id, *overrides):
    import gymnasium

    logger = RateLogger(steps)
    options = {"total_steps": steps, "threads": 1, "callback": lambda row: logger.log(row["steps"])}
    cpid.train(lambda: gymnasium.make(env_id), overrides=overrides, **options)


def measure_policy(action_count):
    import numpy as np

    cpid.train("SafetyPointGoal1", overrides=["algo.eval_episodes=1"], total_steps=1000, threads=1, folder="run")
    policy, observation = cpid.load_policy("run"), np.random.default_rng(0).random(60)
    policy(observation)
    start_time = time.process_time()
    for _ in range(action_count):
        policy(observation)
    print(action_count / (time.process_time() - start_time))


if __name__ == "__main__":
    mode, count, *arguments = sys.argv[1:]
    {"command": measure_command, "train": measure_train, "policy": measure_policy}[mode](int(count), *arguments)
