"""A stored time course, and the chaining of its plans on which every analysis is written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from ..ot._types import Array
from ..steps._tables import indicator
from .cells import Cells, as_series, listed, lookup
from .groups import Groups
from .plans import Plan, StoredPlans, known_as
from .times import Times

TEMPORAL = "temporal"
"""The default key."""


def one_adata(adata: Any) -> Cells:
    """The cells of a time course."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"A time course is one AnnData, not a {type(adata).__name__}. Join several by anndata.concat.")
    return Cells.of(adata)


def labels_of(adata: AnnData, key: str) -> pd.Categorical:
    """A column of obs as text, in the order of its categories, with "NA" where it is missing."""
    groups = Groups.of(as_series(lookup(adata.obs, key, "obs")), adata.n_obs, f"obs[{key!r}]").completed()
    return pd.Categorical.from_codes(groups.codes, groups.names)


@dataclass(frozen=True)
class Track:
    """The plans of one condition. Each counts as having a unit of mass for each of its earlier cells."""

    condition: str
    stored: StoredPlans
    places: dict[tuple[int, int], int]
    """For each pair of times, which stored plan joins them."""
    _loaded: dict[tuple[int, int], Plan] = field(default_factory=dict)

    def plan(self, pair: tuple[int, int]) -> Plan:
        """The plan between two times."""
        if pair not in self._loaded:
            self._loaded[pair] = self.stored[self.places[pair]]
        return self._loaded[pair]

    @property
    def times(self) -> list[int]:
        """Those that a plan joins."""
        return sorted({time for pair in self.places for time in pair})

    def rows(self, time: int) -> Array:
        """The cells at a time."""
        pair = next(pair for pair in self.places if time in pair)
        return self.plan(pair).rows if time == pair[0] else self.plan(pair).columns

    def routes(self, start: int, forward: bool) -> dict[int, int]:
        """The times that can be reached, each with the one before it on a route of the fewest plans."""
        steps, before, queue = [pair if forward else pair[::-1] for pair in sorted(self.places)], {}, [start]
        for time in queue:
            for following in (end for origin, end in steps if origin == time and end not in before):
                before[following] = time
                queue.append(following)
        return before

    def step(self, values: Array, origin: int, end: int) -> Array:
        """Push or pull values through one plan."""
        coupling = self.plan((min(origin, end), max(origin, end))).coupling
        moved = coupling.push(values) if origin < end else coupling.pull(values)
        moved *= coupling.shape[0] / coupling.marginals[0].sum()
        return moved

    def spread(self, values: Array, start: int, forward: bool) -> Iterator[tuple[int, Array]]:
        """Values of the cells at one time, carried to every later time or every earlier one."""
        carried = {start: values}
        for time, before in self.routes(start, forward).items():
            carried[time] = self.step(carried[before], before, time)
            yield time, carried[time]

    def route(self, source: int, target: int) -> list[int]:
        """The times from one to a later one."""
        before, route = self.routes(target, forward=False), [source]
        while route[-1] in before:
            route.append(before[route[-1]])
        return route

    def masses(self, labels: pd.Categorical, source: int, target: int) -> Array:
        """The mass from each cell at one time to each label at a later one."""
        values = indicator(labels.codes[self.rows(target)], len(labels.categories))
        for later, earlier in pairwise(self.route(source, target)[::-1]):
            values = self.step(values, later, earlier)
        return values


@dataclass(frozen=True)
class Course:
    """The result of `temporal_coupling`, for one condition or all."""

    adata: AnnData
    times: Times
    tracks: list[Track]
    params: dict[str, Any]

    @classmethod
    def of(cls, adata: AnnData, key: str, condition: Any = None) -> Self:
        """Read it back."""
        one_adata(adata)
        stored = StoredPlans.of(adata, key)
        if "times" not in stored.record:
            raise KeyError(f"{key!r} holds a result of {stored.record['tool']}, not of temporal_coupling.")
        times, tracks = Times.from_uns(stored.record["times"]), dict[str, Track]()
        for place, pair in enumerate(stored.pairs.itertuples()):
            track = tracks.setdefault(pair.group, Track(pair.group, stored, {}))
            track.places[times.names.index(pair.source), times.names.index(pair.target)] = place
        if condition is not None:
            if (name := known_as(condition, list(tracks))) not in tracks:
                raise KeyError(
                    f"The result {key!r} has no condition {name!r}; it has {listed(filter(None, tracks))}. "
                    "Conditions come from the condition_key of temporal_coupling."
                )
            tracks = {name: tracks[name]}
        return cls(adata, times, list(tracks.values()), stored.record["params"])

    @property
    def codes(self) -> Array:
        """Each cell's time; -1 outside these plans."""
        codes = np.full(self.adata.n_obs, -1)
        for track in self.tracks:
            for time in track.times:
                codes[track.rows(time)] = time
        return codes

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The times that a plan joins, in any condition."""
        return sorted({pair for track in self.tracks for pair in track.places})

    def span(self, source: Any, target: Any) -> tuple[int, int]:
        """Two times that the user names; by default the first and the last."""
        first, last = self.pairs[0][0], max(pair[1] for pair in self.pairs)
        start = first if source is None else self.times.index(source)
        return start, last if target is None else self.times.index(target)

    def at(self, time: int) -> list[Track]:
        """The conditions that have a time."""
        if not (tracks := [track for track in self.tracks if time in track.times]):
            raise ValueError(f"No plan starts or ends at time {self.times.names[time]!r}.")
        return tracks

    def between(self, source: int, target: int) -> list[Track]:
        """The conditions whose plans lead from one time to the other."""
        names = self.times.names[source], self.times.names[target]
        if source >= target:
            raise ValueError(f"The source time, {names[0]!r}, must be earlier than the target time, {names[1]!r}.")
        if not (tracks := [track for track in self.tracks if target in track.routes(source, forward=True)]):
            raise ValueError(f"No chain of the stored plans leads from time {names[0]!r} to {names[1]!r}.")
        return tracks

    def carried(self, values: Array, start: int, forward: bool) -> Array:
        """The values of the cells at one time, carried to every later time or every earlier one; NaN elsewhere.

        A cell that several conditions share gets the sum of what each gives it.
        """
        sums, reached = np.zeros(values.shape), np.zeros(len(values), bool)
        for track in self.at(start):
            own = values[track.rows(start)]
            for time, moved in chain([(start, own)], track.spread(own, start, forward)):
                sums[track.rows(time)] += moved
                reached[track.rows(time)] = True
        sums[~reached] = np.nan
        return sums

    def select(self, group: Any, label_key: str | None, time: Any) -> tuple[int, Array]:
        """The time of the cells that the user names, and their mask."""
        chosen, codes = self._mask(group, label_key), self.codes
        found = np.unique(codes[chosen & (codes >= 0)])
        place = None if time is None else self.times.index(time)
        where = listed(self.times.names[time] for time in found)
        if not len(found) or (place is not None and place not in found):
            at = "" if place is None else f" at time {self.times.names[place]!r}"
            raise ValueError(f"The group has no coupled cells{at}. The times at which it has some: {where}.")
        if place is None and len(found) > 1:
            raise ValueError(f"The group has cells at several times: {where}. Choose one with time=.")
        place = int(found[0]) if place is None else place
        return place, chosen & (codes == place)

    def _mask(self, group: Any, label_key: str | None) -> Array:
        names, given = self.adata.obs_names, np.atleast_1d(list(group) if isinstance(group, set) else group)
        if label_key is None and given.dtype == bool:
            if given.shape != names.shape:
                raise ValueError(f"A mask needs a value for each of the {len(names)} cells, not shape {given.shape}.")
            if not isinstance(group, pd.Series) or group.index.equals(names) or not names.isin(group.index).all():
                return given
            return group[names].to_numpy(bool)
        if label_key is None:
            values, known, what = names, names, "obs_names (for a label, pass label_key)"
            wanted = pd.Index(given.astype(str))
        else:
            values = labels_of(self.adata, label_key)
            known, what = values.categories, f"obs[{label_key!r}], which has {listed(values.categories)}"
            wanted = pd.Index([known_as(label, list(known)) for label in given])
        if len(unknown := wanted[~wanted.isin(known)]):
            raise KeyError(f"{listed(unknown)} not found in {what}.")
        return np.asarray(values.isin(wanted))
