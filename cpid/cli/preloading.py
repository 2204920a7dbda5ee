"""Imports the deep RL trainer ahead of its use, in the way that costs a new process the least time."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

from cpid.core.garbage_collection import freeze_imports
from cpid.core.resources import get_core_count
from cpid.core.settings import Settings
from cpid.plots.run_summary import start_plot_process
from cpid.safe_rl.env_config import BuiltinEnvConfig
from cpid.safe_rl.settings import DeepRlSettings


def _will_import_torch(settings: Settings) -> bool:
    return isinstance(settings, DeepRlSettings) and "torch" not in sys.modules


def preload_trainer(settings: Settings) -> None:
    """Import the trainer of `settings` under `freeze_imports`, unless this process has imported torch already."""
    if _will_import_torch(settings):
        with freeze_imports():
            import_module("cpid.safe_rl.trainer")


@contextmanager
def prepare_process(settings: Settings) -> Iterator[None]:
    """Prepare for a single run, which the block validates and executes.

    Without user code the block calls `preload_trainer` itself, so that its validation errors need not wait for torch.
    """
    has_idle_core = _will_import_torch(settings) and (settings.threads or get_core_count()) > 1
    with start_plot_process() if has_idle_core else nullcontext():
        if isinstance(settings, DeepRlSettings) and _may_run_user_code(settings):
            preload_trainer(settings)
        yield


def _may_run_user_code(settings: DeepRlSettings) -> bool:
    components = settings.update, settings.network, settings.has_custom_multiplier, settings.logger
    return any(components) or not isinstance(settings.env, BuiltinEnvConfig)
