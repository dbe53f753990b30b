"""A prior on growth, from markers of division and death."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import expit

from .._anndata.cells import Cells, as_keys, copy_of, listed, lookup
from .._anndata.course import one_adata
from .._anndata.expression import Expression
from .._anndata.results import Slots, require_writable, write
from .._log import info, warn
from ..ot._checks import require_positive
from ..ot._coupling import safe_inverse
from ..ot._types import Array
from ..steps._representation import dense
from ._gene_sets import APOPTOSIS, PROLIFERATION, SYNONYMS
from ._time_genes import weighted_sums

_TOOL = "growth_prior"
_LARGEST_Z = 5
_FEW_FOUND = 0.25


def growth_prior(
    adata: AnnData,
    *,
    proliferation: Sequence[str] | None = None,
    apoptosis: Sequence[str] | None = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    days_per_unit: float = 1.0,
    key_added: str = "growth",
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's rate of growth from its markers of division and death, by Waddington-OT's model.

    Parameters
    ----------
    adata
        The cells of all times, since a score is relative to the other cells.
    proliferation, apoptosis
        Your own markers. The default ones serve for human and mouse. Case does not matter.
    gene_symbols
        A column of var to look the markers up in, where `var_names` are identifiers.
    layer, use_raw
        Where to read expression: by default `raw` if there is one, as in scanpy. Counts are normalised and logged.
    days_per_unit
        How many days a unit of your time column is: 1 / 24 for hours.
    key_added
        Replaces "growth" in the keys below.
    copy
        Leave `adata` as it is, and return a copy with the result.

    Returns
    -------
    None, or the copy. It writes:

    `obs["growth_rate"]`
        The factor by which a cell multiplies in a unit of time: a `growth_key` for `temporal_coupling`.
    `obs["growth_proliferation"]`, `obs["growth_apoptosis"]`
        The mean z-scores of the markers.
    `uns["growth"]`
        The markers found, and the matrix that was read.
    """
    adata = copy_of(adata) if copy else adata
    cells, slots = one_adata(adata), Slots.of(key_added)
    require_writable(cells, slots, _TOOL)
    require_positive(days_per_unit, "days_per_unit")
    use_raw = adata.raw is not None and layer is None if use_raw is None else use_raw
    if use_raw and (adata.raw is None or layer is not None):
        raise ValueError("use_raw=True needs adata.raw, and no layer.")
    holder = AnnData(adata.raw.X, var=adata.raw.var) if use_raw else adata
    matrix = "raw.X" if use_raw else "X" if layer is None else f"layers[{layer!r}]"
    symbols = pd.Index(holder.var_names if gene_symbols is None else lookup(holder.var, gene_symbols, "var"))
    expression = Expression.of(Cells.of(holder), holder.var_names, layer)
    scores, found = {}, {}
    for name, given, default in (("proliferation", proliferation, PROLIFERATION), ("apoptosis", apoptosis, APOPTOSIS)):
        markers, known = _canonical(default if given is None else as_keys(given)).unique(), _canonical(symbols)
        columns = np.flatnonzero(known.isin(markers))
        count = known[columns].nunique()
        message = f"found {count} of {len(markers)} {name} markers in {matrix}"
        if not count:
            raise ValueError(
                f"growth_prior {message}, whose genes begin {listed(symbols[:3])}. If those are identifiers, pass the "
                f"column of var that has symbols as gene_symbols; for another species, pass your own {name} genes."
            )
        (warn if count < _FEW_FOUND * len(markers) else info)(message)
        scores[name] = _mean_z_scores(expression.select(columns), pd.factorize(known[columns])[0])
        found[f"{name}_genes"] = np.array(symbols[columns].unique(), object)
    births = 1.4 * expit(8 * (scores["proliferation"] - 0.25))
    deaths = 1.4 * expit(20 * (scores["apoptosis"] - 0.1))
    obs = {f"{slots.name}_{name}": values for name, values in scores.items()}
    obs[f"{slots.name}_rate"] = np.exp((births - deaths) * days_per_unit)
    write(cells, slots, _TOOL, found | {"matrix": matrix, "params": {"days_per_unit": days_per_unit}}, obs=obs)
    return adata if copy else None


def _canonical(symbols: Sequence[str]) -> pd.Index:
    return pd.Index([SYNONYMS.get(name := str(symbol).upper(), name) for symbol in symbols])


def _mean_z_scores(expression: Expression, markers: Array) -> Array:
    """Over the markers that vary; one that has several columns still counts once."""
    n = len(expression.cells)
    (means,), (squares,) = weighted_sums(expression, sparse.csr_matrix(np.full((1, n), 1 / n)))
    varies = squares - means**2 > 1e-10 * squares
    scales = safe_inverse(np.sqrt(np.where(varies, squares - means**2, 0)))
    weights = varies * safe_inverse(np.bincount(markers, varies)[markers])
    weights /= weights.sum() or 1
    return np.concatenate(
        [np.clip((dense(block) - means) * scales, -_LARGEST_Z, _LARGEST_Z) @ weights for _, block in expression.read()]
    )
