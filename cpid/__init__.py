"""PID control for reinforcement learning.

The public names load on first use, so `import cpid` brings in neither torch nor MuJoCo nor Hydra.
"""

from importlib import import_module
from types import ModuleType

lazy from cpid.api import EvaluationResult, Result, evaluate, load_policy, train
lazy from cpid.control.pid import PIDMultiplier
lazy from cpid.core.errors import RunFailure
lazy from cpid.plots.frames import load, load_results
lazy from cpid.tabular.planning.solver import solve

__all__ = [
    "EvaluationResult",
    "PIDMultiplier",
    "Result",
    "RunFailure",
    "envs",
    "evaluate",
    "load",
    "load_policy",
    "load_results",
    "solve",
    "train",
]


def __getattr__(name: str) -> ModuleType:
    # A package cannot import its own submodule lazily: the import would find the lazy name and stop there.
    if name == "envs":
        return import_module("cpid.envs")
    raise AttributeError(f"module 'cpid' has no attribute {name!r}")
