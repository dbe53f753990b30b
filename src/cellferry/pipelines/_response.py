"""Prediction of how unseen cells respond to a treatment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
from anndata import AnnData

from .._anndata.cells import Cells, Data, Keys, as_keys, listed
from .._anndata.conditions import Conditions
from .._anndata.expression import Expression, shared_genes
from .._anndata.loadings import loadings_of
from .._anndata.results import Slots
from .._anndata.space import Representation, Space
from .._log import info
from ..ot._checks import require_choice, require_count, require_positive
from ..ot._devices import require_device
from ..ot._types import Array, Device, Seed
from ..steps import BlendedMap, ConvexMap, EntropicMap, FactoredMap, GaussianMap, MongeGapMap, TransportMap
from ..steps._response.cohort import FEWEST_CELLS, Cohort
from ..steps._response.composition import RHO
from ..steps._response.decoder import GeneDecoder
from ..steps._response.novelty import Novelty
from ._params import params_of
from ._response_model import Genes, ResponseModel, ResponseSlots, one, require_room, require_same_genes

Method = Literal["factored", "gaussian", "entropic", "blended", "convex", "monge_gap"] | TransportMap
_MAPS: dict[str, Callable[[], TransportMap]] = {
    "factored": FactoredMap,
    "gaussian": GaussianMap,
    "entropic": EntropicMap,
    "blended": BlendedMap,
    "convex": ConvexMap,
    "monge_gap": MongeGapMap,
}
_MOST_DIMENSIONS = 1024


@dataclass(kw_only=True)
class ResponsePrediction:
    """Learns maps from control cells to treated ones. The options are those of `cellferry.tl.predict_response`.

    >>> model = ResponsePrediction(sample_key="patient").fit(train, "condition", control="control")
    >>> model.predict(unseen)
    """

    default_key: ClassVar[str] = "response"

    method: Method = "factored"
    sample_key: Keys = None
    write_genes: bool = False
    rho: float | None = RHO
    max_cells: int | None = 50_000
    use_rep: str | None = None
    layer: str | None = None
    mask_var: str | Array | None = None
    n_pcs: int | None = None
    key_added: str | None = None
    rng: Seed = 0
    device: Device = "cpu"
    models_: dict[str, ResponseModel] = field(default_factory=dict, init=False, repr=False, compare=False)
    """After `fit`, each treatment's model, under the key that its predictions get."""

    def fit(self, train: Data, condition_key: str, *, control: Any, treated: Any = None) -> Self:
        """Learn a map for each treatment. `train` is left as it is."""
        cells, method = Cells.of(train), self._checked_method()
        conditions = Conditions.of(cells, condition_key, control, treated)
        keys = self._keys(conditions, treated)
        pairs = [conditions.pairs(cells, name, self.sample_key) for name in conditions.treatments]
        # One group, so that the genes that respond count as variable.
        reader = Representation(self.use_rep, self.layer, self.mask_var, self.n_pcs)
        space, points = reader.fit(cells, np.zeros(len(cells), int))
        if space.n_dims > _MOST_DIMENSIONS:
            raise ValueError(
                f"Maps are fitted in at most {_MOST_DIMENSIONS} dimensions, not {space.n_dims}. Leave use_rep out to "
                "use PCs, and pass write_genes=True for predictions in genes."
            )
        expression, seed = self._expression(cells, space), int(np.random.default_rng(self.rng).integers(2**31))
        details = {
            "params": self._params(condition_key),
            "control": conditions.control,
            "first_pc": loadings_of(cells, self.use_rep, 1),
            "all_treatments": np.array(sorted(set(conditions.labels.categories) - {conditions.control}), object),
        }
        # An embedding of the user's must serve new cells that have other genes, or none.
        models, read = {}, None if expression is None or space.axes is None else expression.read
        for key, name, rows in zip(keys, conditions.treatments, pairs, strict=True):
            cohort, genes = Cohort.of(points, rows, self.rho, self.max_cells), None
            info(f"fitting {name!r} on {sum(map(len, cohort.rows))} cells in {len(rows)} samples")
            if expression is not None:
                decoder = GeneDecoder.fit(cohort, expression.read, len(cells), np.random.default_rng(seed))
                genes = Genes(expression.genes, expression.target_sum, self.use_rep == "X", decoder)
            fitted = method.fit(cohort.samples, rng=seed, device=self.device)
            novelty = Novelty.of(points, cohort.rows[0], read, np.random.default_rng(seed), self.device)
            models[key] = ResponseModel(
                space, fitted, novelty, genes, details | {"treatment": name, "n_samples": len(rows)}
            )
        self.models_ = models
        return self

    def predict(self, unseen: AnnData) -> None:
        """Write each treatment's prediction, and its model, into `unseen`."""
        if not self.models_:
            raise ValueError("There is no map yet. Call fit first.")
        cells, models = one(unseen, "unseen"), {ResponseSlots(key): model for key, model in self.models_.items()}
        for slots in models:
            require_room(cells, slots, self.use_rep, self.layer, self.write_genes * len(models))
        entries = [
            model.predict(cells, slots, self.layer, self.write_genes, self.device) for slots, model in models.items()
        ]
        for (slots, model), values in zip(models.items(), entries, strict=True):
            model.write(cells, slots, self.layer, values)

    def fit_predict(
        self, train: Data, unseen: AnnData, condition_key: str, *, control: Any, treated: Any = None
    ) -> None:
        """`fit` and `predict`, after the checks that need no fit."""
        cells, new = Cells.of(train), one(unseen, "unseen")
        keys = self._keys(Conditions.of(cells, condition_key, control, treated), treated)
        for key in keys:
            require_room(new, ResponseSlots(key), self.use_rep, self.layer, self.write_genes * len(keys))
        if self.use_rep in (None, "X") or self.write_genes:
            require_same_genes(shared_genes(cells.parts), unseen)
        self.fit(train, condition_key, control=control, treated=treated).predict(unseen)

    def _checked_method(self) -> TransportMap:
        require_device(self.device)
        if self.rho is not None:
            require_positive(self.rho, "rho")
        if self.max_cells is not None:
            require_count(self.max_cells, "max_cells", FEWEST_CELLS)
        if isinstance(self.method, TransportMap):
            return self.method
        require_choice(self.method, tuple(_MAPS), "method, unless it is a map from cellferry.steps,")
        return _MAPS[self.method]()

    def _keys(self, conditions: Conditions, treated: Any) -> list[str]:
        key, names = (
            Slots.of(self.default_key if self.key_added is None else self.key_added).name,
            conditions.treatments,
        )
        if len(names) == 1 and (isinstance(treated, str) or not np.iterable(treated)):
            return [key]
        keys = [f"{key}_{name.replace('/', '_')}" for name in names]
        if len(set(keys)) < len(keys):
            raise ValueError(f"Some of {listed(names)} differ only by '/', which a key cannot hold. Rename them.")
        return keys

    def _expression(self, cells: Cells, space: Space) -> Expression | None:
        if self.layer is None and any(part.X is None or not part.n_vars for part in cells.parts):
            return None
        genes = shared_genes(cells.parts)
        return Expression.of(cells, genes, self.layer, space.target_sum, as_given=self.use_rep == "X")

    def _params(self, condition_key: str) -> dict[str, Any]:
        return params_of(self) | {
            "condition_key": condition_key,
            "sample_key": np.array(as_keys(self.sample_key), object),
            "method": str(self.method),
        }
