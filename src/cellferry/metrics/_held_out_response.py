"""Scores predicted responses on patients or types that the fit has not seen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.cells import Cells, Keys, as_keys, listed
from .._anndata.conditions import Conditions, labels_of
from .._log import progress, warn
from ..ot._checks import require_count
from ..ot._types import Array
from ..pipelines import ResponsePrediction
from ..pipelines._response_model import ResponseModel, one
from ..steps._batches import canonical_order
from ..steps._representation import sums_by_code
from ..steps._response.base import evenly
from ..steps._response.cohort import FEWEST_CELLS
from ._two_sample import energy_and_mmd

_SCORED_CELLS = 2000


def held_out_response(
    adata: AnnData,
    condition_key: str,
    *,
    control: Any,
    treated: Any = None,
    sample_key: Keys = None,
    label_key: str | None = None,
    hold_out: str | None = None,
    n_folds: int | None = None,
    min_cells: int = 20,
    **options: Any,
) -> pd.DataFrame:
    """Hide patients or types in turn, predict their response, and compare it with their treated cells.

    The PCA and the map are fitted anew in each fold, without the hidden cells. `adata` is left as it is. What you
    computed beforehand, `use_rep` or `var["highly_variable"]`, has seen them.

    Parameters
    ----------
    adata
        Control and treated cells.
    condition_key, control, treated, sample_key
        As in `cellferry.tl.predict_response`.
    label_key
        A column of types, which are then scored apart. Without it, a change in their shares counts as an error.
    hold_out
        The column whose values are hidden; by default `sample_key`. Pass the column of types to predict new types.
    n_folds
        How many sets to hide; by default each value on its own.
    min_cells
        Score only the groups with this many control cells and this many treated ones. At most 2,000 of each count.
    options
        For `cellferry.ResponsePrediction`, such as `method` or `use_rep`.

    Returns
    -------
    A row for each `treatment`, value `held_out`, `label` and `prediction`: "map", "mean shift" or "no change".
    `energy_distance` and `mmd` are to the treated cells. `gene_correlation` is Pearson's r over the genes, between
    the predicted and the observed change of the mean; it is NaN for no change, and without X.
    """
    cells, pipeline = one(adata, "adata"), ResponsePrediction(sample_key=sample_key, **options)
    conditions = Conditions.of(cells, condition_key, control, treated)
    require_count(min_cells, "min_cells", 2)
    if not (hidden_keys := as_keys(sample_key if hold_out is None else hold_out)):
        raise ValueError("Pass sample_key to hold out patients, or hold_out with any column, such as that of types.")
    units = pd.Categorical.from_codes(*cells.groups(hidden_keys))
    labels = pd.Categorical(["all"] * len(cells)) if label_key is None else labels_of(cells, label_key)
    table = pd.DataFrame({"held_out": units, "label": labels, "condition": conditions.labels})
    rows: list[dict[str, Any]] = []
    for hidden in progress(_folds(units, n_folds), "Folds"):
        groups = {name: _groups(table[hidden], conditions.control, name, min_cells) for name in conditions.treatments}
        left = table["condition"][~hidden].value_counts()
        for name in conditions.treatments:
            if groups[name] and min(left[name], left[conditions.control]) < FEWEST_CELLS:
                warn(f"{name!r} is not scored on {listed(units[hidden].unique())}: too few cells are left to fit on.")
                groups[name] = {}
        if wanted := [name for name, found in groups.items() if found]:
            seen = adata[~hidden].to_memory() if adata.isbacked else adata[~hidden]
            for model in pipeline.fit(seen, condition_key, control=control, treated=wanted).models_.values():
                name = model.details["treatment"]
                sides = [np.flatnonzero(~hidden & (conditions.labels == side)) for side in (conditions.control, name)]
                rows += _Fold(cells, pipeline, model, sides, groups[name]).scores()
    if not rows:
        raise ValueError(
            f"No held-out group has {min_cells} control cells and as many treated ones. Hold out a column whose values "
            "have both conditions, such as the patient and not the sample, or lower min_cells."
        )
    return pd.DataFrame(rows).sort_values(["treatment", "held_out", "label"], kind="stable", ignore_index=True)


def _folds(units: pd.Categorical, n_folds: int | None) -> list[Array]:
    names = sorted(units.categories)
    n_folds = len(names) if n_folds is None else n_folds
    if len(names) < 2:
        raise ValueError(f"The column to hold out has only the value {names[0]!r}, and needs two or more.")
    require_count(n_folds, "n_folds", 2)
    return [units.isin(names[fold::n_folds]) for fold in range(min(n_folds, len(names)))]


def _groups(table: pd.DataFrame, control: str, treatment: str, min_cells: int) -> dict[tuple[str, str], list[Array]]:
    """The control rows and treated rows of each group that has enough of both."""
    groups = {
        name: [part.index[part["condition"] == side].to_numpy() for side in (control, treatment)]
        for name, part in table.groupby(["held_out", "label"], observed=True)
    }
    return {name: sides for name, sides in groups.items() if min(map(len, sides)) >= min_cells}


@dataclass(frozen=True)
class _Fold:
    cells: Cells
    pipeline: ResponsePrediction
    model: ResponseModel
    training: list[Array]
    groups: dict[tuple[str, str], list[Array]]

    def scores(self) -> Iterator[dict[str, Any]]:
        points = self.model.space.place(self.cells, self.pipeline.layer)
        shift = points[self.training[1]].mean(0, dtype=float) - points[self.training[0]].mean(0, dtype=float)
        changes = self._observed_changes()
        for place, ((unit, label), (control, treated)) in enumerate(self.groups.items(), 1):
            start, observed = (points[rows][canonical_order(points[rows])] for rows in (control, treated))
            end = self.model.map.transport(start, self.pipeline.device)
            correlations = [np.nan] * 3
            if self.model.genes is not None:
                predicted = self.model.genes.decoder.mean_changes(start, end, np.zeros(len(start), int), 1)[0]
                correlations[:2] = (_pearson(change, changes[place]) for change in (predicted, changes[0]))
            predictions = {"map": end, "mean shift": start + shift, "no change": start}
            guesses = [moved[evenly(len(moved), _SCORED_CELLS)] for moved in predictions.values()]
            distances = energy_and_mmd(guesses, observed[evenly(len(observed), _SCORED_CELLS)])
            for prediction, (energy, mmd), correlation in zip(predictions, distances, correlations, strict=True):
                yield {
                    "treatment": self.model.details["treatment"],
                    "held_out": unit,
                    "label": label,
                    "prediction": prediction,
                    "n_control": len(control),
                    "n_treated": len(treated),
                    "energy_distance": energy,
                    "mmd": mmd,
                    "gene_correlation": correlation,
                }

    def _observed_changes(self) -> Array:
        """The change in each gene's mean: among the training cells, and then in each group."""
        if self.model.genes is None:
            return np.empty(0)
        sides = [*self.training, *(rows for pair in self.groups.values() for rows in pair)]
        codes, read = (
            np.full(len(self.cells), len(sides)),
            self.model.genes.expression(self.cells, self.pipeline.layer).read,
        )
        for code, rows in enumerate(sides):
            codes[rows] = code
        sums: Any = sum(part for _, part in read(partial(sums_by_code, count=len(sides) + 1), codes))
        means = sums[:-1] / np.bincount(codes)[: len(sides), None]
        return means[1::2] - means[::2]


def _pearson(first: Array, second: Array) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else np.nan
