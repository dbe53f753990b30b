"""What a matching is: any rule that couples two sets of cells."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from .._log import subject, warn
from ..ot import Coupling, SparseCost, SparseCoupling
from ..ot._kernel import Ban
from ..ot._types import Array
from ._batches import Batches


@dataclass(frozen=True)
class Pair:
    """Two sets of cells to match."""

    x: Array
    y: Array
    labels: tuple[Array, Array] | None = None
    """Known types on each side, with -1 for unknown. Different types must not be matched."""
    source: str = ""
    """The name of the batch in `x`."""
    ranks: tuple[Array, Array] | None = None
    """Where the cells of each side stand among their batch in the input, if each side is a whole batch."""
    features: tuple[Array, Array] | None = None
    """Where `x` and `y` are in different spaces, both sides' coordinates in any features that they share."""

    @classmethod
    def of(cls, batches: Batches, source: int, target: int) -> Pair:
        """Two whole batches."""
        known, own, other = batches.labels, batches.slices[source], batches.slices[target]
        labels = None if known is None else (known[own], known[other])
        ranks = batches.ranks(source), batches.ranks(target)
        features = None if batches.features is None else (batches.features[own], batches.features[other])
        return cls(batches.clouds[source], batches.clouds[target], labels, batches.names[source], ranks, features)

    @property
    def bans(self) -> tuple[Ban, ...]:
        """The labels, as forbidden pairs."""
        return () if self.labels is None else (Ban(*self.labels, equal=False),)


class Matching(ABC):
    """Couples two sets of cells. Call it on two arrays, or give it to a last step."""

    one_way: ClassVar[bool] = False
    """Whether the coupling serves only its sources, so that the targets need one of their own."""

    @property
    def needs_shared_space(self) -> bool:
        """Whether both sides must have the same features."""
        return True

    @property
    def needs_shared_features(self) -> bool:
        """Whether, with each side in its own space, it also reads `Pair.features`."""
        return False

    @abstractmethod
    def match(self, pair: Pair) -> Coupling:
        """The coupling of `pair.x` to `pair.y`."""

    def among(self, n_others: int) -> Matching:
        """The matching to use where each cell is matched in this many other batches."""
        return self

    def __call__(self, x: Array, y: Array) -> Coupling:
        """The coupling of the points `x` to the points `y`."""
        return self.match(Pair(x, y))


type MatchingLike = Matching | Callable[[Array, Array], Any]


def as_matching(matching: MatchingLike) -> Matching:
    """A matching, from a function of two arrays that returns a `Coupling` or a matrix of weights."""
    return matching if isinstance(matching, Matching) else _Function(matching)


@dataclass(frozen=True)
class _Function(Matching):
    function: Callable[[Array, Array], Any]

    def match(self, pair: Pair) -> Coupling:
        result = self.function(pair.x, pair.y)
        coupling = result if isinstance(result, Coupling) else SparseCoupling(sparse.csr_matrix(result))
        if coupling.shape != (len(pair.x), len(pair.y)):
            raise ValueError(f"The matching returned shape {coupling.shape} for {len(pair.x)} and {len(pair.y)} cells.")
        if not pair.bans:
            return coupling
        allowed = SparseCost(coupling.to_sparse()).banning(*pair.bans).matrix
        return SparseCoupling(allowed, convergence=coupling.convergence)


@contextmanager
def naming(source: str, target: str) -> Iterator[None]:
    """Make a solver's warnings say which batches it was matching."""
    token = subject.set(f"Matching {source!r} to {target!r}: ")
    try:
        yield
    finally:
        subject.reset(token)


def match_named(matching: Matching, named: tuple[tuple[str, str], Pair]) -> Coupling:
    """Match a pair, given with the names of its two batches."""
    with naming(*named[0]):
        return matching.match(named[1])


def matched_shares(masses: Array) -> Array:
    """Each cell's mass as a share, from 0 to 1, of what a well-matched cell of its batch has."""
    return np.minimum(masses / np.quantile(masses[masses > 0], 0.9), 1) if masses.any() else masses


def warn_of_unmatched(batches: Batches, links: sparse.csr_matrix) -> None:
    """Name the batches that nothing ties to the others."""
    linked = np.bincount(batches.codes[np.concatenate(links.nonzero())], minlength=len(batches.sizes)) > 0
    if not linked.all():
        names = ", ".join(sorted(repr(name) for name, ok in zip(batches.names, linked, strict=True) if not ok))
        warn(f"No cell of {names} has a match in another batch, so those cells stay apart.")
