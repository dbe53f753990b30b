"""The textbook correction: each cell goes to the mean of its matches in the reference."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from .._log import warn
from .._workers import solve_each
from ..ot import Coupling, nearest_neighbors
from ..ot._types import Array
from ._batches import Batches, Integration
from ._matching import MatchingLike, Pair, as_matching, match_named, matched_shares

_UNMATCHED_BELOW = 0.01


@dataclass(frozen=True)
class BarycentricProjection:
    """Replaces each cell by the mean of its matches in the reference, or else in the largest batch.

    A cell with next to no mass is not projected, which would invent a match: it keeps its offset from the
    nearest cell of its batch that is.
    """

    matching: MatchingLike

    def __call__(self, batches: Batches) -> Integration:
        """Correct the batches."""
        matching, home, n = as_matching(self.matching), batches.home(), len(batches.rows)
        target, matched, moves = batches.slices[home], np.zeros(n), {}
        blocks, kept = [sparse.csr_matrix((size, n)) for size in batches.sizes], 1.0
        others = [batch for batch in range(len(batches.sizes)) if batch != home]
        pairs = [((batches.names[b], batches.names[home]), Pair.of(batches, b, home)) for b in others]
        for batch, coupling in zip(
            others, solve_each(partial(match_named, matching), pairs, "Matching batches"), strict=True
        ):
            sent, received = coupling.marginals
            shares = matched[batches.slices[batch]] = matched_shares(sent)
            if not sent.any():
                warn(f"Batch {batches.names[batch]!r} has no match in the reference, so it was not moved.")
                continue
            matched[target] = np.maximum(matched[target], matched_shares(received))
            moves[batch] = coupling, guides_of(batches.clouds[batch], shares >= _UNMATCHED_BELOW)
            plan = coupling.to_sparse()
            kept = min(kept, plan.sum() / sent.sum())
            plan.data *= shares.sum() / sent.sum()
            blocks[batch] = sparse.csr_matrix((plan.data, plan.indices + target.start, plan.indptr), (len(sent), n))

        def project(parts: list[Array], shared: bool = True) -> Array:
            moved = [
                projected(*moves[b], own, parts[home], shared) if b in moves else own for b, own in enumerate(parts)
            ]
            if len({part.shape[1] for part in moved}) > 1:
                raise ValueError("A batch with no match cannot be placed in the reference's features.")
            return np.concatenate(moved, dtype=parts[home].dtype)

        return Integration(
            project(list(batches.clouds), batches.shared_space),
            matched,
            sparse.vstack(blocks, format="csr"),
            {"reference": batches.names[home], "coupling_mass_kept": float(kept)},
            lambda values: project([values[own] for own in batches.slices]),
        )


def guides_of(cloud: Array, is_matched: Array) -> Array:
    """Each cell's nearest matched cell."""
    guides = np.arange(len(cloud))
    if not is_matched.all():
        guides[~is_matched] = guides[is_matched][nearest_neighbors(cloud[~is_matched], cloud[is_matched], k=1)[0][:, 0]]
    return guides


def projected(coupling: Coupling, guides: Array, own: Array, reference: Array, shared: bool) -> Array:
    """Each cell at the mean of its guide's matches; in a `shared` space it keeps its offset from that guide."""
    centre = reference.mean(0, dtype=float)
    means = centre + coupling.barycenters(reference - centre)[guides]
    return means + (own - own[guides]) if shared else means
