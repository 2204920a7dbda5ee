"""The policy to evaluate: one action, uniform, an action for each state, or a table of probabilities."""

from typing import Any

import numpy as np

from cpid.core.errors import UserError
from cpid.tabular.mdp.model import Mdp, find_invalid_row_sum, to_float_array


def apply_policy(mdp: Mdp, policy: Any) -> tuple[Mdp, np.ndarray]:
    """Return the Markov chain of `policy` on `mdp`, and the policy as (S,) actions or (S, A) probabilities."""
    if isinstance(policy, str) and policy == "uniform":
        policy = np.zeros((mdp.state_count, len(mdp.action_names)))
        probabilities = 1 / np.diff(mdp.pair_offsets)[mdp.pair_states]
        policy[mdp.pair_states, mdp.pair_actions] = probabilities
        return mdp.apply_stochastic_policy(probabilities), policy
    policy = to_float_array(policy, 'a policy other than "uniform"')
    if policy.shape == (mdp.state_count, len(mdp.action_names)):
        return mdp.apply_stochastic_policy(get_pair_probabilities(mdp, policy)), policy
    if policy.shape not in ((), (mdp.state_count,)):
        raise UserError(
            f"a policy is an action, {mdp.state_count} actions, or probabilities of shape "
            f"({mdp.state_count}, {len(mdp.action_names)}); got shape {policy.shape}"
        )
    requested_actions = np.broadcast_to(policy, mdp.state_count)
    requested_by_pair = np.repeat(policy, np.diff(mdp.pair_offsets)) if policy.ndim else policy
    pairs = np.flatnonzero(mdp.pair_actions == requested_by_pair).astype(np.int32)
    if len(pairs) < mdp.state_count:
        state = np.setdiff1d(np.arange(mdp.state_count), mdp.pair_states[pairs])[0]
        action = dict(enumerate(mdp.action_names)).get(requested_actions[state], f"{requested_actions[state]:g}")
        raise UserError(f"the policy takes action {action} in state {mdp.state_names[state]}, where it is unavailable")
    return mdp.apply_deterministic_policy(pairs), mdp.pair_actions[pairs]


def get_pair_probabilities(mdp: Mdp, table: np.ndarray) -> np.ndarray:
    """Return the normalized probability of each pair, given an (S, A) `table`. Raise a UserError if it is invalid."""
    probabilities = table[mdp.pair_states, mdp.pair_actions]
    sums = np.add.reduceat(probabilities, mdp.first_pairs)
    state: int | None
    if not (table >= 0).all():
        state = int(np.argmin((table >= 0).all(axis=1)))
    else:
        state = None if abs(sums - 1).max() < 1e-12 else find_invalid_row_sum(table, sums)
    if state is not None:
        raise UserError(
            f"the policy's probabilities in state {mdp.state_names[state]} must be at least 0 "
            "and sum to 1 over the available actions"
        )
    return probabilities / sums[mdp.pair_states]
