"""Couplings along a time course."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import logsumexp

from .._anndata.cells import Cells, Design, as_keys, listed, lookup
from .._anndata.coordinates import read_coordinates
from .._anndata.course import TEMPORAL, labels_of, one_adata
from .._anndata.plans import Plan, as_slots, known_as
from .._anndata.results import Slots, require_writable, write
from .._anndata.source import in_memory
from .._anndata.space import Representation
from .._anndata.times import Times
from .._log import info, warn
from .._workers import solve_each
from ..ot._kernel import Ban
from ..ot._reordered import inverse
from ..ot._solve import Rho
from ..ot._types import Array, Device
from ..steps._representation import dense
from ..steps._temporal import Interval, Scale, TemporalTransport, barcode_points
from ._base import _storable

Pairs: TypeAlias = Sequence[tuple[Any, Any]]
Forbidden: TypeAlias = Pairs | Mapping[Any, Any]
_TOOL = "TemporalCoupling"
_FEWEST_EFFECTIVE = 0.05


@dataclass(frozen=True)
class Span:
    """Two times in one condition, and their cells."""

    source: int
    target: int
    condition: str
    rows: Array
    columns: Array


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
        chosen = None if self.pairs is None else self._chosen_pairs(times)
        spans = []
        for condition, rows in self._conditions(cells, times, codes).items():
            own = codes[rows]
            present = np.flatnonzero(np.bincount(own)).tolist()
            pairs = list(pairwise(present)) if chosen is None else [pair for pair in chosen if {*pair} <= {*present}]
            if not pairs:
                raise ValueError(
                    f"The condition {condition!r} has no pair of times to couple: its cells are at "
                    f"{listed(times.names[time] for time in present)}. Drop it, or if all conditions start from those "
                    "cells, pass their last time as shared_until."
                )
            spans += [Span(s, t, condition, rows[own == s], rows[own == t]) for s, t in pairs]
        if unused := set(chosen or ()) - {(span.source, span.target) for span in spans}:
            raise ValueError(f"No condition has cells at both {listed(times.names[time] for time in min(unused))}.")
        return spans

    def intervals(
        self, cells: Cells, times: Times, spans: list[Span], read: Callable[[Array], Array]
    ) -> list[Interval]:
        """Each pair as arrays. `read` gives the coordinates of some rows."""
        adata, log_rates = cells.parts[0], self._log_rates(cells, spans)
        bans, structure = self._bans(adata), self._structure(adata)
        clones = None if self.clone_key is None else Design.of(cells, None, self.clone_key).labels
        intervals = []
        for span in spans:
            rows, columns = span.rows, span.columns
            name = f"Time {times.names[span.source]} → {times.names[span.target]}"
            name += f" in {span.condition}" if span.condition else ""
            log_growth = log_rates[rows] * (times.values[span.target] - times.values[span.source])
            if np.exp(2 * logsumexp(log_growth) - logsumexp(2 * log_growth)) < _FEWEST_EFFECTIVE * len(rows):
                warn(f"{name}: the growth prior gives a few cells most of the mass. Are its rates per unit of time?")
            own = [ban.take(rows, columns) for ban in bans] + ([] if clones is None else [_clone_ban(clones, span)])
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

    def _conditions(self, cells: Cells, times: Times, codes: Array) -> dict[str, Array]:
        """Each condition's rows, with those of the times that all share."""
        if self.condition_key is None:
            if self.shared_until is not None:
                raise ValueError("shared_until is the last time that all conditions share, so it needs condition_key.")
            return {"": np.arange(len(cells))}
        groups, names = cells.column(self.condition_key)
        if self.shared_until is not None:
            shared = codes <= times.index(self.shared_until)
        else:  # a first time with a label of its own, or none, is the start of the conditions that all follow it
            first = codes == 0
            is_apart = np.array_equal(groups == groups[first][0], first)
            shared = first & (is_apart and np.isin(groups[~first], groups[codes == 1]).all())
        if shared.all():
            raise ValueError(f"shared_until must be earlier than the last time, {times.names[-1]!r}.")
        if missing := np.count_nonzero(groups[~shared] < 0):
            raise ValueError(
                f"obs[{self.condition_key!r}] is missing (NaN) for {missing} cells. Label them or drop them, or if "
                "all conditions start from them, pass their last time as shared_until."
            )
        own = {names[group]: np.flatnonzero(shared | (groups == group)) for group in np.unique(groups[~shared])}
        if late := [name for name, rows in own.items() if codes[rows].min() > 0]:
            info(f"{listed(late)} start after the first time. If they branch from its cells, pass shared_until.")
        return dict(sorted(own.items()))

    def _learned_rates(self, cells: Cells, times: Times, spans: list[Span], plans: list[Plan]) -> Array:
        """A cell that starts several pairs gets its rate in the shortest, averaged over the conditions."""
        sums, counts, log_priors = np.zeros(len(cells)), np.zeros(len(cells)), self._log_rates(cells, spans)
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

    def _chosen_pairs(self, times: Times) -> list[tuple[int, int]]:
        pairs = sorted({(times.index(s), times.index(t)) for s, t in _as_pairs(self.pairs, "pairs")})
        if not pairs or any(source >= target for source, target in pairs):
            raise ValueError(f"pairs must list (earlier, later) times, but is {self.pairs!r}.")
        return pairs

    def _log_rates(self, cells: Cells, spans: list[Span]) -> Array:
        log_rates = np.zeros(len(cells))
        if self.growth_key is not None:
            column = pd.Series(np.asarray(lookup(cells.parts[0].obs, self.growth_key, "obs")))
            rows = np.unique(np.concatenate([span.rows for span in spans]))
            rates = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)[rows]
            if bad := np.count_nonzero(~(np.isfinite(rates) & (rates > 0))):
                raise ValueError(
                    f"obs[{self.growth_key!r}] must be a positive factor per unit of time (1 for no growth), "
                    f"but is not for {bad} cells."
                )
            log_rates[rows] = np.log(rates)
        return log_rates

    def _bans(self, adata: AnnData) -> list[Ban]:
        """One for each source label, over all the cells."""
        if (self.label_key is None) != (self.forbidden is None):
            raise ValueError("forbidden lists transitions between the labels in label_key, so pass both or neither.")
        if self.label_key is None:
            return []
        labels = labels_of(adata, self.label_key)
        names, barred = list(labels.categories), dict[str, list[str]]()
        for pair in _as_pairs(self.forbidden, "forbidden"):
            source, target = known = [known_as(label, names) for label in pair]
            if unknown := set(known) - set(names):
                raise KeyError(f"{listed(unknown)} not found in obs[{self.label_key!r}], which has {listed(names)}.")
            barred.setdefault(source, []).append(target)
        return [Ban((labels == s) - 1, labels.isin(targets) - 1, equal=True) for s, targets in barred.items()]

    def _structure(self, adata: AnnData) -> Callable[[Array], Array] | None:
        """What gives the points of the fused term for the cells of one time."""
        readers: list[Callable[[Array], Array]] = []
        if self.spatial_key is not None:
            readers.append(read_coordinates(adata, self.spatial_key).__getitem__)
        if self.barcode_key is not None:
            barcodes = in_memory(lookup(adata.obsm, self.barcode_key, "obsm"))
            readers.append(lambda rows: barcode_points(dense(barcodes[rows]).reshape(len(rows), -1)))
        if not readers:
            return None
        return lambda rows: np.hstack([_unit_spread(reader(rows)) for reader in readers])

    def _params(self) -> dict[str, Any]:
        given = {option.name: getattr(self, option.name) for option in fields(self) if option.init}
        params = {name: _storable(value) for name, value in given.items() if value is not None}
        for name in ("pairs", "forbidden"):
            if given[name] is not None:
                params[name] = np.array(_as_pairs(given[name], name), str).astype(object)
        return params


def _as_pairs(given: Any, name: str) -> list[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        return [(source, target) for source, targets in given.items() for target in as_keys(targets)]
    if not all(isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2 for pair in given):
        raise ValueError(f"{name} must be a list of pairs, such as [(source, target)], not {given!r}.")
    return [tuple(pair) for pair in given]


def _clone_ban(clones: Array, span: Span) -> Ban:
    """A clone that was sampled at only one of the times says nothing, so its cells stay free."""
    earlier, later = clones[span.rows], clones[span.columns]
    return Ban(
        np.where(np.isin(earlier, later), earlier, -1), np.where(np.isin(later, earlier), later, -1), equal=False
    )


def _unit_spread(points: Array) -> Array:
    return (points - points.mean(0, dtype=float)) / (np.sqrt(points.var(0, dtype=float).sum()) or 1)
