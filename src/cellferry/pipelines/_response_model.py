"""A fitted response: how it predicts, and where it and its predictions stand in an AnnData."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.cells import Cells, listed, lookup
from .._anndata.conditions import among, labels_of
from .._anndata.expression import Expression, positions
from .._anndata.loadings import require_same_pca
from .._anndata.results import Slots, require_writable, write
from .._anndata.space import Space, dense_checked
from .._log import warn
from .._settings import settings
from ..ot._types import Array, Device
from ..steps._representation import dense
from ..steps._response.base import FittedMap, Storable
from ..steps._response.decoder import GeneDecoder
from ..steps._response.novelty import Novelty

TOOL = "ResponsePrediction"


class ResponseSlots(Slots):
    """The keys of one prediction."""

    @property
    def vectors(self) -> str:
        """In obsm."""
        return f"{self.name}_vector"

    @property
    def size(self) -> str:
        """In obs; NaN for the cells that were treated already."""
        return f"{self.name}_size"

    @property
    def novel(self) -> str:
        """In obs."""
        return f"{self.name}_novel"


@dataclass(frozen=True)
class Genes:
    """The genes of the training cells, their scale, and how they follow the coordinates."""

    names: pd.Index
    target_sum: float
    as_given: bool
    decoder: GeneDecoder

    def expression(self, cells: Cells, layer: str | None) -> Expression:
        """Other cells' values, in the order and on the scale of the training cells'."""
        require_same_genes(self.names, cells.parts[0])
        expression = Expression.of(cells, self.names, layer, self.target_sum, as_given=self.as_given)
        expression.require_scale(self.target_sum)
        return expression

    def predicted(self, values: Array, start: Array, end: Array, columns: Any = slice(None)) -> Array:
        """Some genes of cells that move from `start` to `end`, from their own `values`."""
        changed = self.decoder.changed(values, start, end, columns)
        if not self.target_sum:
            return changed
        # Induction saturates. On the log scale, a cell that starts high would end with more counts than it has in all.
        return np.minimum(changed, np.maximum(values, self.decoder.peaks[columns]))


@dataclass(frozen=True)
class ResponseModel:
    """What was learned about one treatment."""

    space: Space
    map: FittedMap
    novelty: Novelty
    genes: Genes | None
    """None where the training cells had no X."""
    details: dict[str, Any]
    """The `params`, `control` and `treatment`; and the training cells' `all_treatments`, `n_samples` and `first_pc`."""

    def conditions(self, cells: Cells) -> pd.Categorical:
        """Without that column, no cell has one."""
        key = self.details["params"]["condition_key"]
        return (
            labels_of(cells, key)
            if key in cells.parts[0].obs
            else pd.Categorical.from_codes(np.full(len(cells), -1), [])
        )

    def untreated(self, cells: Cells) -> Array:
        """A mask of the cells to predict: the controls, and those with no condition."""
        key, control = self.details["params"]["condition_key"], self.details["control"]
        labels = self.conditions(cells)
        untreated = labels.isna() | among(labels, [control])
        if not untreated.any():
            raise ValueError(
                f"No cell is {control!r} in obs[{key!r}], which has {listed(labels.categories)}, so all count as "
                "treated already. Pass control cells, or drop that column to predict for every cell."
            )
        if (unknown := ~untreated & ~among(labels, self.details["all_treatments"])).any():
            warn(
                f"The training cells had no condition {listed(labels[unknown].unique())}, so these cells count as "
                f"treated and are not predicted. If they are untreated, label them {control!r} in obs[{key!r}]."
            )
        return untreated

    def predict(self, cells: Cells, slots: ResponseSlots, layer: str | None, genes: bool, device: Device) -> dict:
        """The entries for `write`."""
        if self.space.genes is not None:
            require_same_genes(self.space.genes, cells.parts[0])
        require_same_pca(self.details["first_pc"], cells, self.space.use_rep)
        start = self.space.place(cells, layer)
        moving = self.untreated(cells)
        end, scores = start.copy(), np.full(len(start), np.nan, np.float32)
        end[moving] = self.map.transport(start[moving], device)
        if not np.isfinite(end).all():
            raise ValueError("The map gave coordinates that are not finite. Check that the cells' units are the same.")
        expression = self.require_genes().expression(cells, layer) if genes or self.space.genes is not None else None
        read = None if expression is None else expression.read
        scores[moving] = self.novelty.scores(start, np.flatnonzero(moving), read, device)
        if (share := np.mean(scores[moving] > 1)) > 0.5:
            warn(
                f"{share:.0%} of the cells are unlike any control cell of the training data, so their response is "
                "extrapolated. If that is unexpected, check that both were processed alike and share one embedding."
            )
        vectors = end - start
        entries: dict[str, Any] = {
            "obsm": {slots.points: end, slots.start: start, slots.vectors: vectors},
            "obs": {
                slots.size: np.where(moving, np.linalg.norm(vectors, axis=1), np.nan),
                f"{slots.name}_novelty": scores,
                slots.novel: scores > 1,
            },
        }
        if genes and expression is not None:
            entries["layers"] = {slots.name: [self._predicted_genes(expression, start, end, moving)]}
        return entries

    def require_genes(self) -> Genes:
        """The genes, or an error that says how to get them."""
        if self.genes is None:
            raise ValueError("The training cells had no X, so the map knows no genes. Fit again with X or a layer.")
        return self.genes

    def _predicted_genes(self, expression: Expression, start: Array, end: Array, moving: Array) -> Array:
        genes, adata = self.require_genes(), expression.cells.parts[0]
        out, columns = np.empty(adata.shape, np.float32), positions(adata, genes.names)
        for rows, block in expression.read():
            values, own = np.array(dense(block), np.float32), moving[rows]
            if own.any():
                values[own] = genes.predicted(values[own], start[rows][own], end[rows][own])
            out[rows] = values.take(np.argsort(columns), axis=1)
        return out

    def write(self, cells: Cells, slots: ResponseSlots, layer: str | None, entries: dict) -> None:
        """Store a prediction, and the model with it."""
        record = self.details | {
            "space": self.space.to_uns(),
            "map": self.map.to_arrays(),
            "novelty": self.novelty.to_arrays(),
            "params": {
                name: value for name, value in (self.details["params"] | {"layer": layer}).items() if value is not None
            },
        }
        if genes := self.genes:
            record["genes"] = vars(genes) | {
                "names": genes.names.to_numpy(object),
                "decoder": genes.decoder.to_arrays(),
            }
        write(cells, slots, TOOL, record, **entries)

    @classmethod
    def read(cls, adata: AnnData, slots: Slots) -> Self:
        """The model that is stored with a prediction."""
        record = slots.record(adata)
        if record["tool"] != TOOL:
            raise ValueError(f"The key {slots.name!r} holds a result of {record['tool']}, not of predict_response.")
        if genes := record.get("genes"):
            decoder = Storable.from_arrays(genes["decoder"])
            genes = Genes(pd.Index(genes["names"]), genes["target_sum"], genes["as_given"], decoder)
        return cls(
            Space.from_uns(record["space"]),
            Storable.from_arrays(record["map"]),
            Storable.from_arrays(record["novelty"]),
            genes,
            {
                name: record[name]
                for name in ("params", "control", "treatment", "all_treatments", "n_samples", "first_pc")
            },
        )


@dataclass(frozen=True)
class Prediction:
    """A stored prediction, as the tables and the plots read it."""

    cells: Cells
    slots: ResponseSlots
    model: ResponseModel
    start: Array
    end: Array
    moved: Array
    """A mask of the cells that were predicted."""

    @classmethod
    def of(cls, adata: AnnData, key: str) -> Self:
        """Everything is per cell, so any subset or order of the cells serves."""
        cells, slots = one(adata, "adata"), ResponseSlots(Slots.of(key).name)
        model = ResponseModel.read(adata, slots)
        start, end = (dense_checked(lookup(adata.obsm, name, "obsm"), name) for name in (slots.start, slots.points))
        if not (moved := np.isfinite(np.asarray(lookup(adata.obs, slots.size, "obs")))).any():
            raise ValueError("None of these cells was predicted: all were treated already. Keep the control cells.")
        return cls(cells, slots, model, start, end, moved)


def one(adata: Any, name: str) -> Cells:
    """The cells of a single AnnData."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"{name} must be an AnnData, but is a {type(adata).__name__}.")
    return Cells.of(adata)


def require_room(cells: Cells, slots: ResponseSlots, use_rep: str | None, layer: str | None, n_layers: int) -> None:
    """Refuse, before any work, a prediction that could not be written."""
    require_writable(cells, slots, TOOL)
    if use_rep in (slots.points, slots.start, slots.vectors) or (n_layers and layer == slots.name):
        raise ValueError(f"The result {slots.name!r} would overwrite its own input. Pass another key_added.")
    size = 4.0 * n_layers * len(cells) * cells.parts[0].n_vars
    settings.require_memory(
        size, "A dense layer of predicted genes", "Predict fewer cells at a time with write_genes=True"
    )


def require_same_genes(genes: pd.Index, adata: AnnData) -> None:
    """Counts are scaled by their total over all genes, so even an unused gene would shift the cells."""
    if len(odd := genes.symmetric_difference(adata.var_names)):
        raise ValueError(
            f"The new cells and the training cells have differing genes: {listed(odd, 5)} are in only one of them. "
            "Subset both to their shared genes, train.var_names.intersection(unseen.var_names), and fit on those."
        )
