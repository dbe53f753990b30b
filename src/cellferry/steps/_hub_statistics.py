"""Estimates of batch effects from what each batch sends to each hub. Arrays are batches × hubs (× dimensions)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..ot._types import Array

_TINY = np.float32(1e-12)


@dataclass(frozen=True)
class HubSummary:
    """The mass that each batch sends to each hub, where it comes from, and what an even mix would send."""

    masses: Array
    means: Array
    expected: Array

    @classmethod
    def of(cls, sums: Array, masses: Array, sizes: Array) -> Self:
        """From the mass-weighted sums of the cells' coordinates."""
        shares = (sizes / sizes.sum()).astype(np.float32)
        return cls(masses, sums / (masses[..., None] + _TINY), shares[:, None] * masses.sum(0))

    def of_batches(self, counted: Array) -> Self:
        """As if the other batches had sent nothing."""
        return replace(self, masses=self.masses * counted[:, None])

    def overlaps(self) -> Array:
        """How far each batch shares its hubs with others: 0 for not at all, 1 for an even mix."""
        sent = self.masses.sum(1) + _TINY
        own = (self.masses**2 / (self.masses.sum(0) + _TINY)).sum(1) / sent
        return np.minimum((1 - own) / (1 - sent / sent.sum() + _TINY), 1)

    def global_shifts(self, doubt: Array) -> Array:
        """One shift per batch, fitted to the hubs that it shares with others, so that composition cannot bias it."""
        precision = (self.masses * doubt / (self.masses + doubt + _TINY) + _TINY).astype(float)
        say = precision / precision.sum(0)
        consensus = np.einsum("bk,bkd->kd", say, self.means)
        pull = np.einsum("bk,bkd->bd", precision, self.means) - precision @ consensus
        # The ridge keeps a batch that shares next to nothing from being dragged onto the others.
        system = np.diag(precision.sum(1) + 0.01 * doubt.sum(1)) - precision @ say.T
        return np.linalg.solve(system, pull).astype(np.float32)

    def offsets(self, doubt: Array, shifts: Array | None = None) -> Array:
        """From the batches' consensus at each hub to each batch's mean, after `shifts`.

        `doubt` is the mass at which a batch's mean is half believed: a batch that barely reaches a hub is there
        by its outskirts, which say nothing of a batch effect.
        """
        means = self.means if shifts is None else self.means - shifts[:, None]
        belief = self.masses / (self.masses + doubt + _TINY)
        precision = belief * doubt + _TINY
        offsets = means - np.einsum("bk,bkd->kd", precision / precision.sum(0), means)
        offsets *= belief[..., None]
        return offsets

    def spreads(self, squared_norms: Array, doubt: Array) -> Array:
        """Each batch's radius around its own mean at each hub, shrunk toward the common one."""
        scatter = np.maximum(squared_norms - self.masses * np.einsum("bkd,bkd->bk", self.means, self.means), 0)
        common = scatter.sum(0) / (self.masses.sum(0) + _TINY)
        return np.sqrt((scatter + doubt * common) / (self.masses + doubt) + _TINY)
