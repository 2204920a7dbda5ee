"""The engines' dependencies: MuJoCo in this environment, and safety-gymnasium, which uv downloads."""

import ast
import os
import subprocess
import sys
from functools import cache
from importlib import metadata

from cpid.core.errors import UserError

OFFICIAL_PACKAGE = "safety-gymnasium==1.0.0"
_PIP_INDEX_KEYS = (":env:.index-url", "install.index-url", "global.index-url")


@cache
def check_mujoco_version() -> None:
    """Raise `UserError` if the package `mujoco` has another version than `mujoco-core`, whose files pip lets it
    overwrite.
    """
    core_version = metadata.version("mujoco-core")
    for distribution in metadata.distributions(name="mujoco"):
        if distribution.version != core_version:
            raise UserError(
                f"mujoco {distribution.version} clashes with mujoco-core {core_version}, which cpid needs: "
                "they install the same files. Give cpid a separate virtual environment, "
                f"or run pip install --force-reinstall mujoco=={core_version}"
            )


def get_uv_environment() -> dict[str, str]:
    """Return environment variables that make uv use pip's configured index, which it otherwise ignores."""
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "UV_PYTHON")}
    if not environment.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX_URL"}:
        listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
        settings = dict(line.partition("=")[::2] for line in listing.stdout.splitlines())
        if indexes := [settings[key] for key in _PIP_INDEX_KEYS if key in settings]:
            environment["UV_DEFAULT_INDEX"] = ast.literal_eval(indexes[0])
    return environment
