"""Zero-reward end components of an undiscounted MDP, and the quotient MDP that merges them.

An episode effectively terminates in any set of states in which a policy can remain indefinitely at reward 0, such as
an absorbing state or FrozenLake's top row. All states of a maximal such end component have the same value, and the
Bellman equation holds for any sufficiently high one. Each component is therefore merged into its first state, which
gets all its exits and a terminating action. The equation then has a unique solution.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array
lazy from scipy.sparse import csgraph

from cpid.core.errors import UserError
from cpid.core.jit import kernel
from cpid.tabular.mdp.csr import CsrRows, get_csr_rows, to_canonical_csr
from cpid.tabular.mdp.model import Mdp

NO_PAIR = -1


def _list_transitions(mdp: Mdp, is_allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pair, next state and probability of every possible transition of the allowed pairs."""
    matrix = mdp.sparse_transitions.tocoo()
    is_kept = (matrix.data > 0) & is_allowed[matrix.row]
    return matrix.row[is_kept], matrix.col[is_kept], matrix.data[is_kept]


def _make_graph(sources: np.ndarray, targets: np.ndarray, row_count: int, column_count: int | None = None) -> csr_array:
    return csr_array((np.ones(len(targets)), (sources, targets)), (row_count, column_count or row_count))


def find_end_components(mdp: Mdp, is_allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of pairs in the maximal end components of the `is_allowed` pairs, and (S,) component labels."""
    is_internal = is_allowed & (np.diff(mdp.rows[0]) > 0)
    pairs, successors, _ = _list_transitions(mdp, is_internal)
    is_state_change = mdp.pair_states[pairs] != successors
    pairs, successors = pairs[is_state_change], successors[is_state_change]
    predecessors = get_csr_rows(to_canonical_csr(_make_graph(successors, pairs, mdp.state_count, len(is_internal))))
    changes_state = np.bincount(pairs, minlength=len(is_internal)) > 0
    while True:
        _prune_sink_states(predecessors, mdp.pair_states, changes_state, is_internal)
        pairs, successors = pairs[is_internal[pairs]], successors[is_internal[pairs]]
        sources = mdp.pair_states[pairs]
        labels = csgraph.connected_components(_make_graph(sources, successors, mdp.state_count), connection="strong")[1]
        if not (is_exit := labels[sources] != labels[successors]).any():
            return is_internal, labels
        is_internal[pairs[is_exit]] = False


@kernel
def _prune_sink_states(
    predecessors: CsrRows, pair_states: np.ndarray, changes_state: np.ndarray, is_internal: np.ndarray
) -> None:
    """Repeatedly remove the pairs that may lead to a state without outgoing edges. This saves one search per link."""
    pointers, pairs, _ = predecessors
    out_degrees = np.zeros(len(pointers) - 1, np.int64)
    for pair in range(len(is_internal)):
        out_degrees[pair_states[pair]] += is_internal[pair] and changes_state[pair]
    sink_states = list(np.flatnonzero(out_degrees == 0))
    while sink_states:
        state = sink_states.pop()
        for pair in pairs[pointers[state] : pointers[state + 1]]:
            if is_internal[pair]:
                is_internal[pair] = False
                out_degrees[pair_states[pair]] -= 1
                if not out_degrees[pair_states[pair]]:
                    sink_states.append(np.int64(pair_states[pair]))


def find_progress_pairs(mdp: Mdp, is_allowed: np.ndarray, is_goal: np.ndarray) -> np.ndarray:
    """Return each state's allowed pair that is most likely to reduce its distance to a goal state, or NO_PAIR."""
    pairs, successors, probabilities = _list_transitions(mdp, is_allowed)
    sources, goal_states = mdp.pair_states[pairs], np.flatnonzero(is_goal)
    if not len(goal_states):
        return np.full(mdp.state_count, NO_PAIR)
    distances = csgraph.dijkstra(
        _make_graph(successors, sources, mdp.state_count), indices=goal_states, unweighted=True, min_only=True
    )
    progress = np.bincount(pairs, probabilities * (distances[successors] < distances[sources]), len(is_allowed))
    best_pairs = mdp.select_best_pairs(progress)
    return np.where(progress[best_pairs] > 0, best_pairs, NO_PAIR)


class EndComponentQuotient:
    """The quotient of `mdp`. `quotient_mdp` has the same states, and a terminating pair has an empty row."""

    def __init__(self, mdp: Mdp) -> None:
        self.mdp = mdp
        self.is_internal, labels = find_end_components(mdp, mdp.rewards == 0)
        is_member = np.logical_or.reduceat(self.is_internal, mdp.first_pairs)
        self.representatives = np.where(
            is_member, np.unique(labels, return_index=True)[1][labels], np.arange(mdp.state_count)
        )
        # Each member gets one new pair: a representative's terminates, and any other's leads to its representative.
        members, external_pairs = np.flatnonzero(is_member), np.flatnonzero(~self.is_internal)
        rows = np.flatnonzero(self.representatives[members] != members)
        columns = self.representatives[members[rows]]
        added_rows = _make_graph(rows, columns, len(members), mdp.state_count)
        quotient_pair_states = np.r_[members, self.representatives[mdp.pair_states[external_pairs]]]
        order = np.argsort(quotient_pair_states, kind="stable")
        self.original_pair_indices = np.r_[np.full(len(members), NO_PAIR), external_pairs][order]
        matrix = sparse.vstack([added_rows, mdp.sparse_transitions[external_pairs]], "csr")[order]
        self.quotient_mdp = replace(
            mdp,
            transitions=to_canonical_csr(matrix),
            rewards=np.where(self.original_pair_indices == NO_PAIR, 0.0, mdp.rewards[self.original_pair_indices]),
            pair_offsets=np.searchsorted(quotient_pair_states[order], np.arange(mdp.state_count + 1)).astype(np.uint32),
            pair_actions=mdp.pair_actions[self.original_pair_indices],
            costs=None,
            outcome_rewards=None,
        )
        self.can_terminate = is_member & (self.representatives == np.arange(mdp.state_count))

    def find_proper_policy(self) -> np.ndarray:
        """Return (S,) pairs of `quotient_mdp` that terminate with probability 1, in an absorbing state if reachable.

        From a policy that terminates immediately, a distant reward would propagate only a few states per round.
        """
        quotient_mdp, all_pairs = self.quotient_mdp, np.ones(len(self.quotient_mdp.rewards), bool)
        is_absorbing = self.can_terminate & (np.diff(quotient_mdp.pair_offsets) == 1)
        pairs = find_progress_pairs(quotient_mdp, all_pairs, self.can_terminate)
        pairs = np.where(self.can_terminate, quotient_mdp.first_pairs, pairs)
        progress_pairs = find_progress_pairs(quotient_mdp, all_pairs, is_absorbing)
        pairs = np.where(progress_pairs == NO_PAIR, pairs, progress_pairs)
        if (pairs == NO_PAIR).any():
            state = quotient_mdp.state_names[int(np.argmin(pairs))]
            raise UserError(
                f"with discount=1, state {state} has no finite value, as no policy terminates from it. "
                "Add a path to an absorbing state with reward 0, or use a discount below 1"
            )
        return pairs.astype(np.uint32)

    def to_original_pairs(self, quotient_pairs: np.ndarray) -> np.ndarray:
        """Map the policy `quotient_pairs` to `mdp`. Within a component it moves to the chosen exit, if any."""
        mdp, original_pairs = self.mdp, self.original_pair_indices[quotient_pairs]
        exit_pairs = original_pairs[original_pairs != NO_PAIR]
        is_exit = np.isin(np.arange(mdp.state_count), mdp.pair_states[exit_pairs])
        pairs = find_progress_pairs(mdp, self.is_internal, is_exit)
        pairs = np.where(pairs == NO_PAIR, mdp.select_best_pairs(1.0 * self.is_internal), pairs)
        pairs[mdp.pair_states[exit_pairs]] = exit_pairs
        return pairs
