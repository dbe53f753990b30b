"""Maps cells onto each section of a tissue."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._settings import settings
from ..._workers import solve_each
from ...ot import Convergence, SparseCoupling, landmark_mds, nearest_neighbors, neighbor_graph
from ...ot._checks import require_count, require_positive
from ...ot._geodesic import N_NEIGHBORS
from ...ot._reordered import inverse
from ...ot._solve import Rho, as_rhos
from ...ot._threads import serial_blas
from ...ot._types import Array, Device, Seed
from .._batches import canonical_order
from .._representation import dense
from .features import Denoised, as_features, tamed
from .layout import Layout
from .partners import SectionPlan, extend
from .places import without_strays
from .presence import Kinds
from .profiles import Profiles, agreement
from .section import Section, best_fit

_SAMPLE = 1500
_STATE_DIMS, _GEODESIC_DIMS, _GUIDES = 10, 5, 3
_RHO_RANGE = 0.1, 2
_BYTES_PER_PAIR = 100
_DE_NOVO = 1 / 3  # the alpha from which the genes only orient a layout: that of two markers


class Tissue(NamedTuple):
    """The spots: where they are, which section each is in, and how many cells it holds, if that is known."""

    coordinates: Array
    sections: list[Array]
    density: Array | None = None
    wanted: Array | None = None
    """A mask of the spots to map onto, if not all. The others only help to denoise them."""


class SectionMap(NamedTuple):
    """One section's plan, from all cells to its `spots`, and how it was found."""

    spots: Array
    plan: SectionPlan
    alpha: float
    epsilon: float
    loss: float
    agreement: float
    rival_gap: float
    layout: Layout
    convergence: Convergence


class _Job(NamedTuple):
    section: Section
    spots: Array
    sampled: tuple[Array, Array]
    sampled_genes: tuple[Array, Array]
    kinds: Kinds
    n_partners: int


@dataclass(frozen=True)
class Mapper:
    """Fused, unbalanced Gromov-Wasserstein transport from cells to spots. The options are those of `spatial_map`."""

    alpha: float | None = None
    epsilon: float | None = None
    rho: Rho | Literal["auto"] = "auto"
    n_partners: int = 64
    rng: Seed = 0
    device: Device = "cpu"

    def __post_init__(self) -> None:
        require_count(self.n_partners, "n_partners")
        if self.epsilon is not None:
            require_positive(self.epsilon, "epsilon")
        if self.alpha is not None and not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}.")
        if self.rho != "auto":
            as_rhos(self.rho)

    def require_room(self, n_cells: int, sections: list[Array]) -> None:
        """Refuse, before any work, a plan that would not fit."""
        pairs = [min(self.n_partners * (n_cells + len(spots)), n_cells * len(spots)) for spots in sections]
        needed = _BYTES_PER_PAIR * max(pairs) + _BYTES_PER_PAIR / 3 * (sum(pairs) - max(pairs))
        settings.require_memory(needed, f"A plan with {self.n_partners} partners a point", "Lower n_partners")

    def map(
        self, shared: tuple[Any, Any], context: Array, tissue: Tissue, states: Array | None = None
    ) -> list[SectionMap]:
        """`shared` holds both sides' values of the shared genes, and `context` what else is known of the cells.

        `states` gives the cells' geometry; by default both together do.
        """
        rng = np.random.default_rng(self.rng)
        with serial_blas():
            (own, other), context = as_features(*shared), tamed(context)
            varies = [np.ptp(own, axis=0) * np.ptp(other[spots], axis=0) > 0 for spots in tissue.sections]
            if own.shape[1] and not np.any(varies, axis=1).all():
                raise ValueError("None of the shared genes varies both among the cells and within every section.")
            n_features, cells = own.shape[1], Denoised.of(own, context)
            states = _leading(np.hstack([own, context])) if states is None else tamed(states)
            # Every draw and tie follows the cells' values, and not the order of the rows.
            order = canonical_order(np.hstack([own, context]))
            cells, states = cells.take(order), states[order]
            rows = np.sort(rng.permutation(len(order))[:_SAMPLE])
            geodesics, kinds = _geodesics(states, rows, self.device), Kinds.of(states, self.device)
            alpha = 1 / (1 + n_features) if self.alpha is None else self.alpha
            rho = self._rho(alpha, tissue.density is not None)
            options, jobs, seed = (alpha, self.epsilon, rho, self.device), [], rng.integers(2**32)
            density = np.ones(len(other)) if tissue.density is None else tissue.density
            for spots in tissue.sections:
                spots = spots[np.lexsort((*other[spots, :3].T, *tissue.coordinates[spots].T))]
                kept = np.arange(len(spots)) if tissue.wanted is None else np.flatnonzero(tissue.wanted[spots])
                xy = without_strays(tissue.coordinates[spots])
                denoised, spots = Denoised.of_spots(other[spots], xy, kept), spots[kept]
                section = Section(cells, denoised, geodesics, xy[kept], density[spots], *options)
                columns = np.sort(np.random.default_rng(seed).permutation(np.flatnonzero(density[spots]))[:_SAMPLE])
                genes = dense(shared[0][order[rows]]), dense(shared[1][spots[columns]])
                jobs.append(_Job(section, spots, (rows, columns), genes, kinds, self.n_partners))
            maps = solve_each(_map_section, jobs, "Sections")
        return [_reordered(one, inverse(order)) for one in maps]

    def _rho(self, alpha: float, has_density: bool) -> Rho:
        """It rises with alpha, since a shape can only be matched whole."""
        if self.rho != "auto":
            return self.rho
        rho = float(np.clip(2 * alpha / max(1 - alpha, 0.5), *_RHO_RANGE))
        return rho, None if has_density else rho


def _map_section(job: _Job) -> SectionMap:
    with serial_blas():
        sample, states = job.section.take(*job.sampled), job.kinds.points[job.sampled[0]]
        fit, gap = best_fit(sample, Profiles.of(*job.sampled_genes, states))
        alike = agreement(*job.sampled_genes)
        layout = Layout()
        if sample.alpha >= _DE_NOVO:
            layout = Layout.of(states, fit.plan.barycenters(sample.coordinates))
        plan = extend(job.section, fit, job.sampled, job.kinds, job.n_partners)
    return SectionMap(job.spots, plan, sample.alpha, fit.epsilon, fit.loss, alike, gap, layout, fit.convergence)


def _reordered(found: SectionMap, rows: Array) -> SectionMap:
    coupling, cells_matched, spots_matched = found.plan
    coupling = SparseCoupling(coupling.matrix[rows], convergence=coupling.convergence)
    return found._replace(plan=SectionPlan(coupling, cells_matched[rows], spots_matched))


def _leading(points: Array) -> Array:
    centred = points - points.mean(0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :_STATE_DIMS]


def _geodesics(states: Array, rows: Array, device: Device) -> Array:
    """Coordinates whose distances are the paths through a sample's neighbour graph; other cells follow it."""
    graph = neighbor_graph(states[rows], n_neighbors=min(N_NEIGHBORS, len(rows) - 1), device=device)
    embedded = landmark_mds(graph, n_components=_GEODESIC_DIMS)
    points = embedded[nearest_neighbors(states, states[rows], k=_GUIDES, device=device)[0]].mean(1)
    points[rows] = embedded
    return points
