"""The flags of `cpid-run` that describe the configuration and run nothing."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore

from cpid.config import validation
from cpid.config.overrides import Overrides
from cpid.config.session import GROUPS, USER_PRIMARY, VERSION_BASE, Session
from cpid.core.errors import UserError, suggest_name
from cpid.core.files import dump_yaml
from cpid.core.settings import Settings


def print_options(session: Session) -> int:
    """Print the options of each config group, for `--list`."""
    print(
        "\n\n".join(
            f"{group}: {', '.join(session.list_options(group))}" for group in GROUPS if session.list_options(group)
        )
    )
    return 0


def print_configs(jobs: Sequence[Settings], hydra_node: dict[str, Any], arguments: Namespace) -> int:
    """Print the settings of `jobs` or `hydra_node` as YAML, for `--cfg` and `--package`."""
    documents = [settings.model_dump() for settings in jobs] if arguments.cfg != "hydra" else [{}]
    if arguments.cfg != "job":
        documents = [{"hydra": hydra_node} | document for document in documents]
    for key in arguments.package.split(".") if arguments.package else ():
        if not all(isinstance(document, dict) and key in document for document in documents):
            raise UserError(f"--package: there is no {arguments.package}{suggest_name(key, list(documents[0] or ()))}")
        documents = [document[key] for document in documents]
    print("---\n".join(dump_yaml(node) if isinstance(node, dict) else f"{node}\n" for node in documents), end="")
    return 0


def delegate_to_hydra(arguments: Namespace) -> int:
    """Pass `--info`, `--hydra-help` and tab completion to Hydra's own command line."""
    overrides = Overrides.from_arguments(arguments.settings)
    session = Session(arguments.config_dirs, arguments.config_name, overrides.hydra)
    # The files hold only some of the settings, and Hydra would reject the others.
    forced_overrides = [
        text if text.partition("=")[0] in GROUPS else "++" + text.lstrip("+") for text in overrides.settings
    ]
    if arguments.shell_completion:
        flags = ["--shell-completion", *arguments.settings]
    else:
        flags = (
            ["--hydra-help"]
            if arguments.hydra_help
            else [*forced_overrides, *session.hydra_overrides, "--info", arguments.info]
        )
    original_argv, sys.argv = sys.argv, [sys.argv[0], *flags]
    try:
        with session.activate_hydra(initialize=False):
            if arguments.shell_completion:
                _add_completion_keys()
            hydra.main(config_path=None, config_name=USER_PRIMARY, version_base=VERSION_BASE)(lambda _: None)()
    finally:
        sys.argv = original_argv
    return 0


def _add_completion_keys() -> None:
    primary = ConfigStore.instance().repo[f"{USER_PRIMARY}.yaml"].node
    for name in sorted({*validation.list_setting_keys(), "resume"} - set(GROUPS)):
        section, _, key = name.rpartition(".")
        if section and section not in primary:
            primary[section] = {}
        (primary[section] if section else primary).setdefault(key, None)
