"""Reads stored results back."""

from typing import Any

import numpy as np
from anndata import AnnData

from ._anndata.cellrank import cellrank_couplings
from ._anndata.cells import Cells, Data, Design, batch_name, lookup
from ._anndata.plans import StoredPlans
from ._anndata.results import Slots
from ._anndata.translated import TARGET_END, stored_translation
from ._log import warn
from .ot import Coupling, SparseCoupling
from .steps import Gromov, Pair, Transport
from .steps._gromov import GROMOV_PRESETS
from .steps._transport import PRESETS

__all__ = ["cellrank_couplings", "coupling"]


def coupling(adata: Data, key: str, source: Any, target: Any, *, condition: Any = None) -> Coupling:
    """The coupling of `source` to `target` (batches, times or slices) in the result `key`, both in `adata`'s order.

    `condition` names one, where a time course was coupled for each. A result that several AnnData objects
    share needs the list of them, and a translation its source first. Cells may have been reordered since, but not
    dropped.

    Between batches, the mass is the matched share of the source cells that has partners in the target, so at most 1.
    """
    slots, parts = Slots.of(key), Cells.of(adata).parts
    if "plans" in (record := slots.record(parts[0])):
        plans = stored_translation(*parts, slots=slots) if TARGET_END in record else StoredPlans.of(adata, key)
        return plans.find(source, target, "" if condition is None else condition).coupling
    if len(parts) > 1:
        raise ValueError("After a fit to several AnnData objects, the coupling is in the pipeline's coupling_.")
    return _between_batches(parts[0], slots, source, target)


def _between_batches(adata: AnnData, slots: Slots, source: Any, target: Any) -> Coupling:
    """An entropic plan is solved again from the stored coordinates, since obsp holds only its heaviest entries."""
    record = slots.record(adata)
    params, graph = record["params"], slots.graph(adata)
    if adata.n_obs != record["n_obs"]:
        raise ValueError(
            f"The result {slots.name!r} couples {record['n_obs']} cells, but this AnnData has {adata.n_obs}. "
            "Get the coupling before you subset."
        )
    design = Design.of(Cells.of(adata), params["batch_key"], params.get("label_key"))
    source, target = batch_name(source, design.names, "The source"), batch_name(target, design.names, "The target")
    if source == target:
        raise ValueError(f"The source and the target are both {source!r}, but only different batches are coupled.")
    if "coupling_mass_kept" in record and record["reference"] != target:
        if record["reference"] != source:
            raise ValueError(f"Batches were coupled only to the reference, {record['reference']!r}.")
        return _between_batches(adata, slots, target, source).T
    rows, columns = design.rows[source], design.rows[target]
    if (kept := record.get("coupling_mass_kept", 1)) < 0.999:
        is_seeded = params["matching"] in GROMOV_PRESETS and isinstance(params.get("rng"), int | np.integer)
        if "cost" not in params and (params["matching"] in PRESETS or is_seeded):
            return _solved_again(np.asarray(lookup(adata.obsm, slots.start, "obsm")), design, rows, columns, params)
        warn(f"The stored copy of this coupling holds as little as {kept:.0%} of its mass.")
    return SparseCoupling(graph[rows][:, columns].astype(float) / len(rows))


def _solved_again(points: Any, design: Design, rows: Any, columns: Any, params: dict[str, Any]) -> Coupling:
    options = {name: params[name] for name in ("epsilon", "rho", "mass", "metric", "alpha") if name in params}
    matching = Gromov(**options, rng=params["rng"]) if params["matching"] in GROMOV_PRESETS else Transport(**options)
    labels = None if design.labels is None else (design.labels[rows], design.labels[columns])
    return matching.match(Pair(points[rows], points[columns], labels))
