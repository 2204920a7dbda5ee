"""Stores nested dicts and lists of JSON values and arrays in one `.npz` file, whose loading executes no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cpid.core.components import UnsavedState
from cpid.core.files import convert_parse_errors, dump_yaml, open_atomic, parse_yaml
from cpid.core.hashing import compute_object_digest
from cpid.runs.formats import FORMAT, check_format, migrate_checkpoint, migrate_config

RESTORE_ADVICE = "Restore it from a backup, or repeat the run in a new directory: cpid-run -cd RUN -cn config"


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    """Write `state` atomically: arrays as `.npy` members, and the rest as JSON, whose `unsaved` lists placeholders."""
    arrays: dict[str, Any] = {}
    unsaved: list[str] = []

    def extract_array(value: np.ndarray | UnsavedState) -> dict[str, str] | None:
        if isinstance(value, UnsavedState):
            unsaved.append(value.component_name)
            return None
        arrays[key := str(len(arrays))] = value
        return {"npy": key}

    config = dump_yaml({"format": FORMAT, **state["config"]})
    # `unsaved` must be the last key, because encoding the other entries fills it.
    entries = {key: value for key, value in state.items() if key != "unsaved"}
    tree = json.dumps({**entries, "format": FORMAT, "config": config, "unsaved": unsaved}, default=extract_array)
    with open_atomic(path) as file:
        np.savez(file, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


def read_checkpoint(path: Path, with_arrays: bool = True) -> dict[str, Any]:
    """Return the state in `path`, migrated unless it has format 1. Without `with_arrays`, arrays are not loaded."""
    with convert_parse_errors(path, RESTORE_ADVICE), np.load(path, allow_pickle=False) as archive:
        state = json.loads(
            archive["tree"].tobytes(),
            object_hook=lambda node: archive[node["npy"]] if with_arrays and node.keys() == {"npy"} else node,
        )
        if check_format(state, path)["format"] > 1:
            state = migrate_checkpoint(state, migrate_config(parse_yaml(state["config"]), path))
    return state


def compute_array_digest(path: Path) -> str:
    """Return a hash of the arrays in a checkpoint or snapshot, which does not depend on its config or its format."""
    with convert_parse_errors(path, RESTORE_ADVICE), np.load(path, allow_pickle=False) as archive:
        return compute_object_digest([archive[name] for name in archive.files if name != "tree"])


def get_min_length(checkpoint: Mapping[str, Any], total: int) -> int:
    """Return the minimum length to resume with. The last batch may have exceeded `total`, the configured length."""
    return checkpoint.get("least_length", min(checkpoint["position"], total))
