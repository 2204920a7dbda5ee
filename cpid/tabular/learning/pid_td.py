"""PID TD learning and PID Q-learning (Bedaywi, Rakhsha and Farahmand 2024).

X is V in TD learning and Q in Q-learning, z is the integrator and W a lagged copy of X. For a sample that
leaves entry i of X for state y with reward r, with every right-hand side taken before the update:

    δ = r + γ max X(y, ·) − X_i            u = β z_i + α δ
    X_i += μ_X [kp δ + ki u + kd (X_i − W_i)]
    z_i += μ_z (u − z_i)
    W_i += μ_W (X_i − W_i)

Each μ is min(c, M / (n + 1)), where n counts the visits to the state, this one included. Gains (1, 0, 0) are
plain TD and Q-learning. Adaptation comes first. A tilde marks an entry just before its own latest update:

    S_i ← (S_i + δ̃²) / 2        w = η δ / (S_i + ε)
    kp += w δ̃        ki += w (β z̃_i + α δ̃)        kd += w (X̃_i − W̃_i)
"""

from typing import NamedTuple

import numpy as np

from cpid.core.jit import inlined, kernel
from cpid.tabular.mdp.model import Mdp

TABLE_COUNT = 7
X, Z, W, OLD_X, OLD_Z, OLD_W, S = range(TABLE_COUNT)
"""The indices of a run's tables."""


class TransitionTable(NamedTuple):
    """Every transition that can be sampled. `entry` is its index in X."""

    state: np.ndarray
    entry: np.ndarray
    successor: np.ndarray
    reward: np.ndarray


class TdHyperparameters(NamedTuple):
    discount: float
    alpha: float
    beta: float
    eta: float
    epsilon: float
    schedules: np.ndarray  # (c, M) for X, z and W


def list_transitions(mdp: Mdp, pair_probabilities: np.ndarray | None) -> tuple[TransitionTable, np.ndarray]:
    """Return the transitions of `mdp` and the probability of sampling each.

    States are uniform. Actions follow `pair_probabilities` (TD), or are uniform if that is None (Q-learning).
    """
    pair = np.repeat(np.arange(len(mdp.rewards)), np.diff(mdp.sparse_transitions.indptr))
    state = mdp.pair_states[pair]
    action_probabilities = (
        1 / np.diff(mdp.pair_offsets)[state] if pair_probabilities is None else pair_probabilities[pair]
    )
    entry = pair if pair_probabilities is None else state
    rewards = mdp.rewards[pair] if mdp.outcome_rewards is None else mdp.outcome_rewards
    table = TransitionTable(
        state.astype(np.uint32), entry.astype(np.uint32), mdp.sparse_transitions.indices.astype(np.uint32), rewards
    )
    return table, action_probabilities * mdp.sparse_transitions.data / mdp.state_count


@inlined
def _compute_state_value(table: np.ndarray, pair_offsets: np.ndarray, state: int) -> float:
    value = -np.inf
    for entry in range(pair_offsets[state], pair_offsets[state + 1]):
        value = max(value, table[entry])
    return value


@kernel
def apply_updates(
    samples: np.ndarray,
    transitions: TransitionTable,
    pair_offsets: np.ndarray,
    hyperparameters: TdHyperparameters,
    tables: np.ndarray,
    visit_counts: np.ndarray,
    gains: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Apply the (runs, samples) indices into `transitions` to runs `first` to `last`, in place.

    `tables` is (runs, TABLE_COUNT, entries), `visit_counts` is (runs, S) and `gains` is (runs, 3). The entries of
    state s are pair_offsets[s] to pair_offsets[s + 1].
    """
    discount, alpha, beta, eta, epsilon, schedules = hyperparameters
    for run in range(first, last):
        run_tables, run_visit_counts = tables[run], visit_counts[run]
        x, z, lagged, old_x = run_tables[X], run_tables[Z], run_tables[W], run_tables[OLD_X]
        kp, ki, kd = gains[run, 0], gains[run, 1], gains[run, 2]
        for sample in samples[run]:
            state, i = transitions.state[sample], transitions.entry[sample]
            successor, reward = transitions.successor[sample], transitions.reward[sample]
            value, integral, lag = x[i], z[i], lagged[i]
            delta = reward + discount * _compute_state_value(x, pair_offsets, successor) - value
            if eta > 0:
                old_delta = reward + discount * _compute_state_value(old_x, pair_offsets, successor) - old_x[i]
                run_tables[S, i] = (run_tables[S, i] + old_delta * old_delta) / 2
                weight = eta * delta / (run_tables[S, i] + epsilon)
                kp += weight * old_delta
                ki += weight * (beta * run_tables[OLD_Z, i] + alpha * old_delta)
                kd += weight * (old_x[i] - run_tables[OLD_W, i])
                old_x[i], run_tables[OLD_Z, i], run_tables[OLD_W, i] = value, integral, lag

            run_visit_counts[state] += 1
            inverse_count = 1 / (run_visit_counts[state] + 1)
            u = beta * integral + alpha * delta
            x[i] += min(schedules[0, 0], schedules[0, 1] * inverse_count) * (kp * delta + ki * u + kd * (value - lag))
            z[i] += min(schedules[1, 0], schedules[1, 1] * inverse_count) * (u - integral)
            lagged[i] += min(schedules[2, 0], schedules[2, 1] * inverse_count) * (value - lag)
        gains[run, 0], gains[run, 1], gains[run, 2] = kp, ki, kd
