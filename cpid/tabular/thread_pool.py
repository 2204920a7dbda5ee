"""Runs a kernel on several threads. The kernel's last two parameters are the `first, last` of an index range."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

_MIN_ENTRIES_PER_THREAD = 200_000


class KernelThreadPool:
    """Uses Python threads, since numba's thread pool breaks a program that forks afterwards.

    There are up to `max_threads`, and fewer if `entry_count`, the size of the work, is small.
    """

    def __init__(self, max_threads: int, entry_count: int) -> None:
        self.thread_count = max(min(max_threads, entry_count // _MIN_ENTRIES_PER_THREAD), 1)
        self.pool = ThreadPoolExecutor(self.thread_count - 1) if self.thread_count > 1 else None

    def run_chunks(self, function: Callable[..., Any], item_count: int, *arguments: Any) -> list[Any]:
        """Call `function(*arguments, first, last)` on each chunk of range(`item_count`), and return the results."""
        if self.pool is None:
            return [function(*arguments, 0, item_count)]
        local_chunk, *chunks = pairwise(
            item_count * index // self.thread_count for index in range(self.thread_count + 1)
        )
        futures = [self.pool.submit(function, *arguments, *chunk) for chunk in chunks]
        return [function(*arguments, *local_chunk), *(future.result() for future in futures)]
