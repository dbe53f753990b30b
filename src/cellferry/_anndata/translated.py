"""A translation's plan, which the source holds whole, so that a target can serve many sources and stay read-only."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..ot import Coupling
from .cells import Cells
from .plans import Plan, StoredPlans, as_slots
from .results import Slots

TARGET_END = "target_end"


def plan_slots(coupling: Coupling, target: AnnData, slots: Slots) -> tuple[dict[str, Any], dict[str, Any]]:
    """A part of the source's record, with the target's end of the plan; and the source's entries of obsm."""
    n, m = coupling.shape
    record, both = as_slots([Plan("source", "target", np.arange(n), np.arange(n, n + m), coupling)], slots, n + m)
    end = {"names": np.asarray(target.obs_names, object), "obsm": {key: values[n:] for key, values in both.items()}}
    return record | {TARGET_END: end}, {key: values[:n] for key, values in both.items()}


def stored_translation(source: AnnData, *target: AnnData, slots: Slots) -> StoredPlans:
    """With the target's cells in its present order, found by name; without it, in their order at the time."""
    record = slots.record(source)
    names, obsm = pd.Index(record[TARGET_END]["names"]), record[TARGET_END]["obsm"]
    if target and not np.array_equal(present := np.concatenate([part.obs_names for part in target]), names):
        if not names.is_unique or not np.array_equal(np.sort(rows := names.get_indexer(present)), range(len(names))):
            raise ValueError(
                f"The result {slots.name!r} couples {len(names)} cells of another target. They may be reordered if "
                "their obs_names are unique, but not renamed, dropped or repeated. Pass the source alone, or "
                "translate again."
            )
        obsm = {key: values[rows] for key, values in obsm.items()}
    return StoredPlans(Cells.of([source, AnnData(shape=(len(names), 0), obsm=obsm)]), slots, record)
