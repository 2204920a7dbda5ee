"""Keeps the cyclic garbage collector from traversing the objects of large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Pause the collector in the block, and then exempt every existing object from collection.

    Traversing torch's objects otherwise takes about a second during a run, and another at exit. A frozen object in a
    reference cycle is never finalized, so use this only before any user code has run: its open files would not be
    flushed at exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
