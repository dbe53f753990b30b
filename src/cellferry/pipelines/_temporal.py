"""Couplings along a time course."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np
from anndata import AnnData
from scipy.special import logsumexp

from .._anndata.cells import Cells, Design
from .._anndata.course import TEMPORAL, one_adata
from .._anndata.plans import Plan, as_slots
from .._anndata.priors import Forbidden, clone_ban, label_bans, log_growth_rates, structure_reader
from .._anndata.results import Slots, require_writable, write
from .._anndata.space import Representation
from .._anndata.spans import Pairs, Span, as_pairs, spans_of
from .._anndata.times import Times
from .._log import warn
from .._workers import solve_each
from ..ot._reordered import inverse
from ..ot._solve import Rho
from ..ot._types import Array, Device
from ..steps._temporal import Interval, Scale, TemporalTransport
from ._params import params_of

_TOOL = "TemporalCoupling"
_FEWEST_EFFECTIVE = 0.05


@dataclass(kw_only=True)
class TemporalCoupling:
    """Couples the cells of each time to those of the next. The options are those of `cellferry.tl.temporal_coupling`.

    >>> TemporalCoupling(growth_key="growth_rate").fit(adata, "day").plans_
    """

    default_key: ClassVar[str] = TEMPORAL

    pairs: Pairs | None = None
    condition_key: str | None = None
    shared_until: Any = None
    growth_key: str | None = None
    growth_iters: int = TemporalTransport.growth_iters
    label_key: str | None = None
    forbidden: Forbidden | None = None
    clone_key: str | None = None
    barcode_key: str | None = None
    spatial_key: str | None = None
    alpha: float = TemporalTransport.alpha
    use_rep: str | None = None
    layer: str | None = None
    mask_var: str | Array | None = None
    n_pcs: int | None = None
    epsilon: float = TemporalTransport.epsilon
    rho: Rho = TemporalTransport.rho
    floor: float = TemporalTransport.floor
    emphasis: float = TemporalTransport.emphasis
    scale: Scale = TemporalTransport.scale
    tol: float = TemporalTransport.tol
    max_iter: int | None = None
    key_added: str | None = None
    device: Device = "cpu"
    plans_: list[Plan] = field(default_factory=list, init=False, repr=False, compare=False)
    """After `fit`, each pair's times, condition, rows of `adata` and coupling."""

    def fit(self, adata: AnnData, time_key: str) -> Self:
        """Solve every pair of times, and write the result into `adata`."""
        cells, slots = one_adata(adata), Slots.of(self.default_key if self.key_added is None else self.key_added)
        require_writable(cells, slots, _TOOL)
        if (learned := f"{slots.name}_growth") == self.growth_key:
            raise ValueError(f"The result would overwrite its own input, obs[{learned!r}]. Pass another key_added.")
        times, codes = Times.read(cells, time_key)
        spans = self.spans(cells, times, codes)
        plans = self.solve(times, spans, self.intervals(cells, times, spans, self._reader(cells)))
        record, obsm = as_slots(plans, slots, len(cells))
        record |= {"params": self._params() | {"time_key": time_key}, "times": times.to_uns()}
        rates = self._learned_rates(cells, times, spans, plans)
        write(cells, slots, _TOOL, record, obs={learned: rates}, obsm=obsm)
        self.plans_ = plans
        return self

    def spans(self, cells: Cells, times: Times, codes: Array) -> list[Span]:
        """The pairs to solve."""
        return spans_of(cells, times, codes, self.pairs, self.condition_key, self.shared_until)

    def intervals(
        self, cells: Cells, times: Times, spans: list[Span], read: Callable[[Array], Array]
    ) -> list[Interval]:
        """Each pair as arrays. `read` gives the coordinates of some rows."""
        adata = cells.parts[0]
        log_rates = log_growth_rates(adata, self.growth_key, spans)
        bans = label_bans(adata, self.label_key, self.forbidden)
        structure = structure_reader(adata, self.spatial_key, self.barcode_key)
        clones = None if self.clone_key is None else Design.of(cells, None, self.clone_key).labels
        intervals = []
        for span in spans:
            rows, columns = span.rows, span.columns
            name = f"Time {times.names[span.source]} → {times.names[span.target]}"
            name += f" in {span.condition}" if span.condition else ""
            log_growth = log_rates[rows] * (times.values[span.target] - times.values[span.source])
            if np.exp(2 * logsumexp(log_growth) - logsumexp(2 * log_growth)) < _FEWEST_EFFECTIVE * len(rows):
                warn(f"{name}: the growth prior gives a few cells most of the mass. Are its rates per unit of time?")
            own = [ban.take(rows, columns) for ban in bans] + ([] if clones is None else [clone_ban(clones, span)])
            x, y = np.split(read(np.concatenate([rows, columns])), [len(rows)])
            structures = None if structure is None else (structure(rows), structure(columns))
            intervals.append(Interval(name, x, y, log_growth, tuple(own), structures))
        return intervals

    def solve(self, times: Times, spans: list[Span], intervals: list[Interval]) -> list[Plan]:
        """The plans, with nothing written."""
        step = TemporalTransport(**{option.name: getattr(self, option.name) for option in fields(TemporalTransport)})
        plans = []
        for span, interval, solved in zip(spans, intervals, solve_each(step.couple, intervals, "Times"), strict=True):
            stranded = [np.count_nonzero(masses == 0) for masses in solved.marginals]
            if any(stranded):
                warn(f"{interval.name}: {stranded[0]} earlier and {stranded[1]} later cells have no possible partner.")
            ends = span.rows[inverse(solved.rows)], span.columns[inverse(solved.columns)]
            plans.append(Plan(times.names[span.source], times.names[span.target], *ends, solved.plan, span.condition))
        return plans

    @property
    def representation(self) -> Representation:
        """Where the coordinates come from."""
        return Representation(self.use_rep, self.layer, self.mask_var, self.n_pcs)

    def _learned_rates(self, cells: Cells, times: Times, spans: list[Span], plans: list[Plan]) -> Array:
        """A cell that starts several pairs gets its rate in the shortest, averaged over the conditions."""
        sums, counts = np.zeros((2, len(cells)))
        log_priors = log_growth_rates(cells.parts[0], self.growth_key, spans)
        by_length = sorted(zip(spans, plans, strict=True), key=lambda both: -both[0].target)
        for span, plan in {(span.condition, span.source): (span, plan) for span, plan in by_length}.values():
            duration, sent = times.values[span.target] - times.values[span.source], plan.coupling.marginals[0]
            with np.errstate(divide="ignore", over="ignore"):
                total = logsumexp(duration * log_priors[span.rows])
                sums[plan.rows] += np.exp((np.log(sent / sent.sum()) + total) / duration)
            counts[plan.rows] += 1
        return sums / np.where(counts > 0, counts, np.nan)

    def _reader(self, cells: Cells) -> Callable[[Array], Array]:
        if self.use_rep is not None:
            return self.representation.fit(cells, np.zeros(len(cells), int))[1].__getitem__

        def own_pcs(rows: Array) -> Array:
            ascending = np.sort(rows)
            part = cells if len(rows) == len(cells) else Cells.of(cells.parts[0][ascending])
            return self.representation.fit(part, np.zeros(len(rows), int))[1][np.searchsorted(ascending, rows)]

        return own_pcs

    def _params(self) -> dict[str, Any]:
        params = params_of(self)
        for name in ("pairs", "forbidden"):
            if name in params:
                params[name] = np.array(as_pairs(getattr(self, name), name), str).astype(object)
        return params
