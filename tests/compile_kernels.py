"""Fills numba's on-disk cache for one group of kernels: python tests/compile_kernels.py GROUP"""

import sys

import numpy as np

import cpid


def step_env(name):
    envs = cpid.envs.make_vec(name, 2)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    envs.close()


def compile_physics_and_learner_kernels():
    step_env("SafetyHopperVelocity")
    cpid.train("SafetyHopperVelocity", total_steps=64, network="lstm", overrides=["algo.eval_episodes=1"])


def compile_tabular_and_navigation_kernels():
    for algo in ("vi", "policy_iteration", "pid_vi"):
        for task in ("control", "evaluation"):
            cpid.train("ChainWalk", algo, task=task)
    cpid.train("ChainWalk", "pid_vi", gains="adaptive", max_iterations=5)
    cpid.train("ChainWalk", "pid_td", total_steps=100)
    cpid.train("Garnet", max_iterations=2)
    cpid.solve(np.full((3, 2, 3), 1 / 3), np.eye(3, 2), 0.9)
    # This compiles the general physics kernel. Hopper, in the other process, compiles the planar one.
    step_env("SafetyPointGoal1")


GROUPS = {"physics": compile_physics_and_learner_kernels, "other": compile_tabular_and_navigation_kernels}

if __name__ == "__main__":
    GROUPS[sys.argv[1]]()
