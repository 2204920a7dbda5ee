"""Reads MDPs and policies from CSV and .npz files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cpid.core.errors import UserError, suggest_name
from cpid.core.spreadsheets import unescape_formula
from cpid.tabular.mdp.arrays import AmbiguousLayoutError, make_mdp_from_arrays
from cpid.tabular.mdp.csv_table import CsvTable
from cpid.tabular.mdp.labels import find_label_indices, sort_labels
from cpid.tabular.mdp.model import Mdp, make_mdp_from_outcomes, to_float_array

_COLUMNS = ("state", "action", "next_state", "probability", "reward")


def read_mdp(path: Path, actions_first: bool | None = None) -> Mdp:
    """Return the MDP in the CSV or .npz file at `path`. `actions_first` is the layout of an .npz file's arrays."""
    try:
        if path.suffix.lower() == ".npz":
            return _read_npz(path, actions_first)
        if actions_first:
            raise UserError("env.actions_first applies only to .npz files; remove it")
        return _read_csv(path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _read_npz(path: Path, actions_first: bool | None) -> Mdp:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except ValueError, TypeError, EOFError, zipfile.BadZipFile:
        raise UserError("this is not an .npz file of plain arrays, as numpy.savez writes") from None
    for name, key in (("discount", "discount"), ("gamma", "discount"), ("start", "env.start")):
        if name in arrays:
            raise UserError(f"{name} is not read from the file; remove it there and pass {key}=")
    if set(_COLUMNS) <= arrays.keys():
        names = [name for name in (*_COLUMNS, "cost") if name in arrays]
        if len({arrays[name].shape for name in names}) > 1 or arrays["state"].ndim != 1:
            raise UserError(f"the arrays {', '.join(names)} must be vectors of one length")
        return _make_mdp_from_columns(
            {name: pd.Categorical(arrays[name].astype(str)) for name in _COLUMNS[:3]},
            {name: to_float_array(arrays[name], name) for name in names[3:]},
            row_numbers=np.arange(len(arrays["state"])),
            row_noun="entry",
        )
    if not {"transitions", "rewards"} <= arrays.keys():
        raise UserError(
            f"expected the arrays transitions and rewards, or {', '.join(_COLUMNS)}; found {', '.join(arrays)}"
        )
    try:
        return make_mdp_from_arrays(
            arrays["transitions"], arrays["rewards"], arrays.get("costs"), actions_first=actions_first
        )
    except AmbiguousLayoutError as error:
        raise UserError(error.format_message("env.actions_first=false", "env.actions_first=true")) from None


def _read_csv(path: Path) -> Mdp:
    csv_table = CsvTable(path, _COLUMNS, optional=["cost"])
    labels = {name: csv_table.cells[name] for name in _COLUMNS[:3]}
    return _make_mdp_from_columns(
        labels, csv_table.parse_numbers(list(csv_table.cells)[3:]), csv_table.line_numbers, "line"
    )


def _make_mdp_from_columns(
    labels: dict[str, pd.Categorical], columns: dict[str, np.ndarray], row_numbers: np.ndarray, row_noun: str
) -> Mdp:
    if not len(row_numbers):
        raise UserError("there are no transitions")
    for name, values in columns.items():
        if (is_invalid := ~np.isfinite(values) | ((values < 0) & (name == "probability"))).any():
            row, requirement = np.argmax(is_invalid), "finite and at least 0" if name == "probability" else "finite"
            raise UserError(f"{row_noun} {row_numbers[row]} has {name} {values[row]:g}; it must be {requirement}")
    states, actions = (sort_labels(labels[name].unique().tolist()) for name in ("state", "action"))
    for name, names in (("state", states), ("action", actions), ("next_state", states)):
        columns[name] = _encode_labels(labels[name], names)
    if (columns["next_state"] < 0).any():
        row = np.argmin(columns["next_state"])
        next_state = labels["next_state"][row]
        raise UserError(
            f"{row_noun} {row_numbers[row]} leads to state {next_state}, which has no actions. "
            f"To make it terminal, add a self-transition with reward 0{suggest_name(next_state, states[:10_000])}"
        )
    _check_duplicate_rows(columns, len(actions), row_numbers, row_noun)
    return make_mdp_from_outcomes(columns, states, actions, len(states))


def _check_duplicate_rows(
    columns: dict[str, np.ndarray], action_count: int, row_numbers: np.ndarray, row_noun: str
) -> None:
    """Reject a duplicate row if its pair's probabilities sum closer to 1 without it. FrozenLake has valid ones."""
    probability, pair = columns["probability"], pd.factorize(columns["state"] * action_count + columns["action"])[0]
    excess = np.bincount(pair, probability)[pair] - 1
    suspect_rows = pd.DataFrame({"pair": pair, "successor": columns["next_state"], "probability": probability})[
        (probability > 0) & (probability < 2 * excess) & (excess > 1e-12)
    ]
    if (is_duplicate := suspect_rows.duplicated()).any():
        row = is_duplicate.idxmax()
        first_row = (suspect_rows == suspect_rows.loc[row]).all(axis=1).idxmax()
        raise UserError(
            f"{row_noun} {row_numbers[row]} repeats the transition of {row_noun} {row_numbers[first_row]}, "
            f"so that their action's probabilities sum to {1 + excess[row]:.12g}; remove one of them"
        )


def _encode_labels(labels: pd.Categorical, names: Sequence[object]) -> np.ndarray:
    return find_label_indices(labels.categories.tolist(), names)[labels.codes]


def read_policy(path: Path, mdp: Mdp) -> np.ndarray:
    """Return the (S, A) action probabilities in a CSV file with the columns state, action and optionally probability.

    A row with a probability and a blank action gives that probability to every action of its state.
    """
    try:
        csv_table = CsvTable(path, ("state", "action"), optional=("probability",), nullable=("action",))
        has_probabilities, row_count = "probability" in csv_table.cells, len(csv_table.line_numbers)
        is_blank = csv_table.cells["action"] == ""
        if is_blank.any() and not has_probabilities:
            raise UserError(f"line {csv_table.line_numbers[np.argmax(is_blank)]} has no action")
        indices = []
        for column, names in (("state", mdp.state_names), ("action", mdp.action_names)):
            labels = csv_table.cells[column]
            indices.append(
                find_label_indices([unescape_formula(label) for label in labels.categories], names)[labels.codes]
            )
            if (is_unknown := (indices[-1] < 0) & (labels != "")).any():
                row = np.argmax(is_unknown)
                raise UserError(
                    f"line {csv_table.line_numbers[row]} has {column} {labels[row]}, which is not in the MDP"
                )
        probabilities = (
            csv_table.parse_numbers(["probability"])["probability"] if has_probabilities else np.ones(row_count)
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    (states, actions), table = indices, np.zeros((mdp.state_count, len(mdp.action_names)))
    np.add.at(table, (states[~is_blank], actions[~is_blank]), probabilities[~is_blank])
    uniform_probabilities = np.bincount(states[is_blank], probabilities[is_blank], mdp.state_count)
    table[mdp.pair_states, mdp.pair_actions] += uniform_probabilities[mdp.pair_states]
    table[len(mdp.state_names) :, 0] = 1.0  # The terminal state that a Gymnasium table adds.
    return table
