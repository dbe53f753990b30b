"""Couplings between groups of cells, stored exactly and in linear memory.

All that belongs to a cell goes in obsm, so it follows the cell when rows are reordered. Each end of a plan takes a
run of columns there, and ends that have no cell in common share a run: a time course needs two, however long it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from ..ot import Coupling
from ..ot._packing import Packed, Side, pack, unpack
from ..ot._reordered import Reordered
from ..ot._types import Array
from .cells import Cells, Data, listed, lookup, name_of
from .results import Slots
from .source import in_memory

# A run of terms starts with the plan that the cell is in, from 1, and the cell's place in that plan.
_INDEX = 2


@dataclass(frozen=True)
class Plan:
    """A coupling, and the rows of the cells at its two ends, in the coupling's own order."""

    source: str
    target: str
    rows: Array
    columns: Array
    coupling: Coupling
    group: str = ""
    """Tells apart plans with the same ends, such as those of two conditions."""


def as_slots(plans: Sequence[Plan], slots: Slots, n_obs: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `write` takes: a part of the record, and entries of obsm. Rows are numbered as in `Cells`."""
    packs = [pack(plan.coupling) for plan in plans]
    ends = [cells for plan in plans for cells in (plan.rows, plan.columns)]
    sides = [side for packed in packs for side in (packed.sources, packed.targets)]
    lanes = _lanes(ends, n_obs)
    widths = np.array([[_INDEX + side.terms.shape[1], side.factors.shape[1]] for side in sides])
    starts = lanes[:, None] * widths.max(0)
    size = (lanes.max() + 1) * widths.max(0)
    terms = np.zeros((n_obs, size[0]))
    factors = np.zeros((n_obs, size[1]), np.result_type(*{side.factors.dtype for side in sides}))
    spans = np.stack([starts, starts + widths], axis=2)
    for end, (cells, side, (own_terms, own_factors)) in enumerate(zip(ends, sides, spans, strict=True)):
        terms[cells, slice(*own_terms)] = np.column_stack(
            [np.full(len(cells), end + 1), np.arange(len(cells)), side.terms]
        )
        factors[cells, slice(*own_factors)] = side.factors
    obsm = {slots.plan_terms: terms} | ({slots.plan_factors: factors} if size[1] else {})
    offsets = np.cumsum([0, *(0 if packed.entries is None else packed.entries.shape[1] for packed in packs)])
    if listed_entries := [
        (plan.rows, p.entries) for plan, p in zip(plans, packs, strict=True) if p.entries is not None
    ]:
        spread = [_selector(rows, n_obs) @ entries for rows, entries in listed_entries]
        obsm[slots.plan_entries] = sparse.hstack(spread, format="csr")
    headers = {
        str(place): packed.header
        | {"source": plan.source, "target": plan.target, "group": plan.group, "offset": offsets[place]}
        | {"shape": np.array(plan.coupling.shape), "spans": spans[2 * place : 2 * place + 2]}
        for place, (plan, packed) in enumerate(zip(plans, packs, strict=True))
    }
    digest = blake2b(terms.data)
    for packed in packs:
        digest.update(
            b"" if packed.entries is None else packed.entries.data.tobytes() + packed.entries.indices.tobytes()
        )
    return {"plans": headers, "fingerprint": digest.hexdigest()[:16]}, obsm


def _lanes(ends: list[Array], n_obs: int) -> Array:
    """For each set of cells, the first lane in which none of them is taken."""
    taken: list[Array] = []
    lanes = []
    for cells in ends:
        lane = next((place for place, used in enumerate(taken) if not used[cells].any()), len(taken))
        if lane == len(taken):
            taken.append(np.zeros(n_obs, bool))
        taken[lane][cells] = True
        lanes.append(lane)
    return np.array(lanes)


def known_as(value: Any, names: Sequence[str]) -> str:
    """The name by which a label is stored: its text or, for a number, the one name of equal value."""
    name = name_of(value)
    numbers = pd.to_numeric(pd.Series([name, *names]), errors="coerce").to_numpy()
    equal = {other for other, number in zip(names, numbers[1:], strict=True) if number == numbers[0]}
    if not equal and numbers[0] % 1:  # a float32 column hands out its 0.1 as 0.10000000149011612
        equal = set(np.array(names)[np.isclose(numbers[1:], numbers[0], rtol=1e-7, atol=0)].tolist())
    return equal.pop() if name not in names and len(equal) == 1 else name


def _selector(rows: Array, n_obs: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(rows)), (rows, np.arange(len(rows)))), (n_obs, len(rows)))


@dataclass(frozen=True)
class StoredPlans:
    """The plans of one result."""

    cells: Cells
    slots: Slots
    record: dict[str, Any]
    _read: dict[str, list[Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, data: Data, key: str) -> Self:
        """From the AnnData that holds the result, or from all of those that share it."""
        cells, slots = Cells.of(data), Slots.of(key)
        records = [slots.record(part) for part in cells.parts]
        if "plans" not in records[0]:
            raise KeyError(f"The result {slots.name!r}, of {records[0]['tool']}, holds no plans.")
        if len({record.get("fingerprint") for record in records}) > 1:
            raise ValueError(
                f"These objects hold different results under {slots.name!r}: one was used in a later call. "
                f"Run {records[0]['tool']} on them again, with a key_added for each pairing."
            )
        return cls(cells, slots, records[0])

    @property
    def pairs(self) -> pd.DataFrame:
        """A row for each plan, in the order stored, with its ends and how its solve went."""
        columns = ["source", "target", "group", "converged", "n_iter", "residual"]
        headers = [self.record["plans"][str(place)] for place in range(len(self.record["plans"]))]
        return pd.DataFrame([[header[name] for name in columns] for header in headers], columns=columns)

    def find(self, source: Any, target: Any, group: Any = "") -> Plan:
        """The plan between two ends, turned round if it was stored the other way."""
        names = list(self.pairs[["source", "target", "group"]].itertuples(index=False, name=None))
        ends = [end for name in names for end in name[:2]]
        source, target, group = known_as(source, ends), known_as(target, ends), known_as(group, [n[2] for n in names])
        if (source, target, group) in names:
            return self[names.index((source, target, group))]
        if (target, source, group) in names:
            plan = self[names.index((target, source, group))]
            return Plan(source, target, plan.columns, plan.rows, plan.coupling.T, group)
        wanted, *known = (f"{s} → {t}" + (f" in {g}" if g else "") for s, t, g in [(source, target, group), *names])
        raise KeyError(f"The result {self.slots.name!r} has no coupling {wanted!r}; it has {listed(known)}.")

    def __getitem__(self, place: int) -> Plan:
        """The plan in this row of `pairs`. Its rows and columns are ascending, so in the cells' present order."""
        header = self.record["plans"][str(place)]
        (rows, sources), (columns, targets) = (self._end(header, 2 * place + end) for end in (0, 1))
        entries = None
        if header["kind"] == "sparse":
            span = slice(header["offset"], header["offset"] + len(columns))
            entries = sparse.vstack([m[:, span] for m in self._obsm(self.slots.plan_entries)], format="csr")[rows]
        coupling = Reordered.of(
            unpack(Packed(header, sources, targets, entries)), np.argsort(rows), np.argsort(columns)
        )
        return Plan(header["source"], header["target"], np.sort(rows), np.sort(columns), coupling, header["group"])

    def _end(self, header: dict[str, Any], end: int) -> tuple[Array, Side]:
        """The cells at one end of a plan, in the plan's order, and their values."""
        (term_span, factor_span), size = header["spans"][end % 2], header["shape"][end % 2]
        owners, places = self._columns(self.slots.plan_terms, term_span[0], term_span[0] + _INDEX).T
        cells = np.flatnonzero(owners == end + 1)
        cells = cells[np.argsort(places[cells])]
        if not np.array_equal(places[cells], np.arange(size)):
            name = header["target" if end % 2 else "source"]
            raise ValueError(
                f"The result {self.slots.name!r} couples {size} cells of {name!r}, but {len(cells)} are here. Cells "
                f"may be reordered, not dropped or repeated: pass all of them, or run {self.record['tool']} again."
            )
        terms = self._columns(self.slots.plan_terms, term_span[0] + _INDEX, term_span[1])[cells]
        has_factors = factor_span[1] > factor_span[0]
        return cells, Side(terms, self._columns(self.slots.plan_factors, *factor_span)[cells] if has_factors else terms)

    def _columns(self, key: str, start: int, stop: int) -> Array:
        parts = [np.asarray(values[:, start:stop]) for values in self._obsm(key)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _obsm(self, key: str) -> list[Any]:
        """Read once, since it may be lazy."""
        if key not in self._read:
            self._read[key] = [in_memory(lookup(part.obsm, key, "obsm")) for part in self.cells.parts]
        return self._read[key]
