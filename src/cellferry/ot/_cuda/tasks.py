"""Cuts a pass into programs: enough to fill a GPU, and few enough that their partial results stay small.

The cuts depend on the sizes alone, so sums are taken in the same order on any GPU.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from .packing import BLOCK
from .transfers import upload

_PROGRAMS = 2048
_SHORTEST, _LONGEST = 512, 2**16  # a longer sum would lose accuracy in float32
_PARTIAL_ENTRIES = 2**26


class Runs(NamedTuple):
    """Runs of rows, none of which crosses from one group into the next."""

    table: torch.Tensor
    firsts: list[int]
    """Group g has the runs firsts[g]:firsts[g + 1]."""


@lru_cache(maxsize=64)
def runs_of(bounds: tuple[int, ...], length: int, terms_stride: int, gpu: torch.device) -> Runs:
    """Each group cut into runs of at most `length` rows."""
    edges = np.array(bounds, np.int64)
    counts = -(-np.diff(edges) // length)
    firsts, groups = np.cumsum([0, *counts]), np.repeat(np.arange(len(counts)), counts)
    starts = edges[groups] + (np.arange(firsts[-1]) - firsts[groups]) * length
    table = np.column_stack([starts, np.minimum(starts + length, edges[groups + 1]), groups, groups * terms_stride])
    return Runs(upload(table, np.int64, gpu), firsts.tolist())


def stretch(streamed: int, held: int, outputs: int = 1) -> int:
    """How many of the `streamed` points a program takes, where each `held` point has `outputs` results."""
    parts = max(_PROGRAMS * BLOCK // max(held, BLOCK), -(-streamed // _LONGEST))
    parts = max(min(parts, streamed // _SHORTEST, _PARTIAL_ENTRIES // max(held * outputs, 1)), 1)
    return max(-(-streamed // (parts * BLOCK)), 1) * BLOCK
