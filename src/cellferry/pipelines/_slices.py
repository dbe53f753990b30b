"""Alignment of tissue slices."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd

from .._anndata.cells import Cells, Data
from .._anndata.plans import Plan, as_slots
from .._anndata.results import Slots, require_writable, write
from .._anndata.slices import (
    KEY,
    TOOL,
    aligned_key,
    ordered_slices,
    place_of,
    slice_column,
    slice_coordinates,
    suited,
    to_reference,
    transforms_to_uns,
)
from .._anndata.space import Representation
from .._log import info, warn
from .._workers import solve_each
from ..ot._checks import require_choice, require_count
from ..ot._devices import require_device
from ..ot._types import Array, Device
from ..steps._batches import canonical_order
from ..steps._slices.pair import AlignedPair, SlicePair, align_pair
from ..steps._slices.partners import require_weights
from ..steps._slices.register import Allowed, Kind
from ..steps._slices.transform import Transform, degrees_of, is_mirrored, scale_of
from ._params import params_of

Pairing = Literal["consecutive", "reference"]
_ROUGH = 0.1  # a standard error, as a share of the slice's radius


@dataclass(kw_only=True)
class SliceAlignment:
    """Brings slices of a tissue into one frame. The options are those of `cellferry.tl.align_slices`.

    >>> SliceAlignment(transform="affine").fit(adata, "slice").pairs_
    """

    reference: Any = None
    pairing: Pairing = "consecutive"
    transform: Kind = "rigid"
    rescale: bool | None = None
    allow_reflection: bool = False
    spatial_key: str = "spatial"
    use_rep: str | None = None
    layer: str | None = None
    mask_var: str | Array | None = None
    n_pcs: int | None = None
    alpha: float = 0.25
    epsilon: float = 0.05
    rho: float = 0.3
    max_iter: int = 200
    key_added: str | None = None
    device: Device = "cpu"
    pairs_: pd.DataFrame | None = field(default=None, init=False, repr=False, compare=False)
    """After `fit`, a row for each slice that moved: how, and how well it fits."""

    def fit(self, adata: Data, slice_key: str | None = None) -> Self:
        """Align the slices, and write the result into `adata`."""
        cells, slots = Cells.of(adata), Slots.of(KEY if self.key_added is None else self.key_added)
        self._check(cells, slots)
        design = ordered_slices(cells, slice_key)
        names = design.names
        home = 0 if self.reference is None else place_of(self.reference, names, "The reference")
        points = slice_coordinates(cells, design, self.spatial_key)
        reader = suited(Representation(self.use_rep, self.layer, self.mask_var, self.n_pcs), cells)
        features = reader.fit(cells, design.codes)[1]
        rows = [own[canonical_order(points[own])] for own in design.rows.values()]
        places = np.arange(len(names))
        parents = (places - np.sign(places - home) if self.pairing == "consecutive" else 0 * places + home).tolist()
        moving = [place for place in range(len(names)) if place != home]
        sides = [(points[own, :2], features[own]) for own in rows]
        problems = [self._problem(names, sides, place, parents[place]) for place in moving]
        results = solve_each(align_pair, problems, "Aligning slices")

        links = [result.registration.fit.transform for result in results]
        links.insert(home, Transform(np.eye(3)))
        transforms = transforms_to_uns(names, parents, links)
        for place, own in enumerate(rows):
            points[own] = to_reference(points[own], place, transforms)
        matched, plans, table = np.zeros(len(cells), np.float32), [], []
        for place, problem, result in zip(moving, problems, results, strict=True):
            ends = place, parents[place]
            for end, shares in zip(ends, result.matched, strict=True):
                matched[rows[end]] = np.maximum(matched[rows[end]], shares)
            plans.append(Plan(names[place], names[ends[1]], rows[place], rows[ends[1]], result.coupling))
            table.append({"slice": names[place], "aligned_to": names[ends[1]]} | _reported(problem.title, result))

        record, obsm = as_slots(plans, slots, len(cells))
        pairs = pd.DataFrame(table).astype(dict.fromkeys(["slice", "aligned_to", "units"], object))
        spacing = next(r.spacing for place, r in zip(moving, results, strict=True) if parents[place] == home)
        record |= transforms | {"pairs": pairs, "reference": names[home], "spacing": spacing}
        obs = {slots.matched: matched, slice_column(slots): pd.Categorical.from_codes(design.codes, names)}
        record["params"] = params_of(self, slice_key=slice_key)
        write(cells, slots, TOOL, record, obsm={aligned_key(slots): points} | obsm, obs=obs)
        self.pairs_ = pairs
        return self

    def _check(self, cells: Cells, slots: Slots) -> None:
        require_choice(self.pairing, get_args(Pairing), "pairing")
        require_choice(self.transform, get_args(Kind), "transform")
        require_choice(self.rescale, (None, True, False), "rescale")
        require_choice(self.allow_reflection, (True, False), "allow_reflection")
        require_count(self.max_iter, "max_iter")
        require_weights(self.alpha, self.epsilon, self.rho)
        require_device(self.device)
        if slots.name == "spatial":
            raise ValueError("key_added cannot be 'spatial', since scanpy and squidpy keep images in uns['spatial'].")
        require_writable(cells, slots, TOOL)
        if aligned_key(slots) in (self.spatial_key, self.use_rep):
            raise ValueError(f"The result would overwrite its input, obsm[{aligned_key(slots)!r}]. Pass a key_added.")

    def _problem(self, names: list[str], sides: list[tuple[Array, Array]], moving: int, fixed: int) -> SlicePair:
        allowed = Allowed(self.transform, self.rescale, self.allow_reflection, self.max_iter)
        title = f"Slice {names[moving]!r} on {names[fixed]!r}: "
        return SlicePair(title, sides[moving], sides[fixed], allowed, self.alpha, self.epsilon, self.rho, self.device)


def _reported(title: str, result: AlignedPair) -> dict[str, Any]:
    """Tell the user how a pair went, and return that as a row of the table."""
    found = result.registration
    matrix = found.fit.transform.matrix
    degrees, scale, reflected = degrees_of(matrix), scale_of(matrix), is_mirrored(matrix)
    info(
        f"{title}{'reflected, ' * reflected}turned by {degrees:.1f}° and scaled by {scale:.4g}; "
        f"{result.overlap:.0%} of it overlaps, with a correlation of {found.fit.correlation:.2f}"
    )
    rough = found.fit.error > _ROUGH
    if found.mirror_fits_better:
        warn(f"{title}Its mirror image fits much better, so it may lie face down. Pass allow_reflection=True.")
    elif found.weak:
        warn(f"{title}Their expression agrees no better than that of unrelated slices could, so the pose is a guess.")
    elif found.ambiguous:
        warn(
            f"{title}A quite different pose fits about as well; the tissue may be symmetric, or a plain gradient. "
            "Check it in pl.slices."
        )
    elif rough:
        warn(
            f"{title}The pose is rough: its standard error is {found.fit.error:.0%} of the slice's radius, since the "
            "slices share too few spots or too little spatial pattern. Check it in pl.slices."
        )
    else:
        found.convergence.warn_if_short(f"{title}The refinement of the transform", "Raise max_iter.")
    return {
        "degrees": degrees,
        "scale": scale,
        "units": found.units,
        "reflected": reflected,
        "overlap": result.overlap,
        "correlation": found.fit.correlation,
        "error": found.fit.error,
        "doubtful": found.mirror_fits_better or found.weak or found.ambiguous or rough,
        "converged": found.convergence.converged and result.coupling.converged,
    }
