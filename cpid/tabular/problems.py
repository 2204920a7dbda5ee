"""Builds the MDP that a config describes, and writes its solution."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from cpid.core.errors import UserError, suggest_name
from cpid.core.run_writer import SOLUTION_FILE, RunWriter
from cpid.core.settings import Gym, NamedConfig
from cpid.tabular.mdp import examples
from cpid.tabular.mdp.labels import find_label_indices
from cpid.tabular.mdp.model import Mdp, make_mdp_from_outcomes
from cpid.tabular.mdp.policies import apply_policy
from cpid.tabular.settings import environments
from cpid.tabular.settings.base import ValueConfig
lazy from cpid.envs.custom import make_registered_env
lazy from cpid.tabular.mdp.files import read_mdp, read_policy

_DIGEST_LENGTH = 16
_SOLUTION_COLUMNS = ("state", "value", "action")
_BUILDERS: dict[str, Any] = {
    "ChainWalk": examples.make_chain_walk,
    "Garnet": examples.make_garnet,
    "CliffWalk": examples.make_cliff_walk,
    "Grid": examples.make_slippery_grid,
}


@dataclass
class TabularProblem:
    """An MDP and, in evaluation, a policy."""

    mdp: Mdp
    """The MDP to solve. In evaluation it is the policy's Markov chain."""
    source_mdp: Mdp
    """The MDP with all its actions."""
    policy: np.ndarray | None = None
    """The evaluated policy, as (S,) actions or (S, A) probabilities."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the MDP that is stored in checkpoints, so that a changed input file is detected on resume."""
        return _hash_arrays(*self.mdp.rows, self.mdp.rewards, self.mdp.costs, self.mdp.start_weights)

    def check_unchanged(self, fingerprint: str) -> None:
        """Raise a UserError unless a checkpoint's `fingerprint` is this problem's."""
        if fingerprint != self.fingerprint:
            raise UserError(
                "the MDP or the policy is not the one that this run started with; restore it, or start a new run"
            )


def write_solution(record: RunWriter, problem: TabularProblem, values: np.ndarray, greedy_pairs: np.ndarray) -> None:
    """Write `solution.csv`: the (S,) `values`, with the evaluated policy or else with the (S,) `greedy_pairs`."""
    mdp, policy = problem.source_mdp, problem.policy
    if policy is not None and policy.ndim == 2:
        write_stochastic_solution(record, mdp, values, policy[mdp.pair_states, mdp.pair_actions])
        return
    actions = np.array(mdp.action_names, object)[mdp.pair_actions[greedy_pairs] if policy is None else policy]
    record.write_table(SOLUTION_FILE, _SOLUTION_COLUMNS, zip(mdp.state_names, values.tolist(), actions, strict=False))


def write_stochastic_solution(record: RunWriter, mdp: Mdp, values: np.ndarray, probabilities: np.ndarray) -> None:
    """Write `solution.csv` for a policy with one probability per pair, in the format that `read_policy` reads.

    Each action with a positive probability has a row. The uniform policy has one row per state, with a blank action.
    """
    pairs = np.flatnonzero((probabilities > 0) & (mdp.pair_states < len(mdp.state_names)))
    actions, action_counts = mdp.pair_actions, np.diff(mdp.pair_offsets)[mdp.pair_states]
    is_deterministic = len(pairs) == len(mdp.state_names)
    if np.array_equal(probabilities[pairs], 1 / action_counts[pairs]):
        pairs, actions = mdp.first_pairs[: len(mdp.state_names)], np.where(action_counts > 1, -1, actions)
    states = mdp.pair_states[pairs]
    state_names, action_names = np.array(mdp.state_names, object), np.array([*mdp.action_names, ""], object)
    arrays = (state_names[states], values[states], action_names[actions[pairs]], probabilities[pairs])
    columns = _SOLUTION_COLUMNS if is_deterministic else (*_SOLUTION_COLUMNS, "probability")
    record.write_table(SOLUTION_FILE, columns, zip(*(array.tolist() for array in arrays[: len(columns)]), strict=True))


def compute_input_digests(env: NamedConfig, policy: Any = None) -> dict[str, str]:
    """Return a hash of each input that is stored outside the config, keyed by the setting that names it.

    The hashes are of the parsed content, so they do not depend on a file's encoding, line endings or delimiter.
    """
    key = {environments.MdpFileConfig: "env.path", Gym: "env.id"}.get(type(env))
    if key is None and not environments.is_policy_file(policy):
        return {}
    mdp, digests = build_mdp(env), {}
    if key:
        labels = np.frombuffer(json.dumps([list(mdp.state_names), list(mdp.action_names)]).encode(), np.uint8)
        digests[key] = _hash_arrays(
            *mdp.rows, mdp.pair_offsets, mdp.pair_actions, mdp.rewards, mdp.outcome_rewards, mdp.costs, labels
        )
    if environments.is_policy_file(policy):
        digests["algo.policy"] = _hash_arrays(_resolve_policy(policy, mdp))
    return {name: digest[:_DIGEST_LENGTH] for name, digest in digests.items()}


def _hash_arrays(*arrays: np.ndarray | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _hash_file(path: str) -> bytes:
    """Return a cache key for a file. Modification times have a resolution of a second on some file systems."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def load_problem(settings: ValueConfig) -> TabularProblem:
    """Return the problem that `settings` describe, or raise a UserError if an input is invalid."""
    mdp = build_mdp(settings.env)
    if settings.task == "control":
        return TabularProblem(mdp, mdp)
    chain, policy = apply_policy(mdp, _resolve_policy(settings.algo.policy, mdp))
    return TabularProblem(chain, mdp, policy)


def build_mdp(env: NamedConfig) -> Mdp:
    """Return the MDP that the `env` section describes."""
    if isinstance(env, Gym):
        return _read_gymnasium_table(env)
    assert isinstance(env, environments.FiniteMdpConfig)
    if isinstance(env, environments.MdpFileConfig):
        mdp = _read_mdp_file(env.path, env.actions_first, _hash_file(env.path))
    else:
        mdp = _generate_mdp(env.model_dump_json(), type(env))
    return mdp if env.start is None else _set_start_distribution(mdp, env.start)


def _set_start_distribution(mdp: Mdp, start: Any) -> Mdp:
    probabilities, weights = start if isinstance(start, dict) else {start: 1.0}, np.zeros(mdp.state_count)
    for state, index in zip(probabilities, find_label_indices(list(probabilities), mdp.state_names), strict=True):
        if index < 0:
            raise UserError(f"env.start: there is no state {state}")
        weights[index] = probabilities[state]
    if not weights.sum() > 0:
        raise UserError("env.start must give some state a positive weight")
    return replace(mdp, start_weights=weights)


# An MDP is built for validation before the run directory exists. These caches let the trainer reuse it.
@lru_cache(maxsize=1)
def _generate_mdp(config_json: str, config_class: type[NamedConfig]) -> Mdp:
    env = config_class.model_validate_json(config_json)
    return _BUILDERS[env.name](**env.model_dump(exclude={"name", "start"}))


@lru_cache(maxsize=1)
def _read_mdp_file(path: str, actions_first: bool | None, file_hash: bytes) -> Mdp:
    return read_mdp(Path(path), actions_first)


@lru_cache(maxsize=1)
def _read_policy_file(path: str, mdp: Mdp, file_hash: bytes) -> np.ndarray:
    return read_policy(Path(path), mdp)


def _read_gymnasium_table(settings: Gym) -> Mdp:
    env = make_registered_env(settings.id, settings.kwargs)
    if not env.has_wrapper_attr("P"):
        raise UserError(f"{settings.id} has no transition table P; try env.id=FrozenLake-v1")
    table = env.get_wrapper_attr("P")  # The outermost, since a wrapper may change rewards or dynamics.
    # A terminal transition leads to an extra absorbing state with reward 0.
    terminal_state = len(table)
    outcomes = [
        (state, action, terminal_state if terminated else next_state, probability, reward)
        for state in range(terminal_state)
        for action in range(len(table[state]))
        for probability, next_state, reward, terminated in table[state][action]
    ]
    actions = range(1 + max(outcome[1] for outcome in outcomes))
    outcomes += [(terminal_state, action, terminal_state, 1.0, 0.0) for action in actions]
    names = ("state", "action", "next_state", "probability", "reward")
    columns = dict(zip(names, map(np.array, zip(*outcomes, strict=True)), strict=True))
    return make_mdp_from_outcomes(columns, range(terminal_state), actions, terminal_state + 1)


def _resolve_policy(policy: Any, mdp: Mdp) -> Any:
    """Convert `algo.policy`, which names actions by their labels, to the form that `apply_policy` takes."""
    if policy == "uniform":
        return policy
    if environments.is_policy_file(policy):
        return _read_policy_file(policy, mdp, _hash_file(policy))
    entries = policy if isinstance(policy, list) else [policy]
    rows = []
    for entry, index in zip(entries, find_label_indices(entries, mdp.action_names).tolist(), strict=True):
        if index < 0 and not isinstance(entry, list):
            hint = suggest_name(str(entry), [*map(str, mdp.action_names), "uniform"])
            raise UserError(f"algo.policy: there is no action {entry}{hint}")
        rows.append(entry if isinstance(entry, list) else index)
    return rows + rows[-1:] * (mdp.state_count - len(mdp.state_names)) if isinstance(policy, list) else rows[0]
