"""Which cells of a time course are coupled to which."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .._log import info
from ..ot._types import Array
from .cells import Cells, as_keys, listed
from .times import Times

type Pairs = Sequence[tuple[Any, Any]]


@dataclass(frozen=True)
class Span:
    """Two times in one condition, and their cells."""

    source: int
    target: int
    condition: str
    rows: Array
    columns: Array


def spans_of(
    cells: Cells, times: Times, codes: Array, pairs: Pairs | None, condition_key: str | None, shared_until: Any
) -> list[Span]:
    """Each time and the next, or the given `pairs`, in each condition."""
    chosen = None if pairs is None else _chosen_pairs(times, pairs)
    spans = []
    for condition, rows in _conditions(cells, times, codes, condition_key, shared_until).items():
        own = codes[rows]
        present = np.flatnonzero(np.bincount(own)).tolist()
        steps = list(pairwise(present)) if chosen is None else [pair for pair in chosen if {*pair} <= {*present}]
        if not steps:
            raise ValueError(
                f"The condition {condition!r} has no pair of times to couple: its cells are at "
                f"{listed(times.names[time] for time in present)}. Drop it, or if all conditions start from those "
                "cells, pass their last time as shared_until."
            )
        spans += [Span(s, t, condition, rows[own == s], rows[own == t]) for s, t in steps]
    if unused := set(chosen or ()) - {(span.source, span.target) for span in spans}:
        raise ValueError(f"No condition has cells at both {listed(times.names[time] for time in min(unused))}.")
    return spans


def _conditions(
    cells: Cells, times: Times, codes: Array, condition_key: str | None, shared_until: Any
) -> dict[str, Array]:
    """Each condition's rows, with those of the times that all share."""
    if condition_key is None:
        if shared_until is not None:
            raise ValueError("shared_until is the last time that all conditions share, so it needs condition_key.")
        return {"": np.arange(len(cells))}
    groups, names = cells.column(condition_key)
    if shared_until is not None:
        shared = codes <= times.index(shared_until)
    else:  # a first time with a label of its own, or none, is the start of the conditions that all follow it
        first = codes == 0
        is_apart = np.array_equal(groups == groups[first][0], first)
        shared = first & (is_apart and np.isin(groups[~first], groups[codes == 1]).all())
    if shared.all():
        raise ValueError(f"shared_until must be earlier than the last time, {times.names[-1]!r}.")
    if missing := np.count_nonzero(groups[~shared] < 0):
        raise ValueError(
            f"obs[{condition_key!r}] is missing (NaN) for {missing} cells. Label them or drop them, or if "
            "all conditions start from them, pass their last time as shared_until."
        )
    own = {names[group]: np.flatnonzero(shared | (groups == group)) for group in np.unique(groups[~shared])}
    if late := [name for name, rows in own.items() if codes[rows].min() > 0]:
        info(f"{listed(late)} start after the first time. If they branch from its cells, pass shared_until.")
    return dict(sorted(own.items()))


def _chosen_pairs(times: Times, given: Pairs) -> list[tuple[int, int]]:
    pairs = sorted({(times.index(s), times.index(t)) for s, t in as_pairs(given, "pairs")})
    if not pairs or any(source >= target for source, target in pairs):
        raise ValueError(f"pairs must list (earlier, later) times, but is {given!r}.")
    return pairs


def as_pairs(given: Any, name: str) -> list[tuple[Any, Any]]:
    """From a list of pairs, or a dict from each source to its targets."""
    if isinstance(given, Mapping):
        return [(source, target) for source, targets in given.items() for target in as_keys(targets)]
    if not all(isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2 for pair in given):
        raise ValueError(f"{name} must be a list of pairs, such as [(source, target)], not {given!r}.")
    return [tuple(pair) for pair in given]
