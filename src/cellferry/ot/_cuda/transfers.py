"""Copies between numpy and the GPU.

The driver copies ordinary memory on one thread, which takes far longer than a pass over a skinny kernel.
So a large array goes through page-locked blocks, which all our threads fill or empty.
"""

from typing import Any

import numpy as np
import torch

from .._threads import blocks, run_all
from .._types import Array

_STAGED_FROM, _BLOCK_BYTES, _THREAD_BYTES = 2**24, 2**25, 2**21


def upload(values: Array, dtype: Any, gpu: torch.device) -> torch.Tensor:
    """A contiguous copy on the GPU."""
    source = values.ravel()
    if source.nbytes < _STAGED_FROM:
        # torch warns of a read-only array, although it is only read.
        return torch.from_numpy(np.require(source, dtype, ("W",))).to(gpu, non_blocking=True).view(values.shape)
    target = torch.empty(len(source), dtype=getattr(torch, np.dtype(dtype).name), device=gpu)
    for part in blocks(len(source), _BLOCK_BYTES // target.itemsize):
        staged = _page_locked_like(target[part])
        _copy(staged.numpy(), source[part])
        target[part].copy_(staged, non_blocking=True)
    return target.view(values.shape)


def download(values: torch.Tensor, out: Array | None = None) -> Array:
    """A copy in numpy's memory; `out` must be contiguous."""
    if out is None:
        out = np.empty(values.shape, str(values.dtype).removeprefix("torch."))
    if out.nbytes < _STAGED_FROM:
        torch.from_numpy(out).copy_(values)
        return out
    source, target = values.ravel(), out.ravel()
    for part in blocks(len(source), _BLOCK_BYTES // out.itemsize):
        _copy(target[part], _page_locked_like(source[part]).copy_(source[part]).numpy())
    return out


def _page_locked_like(values: torch.Tensor) -> torch.Tensor:
    """Always a whole block, so that torch reuses its few: locking new pages is slow."""
    return torch.empty(_BLOCK_BYTES // values.itemsize, dtype=values.dtype, pin_memory=True)[: len(values)]


def _copy(target: Array, source: Array) -> None:
    run_all(lambda part: np.copyto(target[part], source[part]), blocks(len(source), _THREAD_BYTES // target.itemsize))
