"""Runs independent jobs: here, or on the workers of the active `dask.distributed` client."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from ._log import deferred, progress
from ._settings import settings


def solve_each[T, R](function: Callable[[T], R], problems: Sequence[T], description: str) -> list[R]:
    """`function` of each problem, in order. Both must pickle, and hold arrays but no AnnData."""
    return list(progress(stream((function, problem) for problem in problems), description, len(problems)))


def stream[R](jobs: Iterable[tuple[Callable[[Any], R], Any]]) -> Iterator[R]:
    """Each function of its value, in order, with few values in memory at once. A worker reads a Dask value itself."""
    client = active_client()
    if client is None:
        yield from (function(value) for function, value in jobs)
        return
    import dask

    running: deque[Any] = deque()
    window = 2 * max(1, sum(client.nthreads().values()))
    try:
        for function, value in jobs:
            # Values travel in the graph, not by scatter, so that the scheduler can replace a lost worker's.
            task = dask.delayed(partial(_on_worker, asdict(settings), function), pure=False, traverse=False)
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
                running.append(client.compute(task(dask.delayed(value, traverse=False))))
            if len(running) >= window:
                yield _collected(running.popleft())
        while running:
            yield _collected(running.popleft())
    finally:
        client.cancel(list(running))


def active_client() -> Any:
    """The active client, as Dask's own collections use it. A job does not hand out further jobs."""
    distributed = sys.modules.get("distributed")
    if distributed is None or deferred.get() is not None:
        return None
    try:
        return distributed.Client.current()
    except ValueError:
        return None


def _on_worker[T, R](
    limits: dict[str, float], function: Callable[[T], R], value: T
) -> tuple[R, list[Callable[[], None]]]:
    for name, limit in limits.items():
        setattr(settings, name, limit)
    messages: list[Callable[[], None]] = []
    token = deferred.set(messages)
    try:
        return function(value), messages
    finally:
        deferred.reset(token)


def _collected(future: Any) -> Any:
    result, messages = future.result()
    for say in messages:
        say()
    return result
