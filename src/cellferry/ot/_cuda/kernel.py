"""Feeds the passes, and joins their partial results."""

import threading
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from .._kernel import Kernel, Layout, RowRule
from .._threads import blocks
from .._types import Array
from . import passes, rows
from .packing import BLOCK, chunking, pack, padded
from .tasks import Runs, runs_of, stretch
from .tiles import FUSED, Operands, Variant
from .transfers import download, upload

_LOG2 = float(np.log(2))
_VALUES = 32  # value columns in a tile
_MOST_SLOTS = 64  # a longer list of strongest entries does not fit the registers
_BLOCK_PAIRS = 2**25
_lock = threading.RLock()


class _Tile(NamedTuple):
    height: int
    width: int
    stages: int


class _Terms(NamedTuple):
    """The columns' part of the exponents, and the groups of rows that it is for."""

    values: torch.Tensor  # padded columns, or groups × those
    peak: float  # what the values lack, as a natural logarithm
    bounds: tuple[int, ...]


def _exclusive[Method: Callable[..., Any]](method: Method) -> Method:
    """Threads take turns, as Triton's compiler needs; and each has its own current GPU, which must be ours."""

    @wraps(method)
    def guarded(self: CudaKernel, *args: Any, **options: Any) -> Any:
        with _lock, torch.cuda.device(self._gpu.index if self._gpu.type == "cuda" else -1):
            return method(self, *args, **options)

    return cast(Method, guarded)


def _leading(exponents: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's k largest and their places, ties to the first."""
    ordered, places = exponents.sort(dim=1, descending=True, stable=True)
    return ordered[:, :k], places[:, :k]


class CudaKernel(Kernel):
    """The kernel as fused passes on a GPU that store no matrix. The layout is uploaded once, on first use."""

    def __init__(self, layout: Layout, epsilon: float, gpu: torch.device) -> None:
        self.dtype = layout.left.dtype
        self._layout, self._epsilon, self._gpu = layout, epsilon, gpu
        self._n, self._m = len(layout.rows), len(layout.columns)
        self._double = bool(self.dtype == np.float64)
        self._depth, self._chunks = chunking(layout)

    @_exclusive
    def sweep(self, log_v: Array, rule: RowRule) -> tuple[Array, Array]:
        n, m, terms = self._n, self._m, self._terms(log_v)
        # One buffer, so that one copy brings back the rows, the columns and their scale.
        out = self._empty(n + m + 1, dtype=torch.float64)
        tops, weights, log_masses = self._update_rows(terms, rule, out)
        heaviest = torch.amax(log_masses, 0, out=out[-1])
        weights.mul_(log_masses.sub_(heaviest).exp_())
        torch.sum(self._column_sums(terms, tops, weights)[0], 0, dtype=torch.float64, out=out[n:-1])
        results = download(out)
        log_rows, totals, scale = results[:n], results[n:-1], results[-1]
        # Powers are flushed to zero only under 2**-126, so far lighter columns are whole than on the CPU.
        whole = (totals > 2.0**-70) & (scale > -1e300)
        return log_rows, np.log(totals, out=np.full(m, -np.inf), where=whole) + scale

    @_exclusive
    def log_sums(self, log_v: Array, n_rows: int) -> Array:
        out = self._empty(n_rows, dtype=torch.float64)
        self._update_rows(self._terms(log_v), RowRule(np.zeros(n_rows)), out)
        return download(out)

    @_exclusive
    def average(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        terms, p = self._terms(log_v, bounds), values.shape[-1]
        tops, weights = self._normalizers(terms)
        runs, span = self._runs(terms, self._tile("average").height), stretch(self._m, self._n, p)
        out = self._empty(self._parts(span), self._n, p)
        group_stride = self._m * p if values.ndim == 3 and len(values) > 1 else 0
        arguments = tops, weights, upload(values, self.dtype, self._gpu), group_stride, p, out, _VALUES
        self._launch("average", terms, runs, span, *arguments, layers=-(-p // _VALUES))
        return download(out[0] if len(out) == 1 else out.sum(0))

    @_exclusive
    def spread(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        terms, p = self._terms(log_v, bounds), values.shape[1]
        tops, weights = self._normalizers(terms)
        uploaded = upload(values, self.dtype, self._gpu)
        if p == 1:
            partial, runs = self._column_sums(terms, tops, weights.mul_(uploaded[:, 0]))
            partial = partial[..., None]
        else:
            runs = self._runs(terms, stretch(self._n, self._m, p))
            partial = self._empty(len(runs.table), self._m, p)
            arguments = tops, weights, uploaded, p, partial, _VALUES
            self._launch("spread", terms, runs, self._tile("spread").width, *arguments, layers=-(-p // _VALUES))
        out = self._empty(len(terms.bounds) - 1, self._m, p)
        for group, (start, stop) in enumerate(pairwise(runs.firsts)):
            torch.sum(partial[start:stop], 0, out=out[group])
        return download(out[0] if bounds is None else out)

    @_exclusive
    def shares(self, log_v: Array) -> Array:
        terms, out = self._terms(log_v), np.empty((self._n, self._m), self.dtype)
        for part, block in self._entries(terms, *self._normalizers(terms)):
            download(block, out[part])
        return out

    @_exclusive
    def strongest(self, log_v: Array, k: int) -> tuple[Array, Array]:
        terms = self._terms(log_v)
        columns, exponents = (self._select if k <= _MOST_SLOTS else self._sort)(terms, k)
        logs = exponents.to(torch.float64).mul_(_LOG2).add_((self._row_terms + terms.peak)[:, None])
        return download(columns), download(logs)

    @cached_property
    def _operands(self) -> Operands:
        return pack(self._layout, float(self._layout.unit / self._epsilon / _LOG2), self._gpu)

    @cached_property
    def _row_terms(self) -> torch.Tensor:
        return upload(self._layout.rows / -self._epsilon, float, self._gpu)

    def _terms(self, log_v: Array, bounds: Array | None = None) -> _Terms:
        terms = log_v - self._layout.columns / self._epsilon
        # Rounding is relative, so the terms are taken from their peak before they lose precision.
        peak = float(max(terms.max(), -1e300))
        values = np.full((terms.size // self._m, padded(self._m)), -np.inf, self.dtype)
        values[:, : self._m] = (terms - peak) / _LOG2
        edges = (0, self._n) if bounds is None else tuple(bounds.tolist())
        return _Terms(upload(values, self.dtype, self._gpu), peak, edges)

    def _row_sums(self, terms: _Terms) -> tuple[torch.Tensor, torch.Tensor]:
        runs, span = self._runs(terms, self._tile("row_sums").height), stretch(self._m, self._n)
        tops, sums = self._empty(self._parts(span), self._n), self._empty(self._parts(span), self._n)
        self._launch("row_sums", terms, runs, span, tops, sums)
        return tops, sums

    def _normalizers(self, terms: _Terms) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's top and weight."""
        tops, sums = self._row_sums(terms)
        rows.normalize[rows.grid(self._n)](tops, sums, *tops.shape, **FUSED)
        return tops[0], sums[0]

    def _update_rows(self, terms: _Terms, rule: RowRule, log_rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Fill `log_rows`, and return each row's top, weight and log mass."""
        log_a, log_masses = upload(rule.log_a, float, self._gpu), self._empty(self._n, dtype=torch.float64)
        tops, sums = self._row_sums(terms)
        arguments = self._row_terms, terms.peak, log_a, float(rule.damping), float(rule.ceiling), log_rows, log_masses
        rows.update[rows.grid(self._n)](tops, sums, *tops.shape, *arguments, **FUSED)
        return tops[0], sums[0], log_masses

    def _column_sums(self, terms: _Terms, tops: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, Runs]:
        runs = self._runs(terms, stretch(self._n, self._m))
        partial = self._empty(len(runs.table), self._m)
        self._launch("column_sums", terms, runs, self._tile("column_sums").width, tops, weights, partial)
        return partial, runs

    def _entries(
        self, terms: _Terms, tops: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """The shares, or else the exponents, a block of rows at a time."""
        tile = self._tile("entries")
        for part in blocks(self._n, _BLOCK_PAIRS // self._m):
            block = self._empty(part.stop - part.start, self._m)
            runs = self._runs(terms._replace(bounds=(part.start, part.stop)), tile.height)
            self._launch("entries", terms, runs, tile.width, tops, weights, part.start, block)
            yield part, block

    def _select(self, terms: _Terms, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The strongest columns and exponents, kept in registers."""
        # Every part has to fill its list anew, so the columns are cut only where few rows face very many.
        span = padded(self._m) if self._n >= 64 * BLOCK else max(stretch(self._m, self._n, k), 128 * BLOCK)
        shape = self._n, self._parts(span) * k
        columns, exponents = self._empty(*shape, dtype=torch.int32), self._empty(*shape)
        runs, slots = self._runs(terms, self._tile("strongest").height), 32 if k <= 32 else _MOST_SLOTS
        self._launch("strongest", terms, runs, span, int(k), columns, exponents, slots)
        if shape[1] == k:
            return columns, exponents
        exponents, places = _leading(exponents, k)
        return columns.gather(1, places), exponents

    def _sort(self, terms: _Terms, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The same for any k."""
        columns, exponents = self._empty(self._n, k, dtype=torch.int32), self._empty(self._n, k).fill_(-np.inf)
        for part, block in self._entries(terms):
            exponents[part, : self._m], columns[part, : self._m] = _leading(block, k)
        return columns.masked_fill_(exponents == -np.inf, -1), exponents

    def _launch(self, name: str, terms: _Terms, runs: Runs, span: int, *arguments: Any, layers: int = 1) -> None:
        """Run a pass, with a program for each run of rows, part of the columns and layer of the values."""
        layout, tile, n_runs = self._layout, self._tile(name), len(runs.table)
        equal = sum(bool(ban.equal) << place for place, ban in enumerate(layout.bans))
        factors = self._double, self._depth, self._chunks > 1
        variant = Variant.of(layout.form, *factors, len(layout.bans), equal, tile.height, tile.width)
        stride = self._m if layout.form == "matrix" else self._chunks
        common = self._operands, stride, terms.values, runs.table, n_runs, self._n, self._m, span
        launch = getattr(passes, name)[n_runs * self._parts(span), layers]
        launch(*common, *arguments, variant, num_stages=tile.stages, **FUSED)

    def _tile(self, name: str) -> _Tile:
        """The fastest shapes on an H100."""
        if self._double:
            return _Tile(32, 32, 2)
        if self._layout.form == "matrix":
            return _Tile(64, 32, 2)
        if name in ("average", "spread"):
            return _Tile(64, 64, 1)
        return _Tile(128 if name == "row_sums" else 64, 64, 3) if self._depth == 32 else _Tile(64, 64, 2)

    def _runs(self, terms: _Terms, length: int) -> Runs:
        return runs_of(terms.bounds, length, terms.values.shape[1] if len(terms.values) > 1 else 0, self._gpu)

    def _parts(self, span: int) -> int:
        return -(-self._m // span)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        own = torch.float64 if self._double else torch.float32
        return torch.empty(shape, dtype=dtype or own, device=self._gpu)
