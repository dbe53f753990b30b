"""Runs independent problems: pairs of times, slices or samples."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ._log import progress

T = TypeVar("T")
R = TypeVar("R")


def solve_each(function: Callable[[T], R], problems: Sequence[T], description: str) -> list[R]:
    """`function` of each problem, in order. Both must pickle, and hold arrays but no AnnData."""
    return [function(problem) for problem in progress(problems, description)]
