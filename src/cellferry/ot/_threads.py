"""One pool of threads for all compiled loops."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba import config
from threadpoolctl import ThreadpoolController

from ._types import Array

_local = threading.local()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, "cellferry")


def run_all[T, R](job: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`[job(item) for item in items]` on NUMBA_NUM_THREADS threads. Nested calls stay on their thread."""
    items = list(items)
    if len(items) < 2 or getattr(_local, "busy", False):
        return [job(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = list(enumerate(items))[::-1]

    def drain() -> None:
        _local.busy = True
        try:
            while True:
                try:
                    place, item = waiting.pop()
                except IndexError:
                    return
                results[place] = job(item)
        finally:
            _local.busy = False
            waiting.clear()  # an error or Ctrl-C stops the other threads too

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(config.NUMBA_NUM_THREADS, len(items)) - 1)]
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def for_numba(values: Array, dtype: Any) -> Array:
    """numba would compile again for a read-only or strided array."""
    values = np.ascontiguousarray(values, dtype)
    return values if values.flags.writeable else values.copy()


def blocks(length: int, size: int) -> list[slice]:
    """Consecutive slices that cover `length` items."""
    size = max(1, size)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class _BlasLimit:
    """Counts its users, so that overlapping calls from several threads restore the original limit."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._controller: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._controller = self._controller or ThreadpoolController()
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


# BLAS threads spin after each call, and would take the cores from ours.
serial_blas = _BlasLimit()
