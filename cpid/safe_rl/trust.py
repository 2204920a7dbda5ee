"""Decides what a stored run may execute when it is loaded or evaluated."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from cpid.core.errors import UserError
from cpid.safe_rl.env_factory import BuiltinEnvFactory, EnvFactory, create_env_factory
from cpid.safe_rl.settings import DeepRlSettings


def _list_secret_references(settings: DeepRlSettings) -> list[str]:
    """Return the `${oc.env:NAME}` that stand for secrets in the env's settings."""
    return re.findall(r"\$\{oc\.env:[^}]*\}", repr(settings.env.model_dump()))


def require_trust(trust_code: bool, reason: str) -> None:
    """Raise unless `trust_code` is set. `reason` says what would be executed."""
    if not trust_code:
        raise UserError(
            f"this run would execute code that it names: {reason}. If you trust its source, "
            "add --trust-code to cpid-eval, or trust_code=True to cpid.load_policy or cpid.evaluate"
        )


def require_trusted_settings(settings: DeepRlSettings, untrusted_paths: Sequence[Path], trust_code: bool) -> None:
    """Without `trust_code`, creating the env may only import a module of the user's that registers it.

    `untrusted_paths` are the run directory, and any sweep that it came with.
    """
    if references := _list_secret_references(settings):
        # A stranger's config could send any of this user's environment variables to its env.
        require_trust(trust_code, f"its env reads {references[0]}")
    for path in untrusted_paths:
        _require_trusted_env(create_env_factory(settings), path, trust_code)


def _require_trusted_env(factory: EnvFactory, run_directory: Path, trust_code: bool) -> None:
    # A built-in task takes an interpreter through Gymnasium's registry too.
    python = factory.python if isinstance(factory, BuiltinEnvFactory) else factory.env_spec.kwargs.get("python")
    if python:
        require_trust(trust_code, f"its env starts the interpreter {python}")
    if isinstance(factory, BuiltinEnvFactory) or ":" not in factory.env_spec.name:
        return
    module = factory.env_spec.name.partition(":")[0]
    if "__main__" in module.split(".") or _could_ship_with_run(module, run_directory.resolve()):
        require_trust(trust_code, f"its env imports {module}, which is a program or may have come with the run")


def _could_ship_with_run(module: str, run_directory: Path) -> bool:
    """Any directory is a namespace package, so `outputs.run.payload` reaches a file in a run. Nothing is imported."""
    top_level = module.partition(".")[0]
    for search_directory in {Path(entry).resolve() for entry in ("", *sys.path)}:
        package = search_directory / top_level
        if search_directory.is_relative_to(run_directory) and any(search_directory.glob(f"{top_level}*")):
            return True
        if package.exists() and run_directory.is_relative_to(package.resolve()):
            return True
    return False
