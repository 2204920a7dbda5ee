"""Keeps secrets out of stored and displayed configs.

A stored config holds a reference, `${oc.env:NAME}`, in place of each secret. The reference is resolved from the
environment when the logger, env or component is constructed. A secret is either of these:

- an `${oc.env:...}` anywhere in `logger`, or in the arguments of an env or component if the key or the variable is
  named like a credential;
- a literal in `logger` whose key is named like a credential, or which is a URL with a password. Its reference names a
  variable derived from its key, which `export_variables` sets while the command runs.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

lazy from omegaconf import OmegaConf

from cpid.core.errors import UserError, register_secret
from cpid.core.keys import map_strings

_ARGUMENT_PREFIXES = ("env.kwargs.", "multiplier.", "update.", "network.")
_CREDENTIAL_NAME = re.compile(
    r"(^|[._-])(auth|authorization|cookie|credentials?|pass|pwd|pat|dsn)($|\.)|(^|\.)key$"
    r"|(api|access|private|license|write)[_-]?key|token($|\.)|secret|passw(or)?d|passphrase",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@\s]*:[^/@\s]+@")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}")
"""An outermost interpolation, with up to two levels of nesting."""


def is_credential_name(name: str) -> bool:
    """Return whether a key or variable `name` suggests a credential, as `api_key` and `HF_TOKEN` do."""
    return bool(_CREDENTIAL_NAME.search(name))


def _is_credential(key: str, variable: str) -> bool:
    return is_credential_name(key) or is_credential_name(variable) or variable.upper().endswith("_KEY")


def _find_secret_variables(key: str, text: str) -> list[str]:
    """Return the names of the environment variables with secrets that `text`, the value at `key`, refers to."""
    variables = _VARIABLE.findall(text)
    if key.startswith("logger."):
        return variables
    return [name for name in variables if key.startswith(_ARGUMENT_PREFIXES) and _is_credential(key, name)]


def defer_secrets(key: str, text: str) -> str:
    """Return `text`, the value at `key`, with references to secrets escaped so that composition leaves them as text."""
    return _INTERPOLATION.sub(
        lambda match: match[0].replace("${", "\\${") if _find_secret_variables(key, match[0]) else match[0], text
    )


def resolve_references(node: Any, key: str) -> Any:
    """Return a copy of `node`, the value at `key`, with each reference to a secret resolved from the environment."""

    def resolve_text(leaf_key: str, text: str) -> Any:
        if not (variables := _find_secret_variables(leaf_key, text)):
            return text
        for name in variables:
            if name in os.environ and _is_credential(leaf_key, name):
                register_secret(os.environ[name])
        try:
            return OmegaConf.to_container(OmegaConf.create([text]), resolve=True)[0]  # type: ignore[index]
        except ValueError:  # OmegaConf's message may quote the value.
            unset = [name for name in variables if name not in os.environ]
            cause = f"set the environment variable {unset[0]}" if unset else "check its syntax"
            raise UserError(f"cannot resolve {leaf_key}={text}, whose value is not stored; {cause}") from None

    return map_strings(resolve_text, node, key)


def _get_credential_variable(key: str, text: str) -> str | None:
    """Return the name of the variable that stands for `text` if it is a literal credential of the logger."""
    is_literal = key.startswith("logger.") and text and not _VARIABLE.search(text)
    if is_literal and (is_credential_name(key) or _URL_WITH_PASSWORD.search(text)):
        return "CPID_" + re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    return None


def mask_credentials(node: Any, key: str = "", escape: bool = False) -> Any:
    """Return a copy of `node`, the value at `key`, with a reference in place of each literal credential."""

    def mask_text(leaf_key: str, text: str) -> str:
        variable = _get_credential_variable(leaf_key, text)
        return "\\" * escape + f"${{oc.env:{variable}}}" if variable else text

    return map_strings(mask_text, node, key)


def collect_credentials(logger_configs: Iterable[Mapping[str, Any] | None]) -> dict[str, str]:
    """Return the literal credentials in these `logger` sections, by the variable that `mask_credentials` refers to."""
    credentials: dict[str, str] = {}

    def collect_text(key: str, text: str) -> None:
        if variable := _get_credential_variable(key, text):
            register_secret(text)
            if credentials.setdefault(variable, text) != text:
                raise UserError(f"{key} has several literal values; give each as ${{oc.env:NAME}}")

    for config in logger_configs:
        map_strings(collect_text, config, "logger")
    return credentials


@contextmanager
def export_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, which child processes inherit, and restore the previous values on exit."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
