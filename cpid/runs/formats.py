"""The format version of a run directory, and the in-memory migrations from earlier versions."""

import json
from pathlib import Path
from typing import Any

from cpid.core.errors import UserError
from cpid.core.files import convert_parse_errors
from cpid.safe_rl import migrations as deep
from cpid.tabular import migrations as tabular

FORMAT = 6


def check_format(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `content`, read from `path`, or raise if its format is newer than `FORMAT`."""
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']} and this cpid reads up to {FORMAT}; upgrade cpid")
    return content


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Return the contents of a JSON file that has a `format` entry."""
    with convert_parse_errors(path):
        return check_format(json.loads(path.read_bytes()), path)


def migrate_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a stored run's `kind` and its settings, migrated to the current format."""
    config = check_format({"format": 1} | config, path)
    version = config.pop("format")
    if version < 2:
        config = (deep if "policy_passes" in config["algo"] else tabular).migrate_format_1_config(config)
    if version < 3:
        config = (deep if config["kind"] == "deep" else tabular).migrate_format_2_config(config)
    if version < 5 and config["kind"] == "deep":
        config = deep.migrate_format_4_config(config)
    return {"kind": config["kind"], "algo": config["algo"], "env": config["env"], **config}


def migrate_checkpoint(checkpoint: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint or snapshot of any format in the current one. `config` is its migrated config."""
    version, state = checkpoint["format"], checkpoint["trainer"]
    migrations = deep if config["kind"] == "deep" else tabular
    if version < 2:
        state = migrations.migrate_format_1_state(state, config)
        # Columns that came later would be blank in its earlier rows, so such a run continues without them.
        checkpoint = checkpoint | {"unsaved": [], "fixed_columns": True}
    if version < 3:
        state = migrations.migrate_format_2_state(state, config)
    if version < 4 and config["kind"] == "deep":
        state = deep.migrate_format_3_state(state)
    if version < 5 and config["kind"] == "deep":
        state, checkpoint = deep.migrate_format_4_state(state), checkpoint | {"fixed_columns": True}
    if version < 6 and config["kind"] == "deep":
        state = deep.migrate_format_5_state(state)
    return checkpoint | {"config": config, "trainer": state}


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a `summary.json` of any format as the current one has them."""
    return deep.migrate_format_3_summary(summary) if summary["format"] < 4 else summary
