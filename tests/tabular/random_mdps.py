"""Seeded small MDPs from families that are hard for accelerated solvers, and NumPy reference solvers."""

import numpy as np

from cpid.tabular.mdp import examples

FAMILIES = ("garnet", "chain", "grid", "absorbing", "periodic")


def to_dense_arrays(mdp):
    action_count = len(mdp.action_names)
    return mdp.transitions.toarray().reshape(mdp.state_count, action_count, -1), mdp.rewards.reshape(-1, action_count)


def make_random_mdp(family, rng, sizes=(20, 150)):
    state_count = int(rng.integers(*sizes))
    if family == "garnet":
        return to_dense_arrays(
            examples.make_garnet(state_count, rng.integers(2, 6), rng.integers(1, 6), seed=rng.integers(2**31))
        )
    if family == "chain":
        return to_dense_arrays(examples.make_chain_walk(state_count, *rng.dirichlet(np.ones(3))[:2]))
    if family == "grid":
        transitions, rewards = to_dense_arrays(
            examples.make_slippery_grid(round(state_count**0.5), rng.uniform(0, 0.5))
        )
        return transitions, rewards if rng.random() < 0.5 else rng.normal(size=rewards.shape)
    transitions, state_indices = np.zeros((state_count, 2, state_count)), np.arange(state_count)
    if family == "absorbing":
        for action in range(2):
            self_probability = rng.choice([0.0, 0.01, 0.3])
            transitions[state_indices, action, state_indices] = self_probability
            transitions[state_indices, action, np.minimum(state_indices + 1 + action, state_count - 1)] += (
                1 - self_probability
            )
        # The absorbing state has a nonzero reward, as in Cliff Walk, or reward 0, with which VI converges fast.
        rewards = rng.normal(size=(state_count, 2))
        rewards[-1] *= rng.integers(2)
        if rng.random() < 0.5:
            rewards[:-2] = 0
    else:
        period = rng.choice([2, 3, 7, state_count])
        for state, action in np.ndindex(state_count, 2):
            successors = rng.choice(state_indices[state_indices % period == (state + 1) % period], 2)
            np.add.at(transitions[state, action], successors, rng.dirichlet(np.ones(2)))
        rewards = rng.normal(size=(state_count, 2))
    # Half are renumbered, so that a solver cannot exploit the state order.
    order = rng.permutation(state_count) if rng.random() < 0.5 else state_indices
    return transitions[order][:, :, order], rewards[order]


def make_case(seed, task, sizes=(20, 150)):
    """Return transitions, rewards and a discount. For evaluation they have the policy as their one action."""
    rng = np.random.default_rng(seed)
    transitions, rewards = make_random_mdp(FAMILIES[seed % 5], rng, sizes)
    if task == "evaluation":
        policy = rng.dirichlet(np.ones(rewards.shape[1]), len(rewards))
        policy = policy if rng.random() < 0.3 else np.eye(rewards.shape[1])[np.zeros(len(rewards), int)]
        transitions = np.einsum("sa,sat->st", policy, transitions)[:, None]
        rewards = (policy * rewards).sum(axis=1, keepdims=True)
    return transitions, rewards, 1 - 0.1 ** (1 + seed % 21 / 10)


def solve_by_policy_iteration(transitions, rewards, discount):
    state_indices, policy = np.arange(len(rewards)), np.zeros(len(rewards), int)
    while True:
        values = np.linalg.solve(
            np.eye(len(state_indices)) - discount * transitions[state_indices, policy], rewards[state_indices, policy]
        )
        q = rewards + discount * transitions @ values
        is_improved = q.max(axis=1) > q[state_indices, policy] + 1e-14 * abs(values).max()
        if not is_improved.any():
            return values
        policy[is_improved] = q.argmax(axis=1)[is_improved]


def count_vi_backups(transitions, rewards, discount, tolerance=1e-6):
    """Return VI's backups to a certified error: by the residual's size, and by its span as policy iteration stops."""
    pair_transitions, values, span_backups = transitions.reshape(-1, len(rewards)), np.zeros(len(rewards)), 0
    for backups in range(1, 10**6):
        next_values = (rewards + discount * (pair_transitions @ values).reshape(rewards.shape)).max(axis=1)
        residual, values = (next_values - values) * discount / (1 - discount), next_values
        low, high = residual.min(), residual.max()
        span_backups = span_backups or (backups if high - low <= 2 * tolerance else 0)
        if max(high, -low) <= tolerance:
            return backups, span_backups
