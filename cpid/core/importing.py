"""Makes modules in the working directory importable, as `python -m` does and a console script does not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def add_cwd_to_sys_path() -> Iterator[None]:
    """Append the working directory to `sys.path`. It goes last, so that a file in it cannot shadow a library."""
    directory = str(Path.cwd())
    if is_added := directory not in sys.path:
        sys.path.append(directory)
    try:
        yield
    finally:
        if is_added:
            sys.path.remove(directory)
