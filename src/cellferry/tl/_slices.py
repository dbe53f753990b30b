"""Alignment of tissue slices and its uses, as scanpy-style functions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from anndata import AnnData, ImplicitModificationWarning
from numpy.typing import ArrayLike

from .._anndata.cells import Data, copy_of, listed
from .._anndata.results import require_writable
from .._anndata.slices import KEY, TOOL, StoredSlices, aligned_key, place_of, to_reference
from .._anndata.space import Representation
from .._log import info
from ..ot._checks import require_finite
from ..ot._gromov.solve import ALPHA
from ..ot._types import Array, Device
from ..pipelines._consensus import consensus
from ..pipelines._slices import Pairing, SliceAlignment
from ..steps._slices.consensus import EPSILON, RHO
from ..steps._slices.partners import require_weights
from ..steps._slices.register import Kind


def align_slices(
    adata: Data,
    slice_key: str | None = None,
    *,
    reference: Any = None,
    pairing: Pairing = SliceAlignment.pairing,
    transform: Kind = SliceAlignment.transform,
    rescale: bool | None = None,
    allow_reflection: bool = SliceAlignment.allow_reflection,
    spatial_key: str = SliceAlignment.spatial_key,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    alpha: float = SliceAlignment.alpha,
    epsilon: float = SliceAlignment.epsilon,
    rho: float = SliceAlignment.rho,
    max_iter: int = SliceAlignment.max_iter,
    key_added: str | None = None,
    device: Device = SliceAlignment.device,
    copy: bool = False,
) -> Data | None:
    """Bring slices of a tissue into one frame, and couple their spots by unbalanced transport.

    They may differ in rotation, units and number of spots, and may overlap only in part.

    Parameters
    ----------
    adata
        One AnnData, or a list or dict of them in the order of cutting.
    slice_key
        The column of `obs` that names the slices. Their order is that of its categories, if you have set one, and
        otherwise that of the labels: by value for numbers, and with "s2" before "s10".
    reference
        The slice that stays, and whose units all get. By default the first.
    pairing
        "consecutive" aligns each slice to its neighbour on the side of the reference; "reference" aligns all to it.
    transform
        "rigid" turns and shifts, and converts the units. "affine" also stretches and shears; "nonrigid" also bends.
    rescale
        False says that the slices have the same units, and True fits a scale. By default a scale of 1, or the ratio
        of two lattices' spacings, is kept unless another fits clearly better.
    allow_reflection
        Let a slice be turned over. Otherwise a mirror image that fits much better gives a warning.
    spatial_key
        The coordinates in `obsm`. A third column, the depth within a section, is copied unchanged.
    use_rep, layer, mask_var, n_pcs
        As in `transport_correct`.
    alpha
        In the couplings, the weight of distance against expression, from 0 to 1. It does not move the slices.
    epsilon, rho
        The couplings' blur, and their price of missing a marginal, relative to a typical cost between nearby spots.
    max_iter
        The limit on the steps that refine a transform, at each resolution. Reaching it warns.
    key_added
        Replaces "slices" in the keys below, and "spatial" in "spatial_aligned".
    device
        "cpu" or "cuda". The GPU finds each spot's candidate partners; images and sparse plans stay on the CPU.
    copy
        Leave the input as it is, and return a copy with the result.

    Returns
    -------
    None, or the copy. It writes:

    `obsm["spatial_aligned"]`
        The coordinates, in the reference's frame and units.
    `obs["slices_matched"]`
        From 0, for a spot with no counterpart on any slice that its own was paired with, to 1.
    `obs["slices_slice"]`
        The slice, with the categories in the order used.
    `uns["slices"]`
        `pairs`, a table of each fit; `names`; and `matrices`, for each name the 3 × 3 map to the reference.
    `obsm["slices_plan_terms"]`, `obsm["slices_plan_entries"]`
        The couplings, which `cellferry.get.coupling(adata, "slices", source, target)` reads.
    """
    options = {name: value for name, value in locals().items() if name not in ("adata", "slice_key", "copy")}
    adata = copy_of(adata) if copy else adata
    SliceAlignment(**options).fit(adata, slice_key)
    return adata if copy else None


def transform_points(adata: Data, points: ArrayLike, source: Any, *, key: str = KEY) -> Array:
    """Carry other points of a slice, such as filtered spots, transcripts or outlines, into the aligned frame.

    Parameters
    ----------
    adata
        What was aligned, or any part of it.
    points
        Points × 2, in the coordinates that the slice had before. A third column is copied unchanged.
    source
        The slice that they belong to.
    key
        The alignment: "slices", or a `key_added`.
    """
    stored, values = StoredSlices.of(adata, key), np.asarray(points, float)
    if values.ndim != 2 or values.shape[1] not in (2, 3):
        raise ValueError(f"points must have a row for each point and 2 or 3 columns, but has shape {values.shape}.")
    require_finite(values, "points")
    return to_reference(values, place_of(source, stored.names, "The source"), stored.record)


def stack_slices(
    adata: Data, *, z: float | Sequence[float] | Mapping[Any, float] | None = None, key: str = KEY, copy: bool = False
) -> Data | None:
    """Put aligned slices on top of one another.

    Parameters
    ----------
    adata
        What was aligned.
    z
        In the reference's units: the step from one slice to the next, or each slice's height, as a list in their
        order or a dict. By default the step is the spacing of the reference's spots.
    key
        The alignment: "slices", or a `key_added`.
    copy
        Leave the input as it is, and return a copy with the result.

    Returns
    -------
    None, or the copy. It writes `obsm["spatial_aligned_3d"]`, the aligned coordinates and the height.
    """
    adata = copy_of(adata) if copy else adata
    stored = StoredSlices.of(adata, key)
    require_writable(stored.cells, stored.slots, TOOL)
    heights = _heights(stored.record["spacing"] if z is None else z, stored.names)
    stack, name = np.column_stack([stored.coordinates(), heights[stored.codes]]), f"{aligned_key(stored.slots)}_3d"
    # Listed with the alignment's own slots, it goes when a new alignment makes it stale.
    slots = list(dict.fromkeys([*stored.record["slots"], f"obsm[{name!r}]"]))
    for part, rows in zip(stored.cells.parts, stored.cells.slices, strict=True):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ImplicitModificationWarning)
            part.obsm[name] = stack[rows]
        part.uns[stored.slots.name] = part.uns[stored.slots.name] | {"slots": slots}
    info(f"added obsm[{name!r}]")
    return adata if copy else None


def _heights(z: Any, names: list[str]) -> Array:
    if hasattr(z, "items"):
        given = {place_of(label, names, "The key of z"): height for label, height in z.items()}
        z = [given[place] for place in sorted(given)]
    heights = np.asarray(z, float) if np.ndim(z) else float(z) * np.arange(len(names))
    if heights.shape != (len(names),):
        raise ValueError(f"z must be one step, or a height for each of {listed(names)}.")
    require_finite(heights, "z")
    return heights


def consensus_slice(
    adata: Data,
    *,
    reference: Any = None,
    key: str = KEY,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    alpha: float = ALPHA,
    epsilon: float = EPSILON,
    rho: float = RHO,
    device: Device = SliceAlignment.device,
) -> AnnData:
    """Average aligned slices into one, through their fused unbalanced Gromov-Wasserstein barycenter.

    Parameters
    ----------
    adata
        What was aligned, or some of its slices.
    reference
        The slice whose spots the consensus has. By default the alignment's reference.
    key
        The alignment: "slices", or a `key_added`.
    use_rep, layer, mask_var, n_pcs
        What spots are matched on; by default the `use_rep` and `layer` of the alignment. All shared genes are averaged.
    alpha
        The weight of the distances within the slices against expression.
    epsilon, rho, device
        As in `align_slices`.

    Returns
    -------
    A new AnnData of spots × shared genes, on the log scale if the input holds counts. `obsm["spatial"]` is in the
    aligned frame, and `obs["n_slices"]` says how many slices' worth of tissue each spot averages.
    """
    require_weights(alpha, epsilon, rho)
    stored = StoredSlices.of(adata, key)
    params = stored.record["params"]
    reader = Representation(use_rep or params.get("use_rep"), layer or params.get("layer"), mask_var, n_pcs)
    return consensus(stored, reference, reader, alpha=alpha, epsilon=epsilon, rho=rho, device=device)
