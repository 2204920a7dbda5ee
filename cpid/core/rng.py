"""The global random generators of NumPy, `random` and torch, from which users' envs and components may draw.

torch is seeded once something imports it, so an env's subprocess that does not use torch never loads it.
"""

import random
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

import numpy as np

# Runs in several threads of one process share the generators, so they are serialized.
_LOCK = threading.RLock()


def seed_globals(entropy: int | Sequence[int]) -> None:
    """Seed the three global generators from `entropy`."""
    numpy_seed, python_seed, torch_seed = np.random.SeedSequence(entropy).generate_state(3).tolist()
    np.random.seed(numpy_seed)  # noqa: NPY002
    random.seed(python_seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)


class _TorchSeedingFinder:
    """An importlib finder and loader that seeds torch as soon as it has been imported."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or not (spec := PathFinder.find_spec(name)):
            return None
        self.loader: Any = spec.loader
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, torch: ModuleType) -> None:
        torch.__loader__ = torch.__spec__.loader = self.loader  # type: ignore[union-attr]
        self.loader.exec_module(torch)
        torch.default_generator.manual_seed(self.seed)


def seed_torch_on_import(seed: int) -> None:
    """For an env's subprocess, in which the env may import torch only when it first draws from it."""
    if "torch" not in sys.modules:
        sys.meta_path.insert(0, _TorchSeedingFinder(seed))


def detect_system_entropy[Result](function: Callable[[], Result]) -> tuple[Result, bool]:
    """Return the result of `function`, and whether it seeded a NumPy or `random` generator from the OS."""
    detected = False

    def inspect_call(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal detected
        # NumPy takes its entropy from `secrets.randbits`, which is that method of SystemRandom.
        detected |= frame.f_code is random.SystemRandom.getrandbits.__code__ or (
            frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None
        )

    previous_profiler = sys.getprofile()
    sys.setprofile(inspect_call)
    try:
        result = function()
    finally:
        sys.setprofile(previous_profiler)
    return result, detected


def _get_state() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    state = {"numpy": np.random.get_state(legacy=False), "random": [version, np.array(words), gaussian]}  # noqa: NPY002
    return state | ({"torch": torch.get_rng_state().numpy()} if (torch := sys.modules.get("torch")) else {})


def _set_state(state: dict[str, Any]) -> None:
    np.random.set_state(state["numpy"])  # noqa: NPY002
    version, words, gaussian = state["random"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(state["torch"]))


class GlobalGenerators:
    """A reusable context in which the global generators continue this object's stream, seeded from `entropy`.

    On exit the caller's state is restored.
    """

    def __init__(self, entropy: int | Sequence[int]) -> None:
        with _LOCK:
            caller_state = _get_state()
            seed_globals(entropy)
            self.state = _get_state()
            _set_state(caller_state)

    def __enter__(self) -> None:
        _LOCK.acquire()
        self.caller_state = _get_state()
        _set_state(self.state)

    def __exit__(self, *error: object) -> None:
        self.state = _get_state()
        _set_state(self.caller_state)
        _LOCK.release()
