"""Ties aligned slices to one set of spots, by their fused unbalanced Gromov-Wasserstein barycenter."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...ot import PointCloud, gromov_barycenter
from ...ot._coupling import safe_inverse
from ...ot._gromov.barycenter import listed_squares
from ...ot._gromov.geometry import as_geometry
from ...ot._gromov.solve import pose_gromov
from ...ot._types import Array, Device
from .partners import REACH, Candidates, matched_share
from .tissue import Tissue

EPSILON, RHO = 0.1, 3.0
_TOL = 0.01


def consensus_weights(
    slices: Sequence[tuple[Array, Array]], template: int, *, alpha: float, epsilon: float, rho: float, device: Device
) -> dict[int, sparse.csr_matrix]:
    """For each slice that overlaps the template, the template's spots × its own.

    A row sums to 1 where the slice covers that spot in full. Slices are given as aligned coordinates and features.
    """
    tissues = [Tissue.of(*one) for one in slices]
    home = tissues[template]
    spots, supports, features = {}, {}, {}
    for place, tissue in enumerate(tissues):
        candidates = Candidates.of(tissue.points, home.points, max(tissue.spacing, home.spacing), device)
        if candidates.touch:
            own, covered = candidates.overlapping
            spots[place], supports[place] = np.flatnonzero(own), _within_overlap(candidates)
            features[place] = tissue.features[own] - tissue.features[own].mean(0) + home.features[covered].mean(0)
    # As in `couple`, a typical difference between nearby spots costs 1, and so does a distance of REACH spacings:
    # moving one spot by d distorts the squared distances to the others by about 4 d² times their variance.
    noise = np.sqrt(listed_squares(supports[template], home.features, home.features).mean()) or 1.0
    length = np.sqrt(2 * REACH * home.spacing * np.sqrt(home.points.var(0).sum()))
    shapes = {
        place: as_geometry(tissues[place].points[own] / length, "sqeuclidean", "A slice", device)
        for place, own in spots.items()
    }
    shape, values = shapes[template], home.features / noise
    # The solver's epsilon and rho are relative to the mean cost over the whole tissue, which grows with its size.
    unit = pose_gromov(shape, shape, PointCloud(values, values), alpha, rescale=False, epsilon=1).unit
    centre = gromov_barycenter(
        list(shapes.values()),
        [own / noise for own in features.values()],
        template=(shape, values),
        supports=list(supports.values()),
        init=list(supports.values()),  # the slices are aligned already
        alpha=alpha,
        epsilon=epsilon / unit,
        rho=rho / unit,
        rescale=False,
        tol=_TOL,
        device=device,
    )
    weights = {}
    for (place, own), plan in zip(spots.items(), centre.couplings, strict=True):
        received = plan.marginals[1]
        rows = (
            sparse.diags(matched_share(received, received > 0) * safe_inverse(received)) @ plan.to_sparse().T
        ).tocsr()
        size = len(received), len(tissues[place].points)
        weights[place] = sparse.csr_matrix((rows.data, own[rows.indices], rows.indptr), size)
    return weights


def _within_overlap(candidates: Candidates) -> sparse.csr_matrix:
    """The overlapping spots of a slice × all of the template's."""
    own, covered = candidates.overlapping
    pairs = candidates.distances[own]
    pairs.data = covered[pairs.indices]
    pairs.eliminate_zeros()
    return pairs
