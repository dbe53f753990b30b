"""The fused, perhaps unbalanced Gromov-Wasserstein barycenter of several samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse

from ..._log import progress, warn
from .._checks import as_points, as_weights, require_count, require_positive
from .._coupling import Convergence, safe_inverse
from .._solve import TOL
from .._sparse_cost import SparseCost, with_data
from .._threads import blocks, run_all, serial_blas
from .._types import Array, Device, Seed
from .coupling import GromovCoupling
from .geometry import FactoredGeometry, Geometry, GeometryMetric, MatrixGeometry, as_geometry
from .solve import solve_gromov

_UNSUPPORTED_BELOW = 0.01
_MOST_FACTORS = 60


@dataclass(frozen=True)
class GromovBarycenter:
    """A set of points that is as close as it can be to every sample."""

    features: Array
    """Points × features."""
    geometry: Geometry
    """In the samples' units, if it was learned."""
    couplings: tuple[GromovCoupling, ...]
    """From each sample to the barycenter."""
    support: Array
    """The mass that each point receives, over its weight. Near 0, no sample has such a point."""
    losses: tuple[float, ...]
    """The weighted mean of the samples' losses in each round."""
    convergence: Convergence


def gromov_barycenter(
    geometries: Sequence[ArrayLike | Geometry],
    features: Sequence[ArrayLike],
    *,
    weights: ArrayLike | None = None,
    sample_weights: Sequence[ArrayLike | None] | None = None,
    metric: GeometryMetric = "sqeuclidean",
    template: tuple[ArrayLike | Geometry, ArrayLike] | None = None,
    n_points: int | None = None,
    learn_geometry: bool = False,
    supports: Sequence[Any] | None = None,
    init: Sequence[Any] | None = None,
    tol: float = TOL,
    max_iter: int = 200,
    rng: Seed = 0,
    device: Device = "cpu",
    **options: Any,
) -> GromovBarycenter:
    """Alternate between coupling every sample to the barycenter and averaging what its points receive.

    Parameters
    ----------
    geometries, features
        Each sample's geometry, as `x` in `solve_gromov`, and its points × features.
    weights
        Each sample's share in the barycenter; equal by default.
    sample_weights
        Each sample's weights of its points, as `a` in `solve_gromov`.
    template
        The geometry and features to start from. By default those of the first sample.
    n_points
        Keep only this many points of the template, at random.
    learn_geometry
        Also average the geometry. Otherwise it stays the template's.
    supports
        For each sample, a sparse matrix of its points × the barycenter's, whose stored entries are the only pairs
        that may be matched. Time and memory are then linear in those pairs.
    init
        For each sample, a coupling or matrix to start from, in place of a search.
    tol, max_iter
        Stop when a round changes the mean loss by less than `tol` / 10 of the mean cost, or warn after `max_iter`.
        With `supports`, which rule out most of that cost, it is `tol` of the loss itself.
    metric, rng, device, options
        As in `solve_gromov`. Units are normalised once, and not anew in each round.
    """
    sample_weights = [None] * len(features) if sample_weights is None else sample_weights
    if not 0 < len(geometries) == len(features) == len(sample_weights):
        raise ValueError("geometries, features and any sample_weights must each have one entry for every sample.")
    require_count(max_iter, "max_iter")
    require_positive(tol, "tol")
    shares = as_weights(np.ones(len(features)) if weights is None else weights, len(features), "weights")
    shares, generator = shares / shares.sum(), np.random.default_rng(rng)
    spaces = [as_geometry(space, metric, f"geometries[{s}]", device) for s, space in enumerate(geometries)]
    values = [as_points(own, f"features[{s}]") for s, own in enumerate(features)]
    masses = [
        as_weights(np.ones(len(space)) if own is None else own, len(space), f"sample_weights[{s}]")
        for s, (space, own) in enumerate(zip(spaces, sample_weights, strict=True))
    ]
    masses = [own / own.sum() for own in masses]
    for s, (space, own) in enumerate(zip(spaces, values, strict=True)):
        _require_features(space, own, values[0].shape[1], f"Sample {s}")
    fixed, centre = spaces[0], values[0]
    if template is not None:
        fixed, centre = as_geometry(template[0], metric, "The template", device), as_points(template[1], "The template")
        _require_features(fixed, centre, values[0].shape[1], "The template")
    if n_points is not None:
        require_count(n_points, "n_points")
        if n_points > len(centre):
            raise ValueError(f"n_points is {n_points}, but the template has only {len(centre)} points.")
        kept = np.sort(generator.permutation(len(centre))[:n_points])
        fixed, centre = fixed.take(kept), centre[kept]
    allowed = [None] * len(spaces) if supports is None else [sparse.csr_matrix(pairs) for pairs in supports]
    if supports is not None and [pairs.shape for pairs in supports] != [(len(own), len(centre)) for own in values]:
        raise ValueError(f"supports must hold a matrix for each sample, of its points × the {len(centre)} points kept.")
    # A sample spreads its mass over the points that it can reach, and counts for each as much as any other does.
    reached = [np.ones(len(centre), bool) if pairs is None else pairs.getnnz(axis=0) > 0 for pairs in allowed]
    ends = [{"a": a, "b": points / points.sum()} for a, points in zip(masses, reached, strict=True)]
    geometry, length, spread = fixed, 1.0, 1.0
    if options.pop("rescale", True):
        sizes = np.array([space.size(own) or 1 for space, own in zip(spaces, masses, strict=True)])
        spaces, length = [space.scaled(1 / own) for space, own in zip(spaces, sizes, strict=True)], shares @ sizes
        geometry = fixed.scaled(1 / (fixed.size(np.ones(len(fixed))) or 1))
        spread = np.sqrt(2 * np.concatenate(values).var(0).sum()) or 1.0
    options |= {"rescale": False, "tol": tol, "rng": generator, "device": device}
    couplings: list[Any] = [None] * len(spaces) if init is None else list(init)
    losses, trace = [np.inf], []
    for _ in progress(range(max_iter), "Barycenter"):
        couplings = [
            solve_gromov(space, geometry, **_linear(own / spread, centre / spread, pairs), **end, init=last, **options)
            for space, own, pairs, end, last in zip(spaces, values, allowed, ends, couplings, strict=True)
        ]
        with serial_blas():
            centre, received = _mean_features(couplings, shares * np.mean(reached, axis=1), values, centre)
            geometry = _mean_geometry(couplings, shares, spaces) if learn_geometry else geometry
        losses.append(float(shares @ [plan.loss.total for plan in couplings]))
        unit = shares @ [plan.mean_cost for plan in couplings] if supports is None else 10 * losses[-1] or 1.0
        trace.append(abs(losses[-2] - losses[-1]) / unit)
        if trace[-1] <= tol / 10:
            break
    converged = trace[-1] <= tol / 10 and all(plan.converged for plan in couplings)
    report = Convergence(converged, len(trace), trace[-1], tol / 10, tuple(trace))
    report.warn_if_short("The barycenter", "Raise max_iter or tol.")
    support = received * len(centre)
    if unsupported := np.count_nonzero(support < _UNSUPPORTED_BELOW * support.max()):
        warn(f"{unsupported} points of the barycenter receive next to no mass and mean little. See `support`.")
    geometry = geometry.scaled(length) if learn_geometry else fixed
    return GromovBarycenter(centre, geometry, tuple(couplings), support, tuple(losses[1:]), report)


def listed_squares(pairs: sparse.csr_matrix, first: Array, second: Array) -> Array:
    """Squared distances between the rows of two arrays, for each stored entry of `pairs`.

    In numpy, unlike `_pairs.squared_distances`: loading any compiled code would take longer than aligning small slices.
    """
    rows = np.repeat(np.arange(pairs.shape[0], dtype=np.int32), np.diff(pairs.indptr))

    def measure(part: slice) -> Array:
        gaps = first.take(rows[part], axis=0)
        gaps -= second.take(pairs.indices[part], axis=0)
        return np.einsum("id,id->i", gaps, gaps)

    return np.concatenate([[], *run_all(measure, blocks(pairs.nnz, 2**17 // first.shape[1]))])


def _linear(own: Array, centre: Array, pairs: sparse.csr_matrix | None) -> dict[str, Any]:
    """The linear term, as `solve_gromov` takes it."""
    if pairs is None:
        return {"features": (own, centre)}
    return {"cost": SparseCost(with_data(pairs, listed_squares(pairs, own, centre)))}


def _require_features(space: Geometry, values: Array, width: int, name: str) -> None:
    if values.shape != (len(space), width):
        raise ValueError(f"{name} has {len(space)} points of {width} features, but those have shape {values.shape}.")


def _mean_features(
    couplings: list[GromovCoupling], shares: Array, values: list[Array], last: Array
) -> tuple[Array, Array]:
    """The mean of what each point receives, and its mass. A point that receives nothing keeps its features."""
    masses = [share * plan.marginals[1] for share, plan in zip(shares, couplings, strict=True)]
    received, mean = np.sum(masses, axis=0), last.copy()
    for plan, mass, own in zip(couplings, masses, values, strict=True):
        origin = own.mean(0)  # the kernel rounds relative to the values' size
        mean += (mass * safe_inverse(received))[:, None] * (origin + plan.T.barycenters(own - origin) - last)
    return mean, received


def _mean_geometry(couplings: list[GromovCoupling], shares: Array, spaces: list[Geometry]) -> Geometry:
    """The mean of T D Tᵀ, where T averages over a sample's points. It is factored if they all are."""
    factored = [space for space in spaces if isinstance(space, FactoredGeometry)]
    if len(factored) < len(spaces):
        carried = [
            plan.T.barycenters(plan.T.barycenters(space.to_dense()).T)
            for plan, space in zip(couplings, spaces, strict=True)
        ]
        mean = np.tensordot(shares, carried, 1)
        return MatrixGeometry((mean + mean.T) / 2)
    span, mix = np.linalg.qr(
        np.hstack([plan.T.barycenters(space.basis) for plan, space in zip(couplings, factored, strict=True)])
    )
    values, axes = np.linalg.eigh(
        mix @ linalg.block_diag(*(share * space.core for share, space in zip(shares, factored, strict=True))) @ mix.T
    )
    kept = np.argsort(-np.abs(values))[: max(_MOST_FACTORS, *(len(space.core) for space in factored))]
    return FactoredGeometry(span @ axes[:, kept], np.diag(values[kept]))
