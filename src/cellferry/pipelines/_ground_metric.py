"""A ground metric learned from the labels of samples."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from .._anndata.cells import Cells, Data, Keys, as_keys
from .._anndata.loadings import loadings_of, require_same_pca
from .._anndata.results import Slots, require_writable, write
from .._anndata.samples import Samples
from .._anndata.space import Representation, Space
from ..ot._devices import require_device
from ..ot._types import Array, Device
from ..steps._patients.distances import SampleDistance
from ..steps._patients.learning import MetricLearner, Penalty
from ._params import params_of

_TOOL = "GroundMetric"


@dataclass(kw_only=True)
class GroundMetric:
    """Learns distances between cells that tell classes of samples apart, as `cellferry.tl.learn_ground_metric` does.

    >>> model = GroundMetric(rank=2).fit(cohort, "sample", "disease")
    >>> model.distances({"cohort": cohort, "new": new}, "sample")
    """

    default_key: ClassVar[str] = "ggml"

    rank: int = MetricLearner.rank
    margin: float = MetricLearner.margin
    penalty: Penalty = MetricLearner.penalty
    strength: float = MetricLearner.strength
    learning_rate: float = MetricLearner.learning_rate
    max_iter: int = MetricLearner.max_iter
    min_gain: float = MetricLearner.min_gain
    max_cells: int | None = MetricLearner.max_cells
    use_rep: str | None = None
    layer: str | None = None
    mask_var: str | Array | None = None
    n_pcs: int | None = None
    key_added: str | None = None
    device: Device = "cpu"
    record_: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)
    """After `fit` or `load`, what uns holds."""

    @property
    def learner(self) -> MetricLearner:
        """The step that learns, on arrays."""
        require_device(self.device)
        return MetricLearner(**{option.name: getattr(self, option.name) for option in fields(MetricLearner)})

    @property
    def representation(self) -> Representation:
        """Where the coordinates are read."""
        return Representation(self.use_rep, self.layer, self.mask_var, self.n_pcs)

    def fit(self, adata: Data, sample_key: Keys, label_key: str) -> Self:
        """Learn from the labelled samples, and write every cell's place in the learned space."""
        cells, learner = Cells.of(adata), self.learner
        slots, samples = self._slots(cells), Samples.of(cells, sample_key)
        labels, classes = samples.classes(label_key)
        space, points = self.representation.fit(cells, np.zeros(len(cells), int))
        clouds, labels = samples.clouds(points).take(np.flatnonzero(labels >= 0)), labels[labels >= 0]
        learned = learner.fit(clouds, labels)
        means = clouds.means @ learned.projection
        record = learned._asdict() | {
            "params": params_of(self, label_key=label_key) | {"sample_key": np.array(as_keys(sample_key), object)},
            "space": space.to_uns(),
            "classes": np.array(classes, object),
            "class_means": np.array([means[labels == code].mean(0) for code in range(len(classes))]),
            **loadings_of(cells, self.use_rep, space.n_dims),
        }
        write(cells, slots, _TOOL, record, obsm={slots.points: _projected(points, record)})
        self.record_ = record
        return self

    @classmethod
    def load(cls, adata: Data, key: str = default_key) -> Self:
        """The model that an earlier fit stored."""
        record = Slots.of(key).record(Cells.of(adata).parts[0])
        if record["tool"] != _TOOL:
            raise ValueError(f"The result {key!r} is of {record['tool']}, not a ground metric.")
        names = {option.name for option in fields(MetricLearner)} | {"use_rep", "n_pcs"}
        params = {"max_cells": None} | record["params"]  # None is not stored
        model = cls(**{name: value for name, value in params.items() if name in names}, key_added=key)
        model.record_ = record
        return model

    @property
    def record(self) -> dict[str, Any]:
        """`record_`, or an error if there is none yet."""
        if self.record_ is None:
            raise ValueError("This GroundMetric is not fitted. Call fit or load first.")
        return self.record_

    def transform(self, adata: Data, *, layer: str | None = None) -> None:
        """Write the places of new cells. They need neither labels nor samples."""
        cells = Cells.of(adata)
        slots = self._slots(cells)
        write(cells, slots, _TOOL, self.record, obsm={slots.points: self._place(cells, layer)})

    def distances(self, adata: Data, sample_key: Keys = None, *, layer: str | None = None) -> pd.DataFrame:
        """The exact distances under this metric between all samples, seen or not. Nothing is written."""
        samples = Samples.of(Cells.of(adata), sample_key)
        matrix = SampleDistance(device=self.device).matrix(samples.clouds(self._place(samples.cells, layer)))
        return pd.DataFrame(matrix, samples.names, samples.names)

    def _slots(self, cells: Cells) -> Slots:
        slots = Slots.of(self.default_key if self.key_added is None else self.key_added)
        require_writable(cells, slots, _TOOL)
        if self.use_rep == slots.points:
            raise ValueError(f"The result {slots.name!r} would overwrite its own input. Pass another key_added.")
        return slots

    def _place(self, cells: Cells, layer: str | None) -> Array:
        space = Space.from_uns(self.record["space"])
        points = space.place(cells, layer)
        require_same_pca(self.record, cells, space.use_rep)
        return _projected(points, self.record)


def _projected(points: Array, record: dict[str, Any]) -> Array:
    return (points @ record["projection"]).astype(points.dtype)
