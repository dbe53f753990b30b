"""What is known of a time course besides expression: growth, impossible transitions, clones, barcodes and places."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..ot._kernel import Ban
from ..ot._types import Array
from ..steps._representation import dense
from ..steps._temporal import barcode_points
from .cells import listed, lookup
from .coordinates import read_coordinates
from .course import labels_of
from .plans import known_as
from .source import in_memory
from .spans import Pairs, Span, as_pairs

type Forbidden = Pairs | Mapping[Any, Any]


def log_growth_rates(adata: AnnData, growth_key: str | None, spans: list[Span]) -> Array:
    """Of each cell that starts a span, and 0 for the others."""
    log_rates = np.zeros(adata.n_obs)
    if growth_key is not None:
        column = pd.Series(np.asarray(lookup(adata.obs, growth_key, "obs")))
        rows = np.unique(np.concatenate([span.rows for span in spans]))
        rates = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)[rows]
        if bad := np.count_nonzero(~(np.isfinite(rates) & (rates > 0))):
            raise ValueError(
                f"obs[{growth_key!r}] must be a positive factor per unit of time (1 for no growth), "
                f"but is not for {bad} cells."
            )
        log_rates[rows] = np.log(rates)
    return log_rates


def label_bans(adata: AnnData, label_key: str | None, forbidden: Forbidden | None) -> list[Ban]:
    """One for each source label, over all the cells."""
    if (label_key is None) != (forbidden is None):
        raise ValueError("forbidden lists transitions between the labels in label_key, so pass both or neither.")
    if label_key is None:
        return []
    labels = labels_of(adata, label_key)
    names, barred = list(labels.categories), dict[str, list[str]]()
    for pair in as_pairs(forbidden, "forbidden"):
        source, target = known = [known_as(label, names) for label in pair]
        if unknown := set(known) - set(names):
            raise KeyError(f"{listed(unknown)} not found in obs[{label_key!r}], which has {listed(names)}.")
        barred.setdefault(source, []).append(target)
    return [Ban((labels == s) - 1, labels.isin(targets) - 1, equal=True) for s, targets in barred.items()]


def clone_ban(clones: Array, span: Span) -> Ban:
    """A clone that was sampled at only one of the times says nothing, so its cells stay free."""
    earlier, later = clones[span.rows], clones[span.columns]
    return Ban(
        np.where(np.isin(earlier, later), earlier, -1), np.where(np.isin(later, earlier), later, -1), equal=False
    )


def structure_reader(
    adata: AnnData, spatial_key: str | None, barcode_key: str | None
) -> Callable[[Array], Array] | None:
    """What gives the points of the fused term for the cells of one time."""
    readers: list[Callable[[Array], Array]] = []
    if spatial_key is not None:
        readers.append(read_coordinates(adata, spatial_key).__getitem__)
    if barcode_key is not None:
        barcodes = in_memory(lookup(adata.obsm, barcode_key, "obsm"))
        readers.append(lambda rows: barcode_points(dense(barcodes[rows]).reshape(len(rows), -1)))
    if not readers:
        return None
    return lambda rows: np.hstack([_unit_spread(reader(rows)) for reader in readers])


def _unit_spread(points: Array) -> Array:
    return (points - points.mean(0, dtype=float)) / (np.sqrt(points.var(0, dtype=float).sum()) or 1)
