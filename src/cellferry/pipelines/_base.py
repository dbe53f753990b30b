"""What every integration does around its last step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from .._anndata.cells import Cells, Data, Design, Keys, as_keys, listed, name_of
from .._anndata.expression import Expression, require_room_for_layers, shared_genes
from .._anndata.results import Slots, require_writable, write
from .._anndata.source import matrix_of
from .._anndata.space import Representation, Space
from .._log import info, warn
from ..ot._types import Array, Device, Seed
from ..steps import BarycentricProjection, Batches, Integration
from ..steps._neighborhoods import NEIGHBORS, mixing
from ._gene_layers import corrected_layers
from ._params import params_of

type LastStep = Callable[[Batches], Integration]


@dataclass(kw_only=True)
class Pipeline(ABC):
    """Shared genes → PCA → a last step, with the result written to the AnnData."""

    default_key: ClassVar[str]
    needs_batches: ClassVar[bool] = True
    """Whether the last step has nothing to do on a single batch."""

    use_rep: str | None = None
    layer: str | None = None
    mask_var: str | Array | None = None
    n_pcs: int | None = None
    label_key: str | None = None
    key_added: str | None = None
    rng: Seed = 0
    device: Device = "cpu"
    coupling_: sparse.csr_matrix | None = field(default=None, init=False, repr=False, compare=False)
    """After `fit`, cells × cells in the input's order. Several AnnData objects have no obsp to share."""

    @abstractmethod
    def last_step(self) -> LastStep:
        """The step that these options describe."""

    def fit(self, data: Data, batch_key: Keys = None) -> Self:
        """Integrate, and write the result into `data`.

        `data` is one AnnData with its batches in the column or columns `batch_key`, or a list or dict of
        AnnData objects, each of them a batch (or several, with `batch_key`).
        """
        cells, slots, step = Cells.of(data), self._slots, self.last_step()
        if batch_key is None and len(cells.parts) == 1:
            raise TypeError("One AnnData needs a batch_key.")
        design = self._design(cells, batch_key)
        self._check(cells, design)
        space, batches = self._represent(cells, design)
        result = _integrate(step, batches, self.needs_batches)
        entries, record = self._outputs(cells, batches, result)
        record |= {"params": self._params(batch_key), "space": space.to_uns(), "n_obs": len(cells)}
        self.coupling_ = entries["obsp"].get(slots.coupling)
        write(cells, slots, type(self).__name__, record, **entries)
        return self

    @property
    def _slots(self) -> Slots:
        return Slots.of(self.default_key if self.key_added is None else self.key_added)

    @property
    def _representation(self) -> Representation:
        return Representation(self.use_rep, self.layer, self.mask_var, self.n_pcs)

    def _design(self, cells: Cells, batch_key: Keys) -> Design:
        return Design.of(cells, batch_key, self.label_key)

    def _check(self, cells: Cells, design: Design) -> None:
        """Refuse what can be refused before the work."""
        require_writable(cells, self._slots, type(self).__name__)
        if self.use_rep in (self._slots.points, self._slots.start) or self.layer == self._slots.name:
            raise ValueError(f"The result {self._slots.name!r} would overwrite its own input. Pass another key_added.")

    def _represent(self, cells: Cells, design: Design) -> tuple[Space, Batches]:
        space, points = self._representation.fit(cells, design.codes)
        return space, design.batches(points)

    def _outputs(self, cells: Cells, batches: Batches, result: Integration) -> tuple[dict[str, Any], dict[str, Any]]:
        """The entries for `write`, and the record for uns."""
        slots, record = self._slots, dict(result.details)
        entries: dict[str, Any] = {
            "obsm": {slots.points: result.points.take(batches.places, axis=0)},
            "obs": {},
            "obsp": {},
        }
        if result.matched is not None:
            entries["obs"][slots.matched] = result.matched[batches.places].astype(np.float32)
            info(f"{np.mean(result.matched < 0.5):.0%} of the cells are poorly matched in other batches")
        if result.coupling is not None:
            entries["obsp"][slots.coupling] = batches.graph_in_input_order(result.coupling.astype(np.float32))
        if batches.shared_space:
            entries["obsm"][slots.start] = batches.points.take(batches.places, axis=0)
        if len(batches.sizes) > 1:
            after = record["mixing_after"] = mixing(result.points, batches.codes)
            before = record["mixing_before"] = mixing(batches.points, batches.codes) if batches.shared_space else 0.0
            info(f"mixing of the batches (0 is apart, 1 is even): {before:.2f} before, {after:.2f} after")
        return entries, record

    def _params(self, batch_key: Keys) -> dict[str, Any]:
        return params_of(self) | ({"batch_key": np.array(as_keys(batch_key), object)} if as_keys(batch_key) else {})


@dataclass(kw_only=True)
class Correction(Pipeline):
    """A pipeline whose result stays in the space of its input, and so can be carried to the genes."""

    reference: Any = None
    write_genes: bool = False

    def _design(self, cells: Cells, batch_key: Keys) -> Design:
        return Design.of(cells, batch_key, self.label_key, self.reference)

    def _check(self, cells: Cells, design: Design) -> None:
        super()._check(cells, design)
        if self.write_genes:
            may_be_lazy = not isinstance(self.last_step(), BarycentricProjection)
            require_room_for_layers([matrix_of(part, self.layer) for part in cells.parts], may_be_lazy)

    def _outputs(self, cells: Cells, batches: Batches, result: Integration) -> tuple[dict[str, Any], dict[str, Any]]:
        entries, record = super()._outputs(cells, batches, result)
        if self.write_genes:
            expression = Expression.of(cells, shared_genes(cells.parts), self.layer, as_given=self.use_rep == "X")
            entries["layers"] = {self._slots.name: corrected_layers(expression, batches, result)}
            info("corrected genes are for plots and clustering; test for differential expression on the counts")
        return entries, record

    def _params(self, batch_key: Keys) -> dict[str, Any]:
        return super()._params(batch_key) | ({} if self.reference is None else {"reference": name_of(self.reference)})


@dataclass(kw_only=True)
class CustomCorrection(Correction):
    """Runs your own last step: any function from `steps.Batches` to a `steps.Integration` in the same space."""

    default_key: ClassVar[str] = "corrected"

    step: LastStep

    def last_step(self) -> LastStep:
        """The given step."""
        return self.step


def _integrate(step: LastStep, batches: Batches, needs_batches: bool) -> Integration:
    n = len(batches.rows)
    if len(batches.sizes) == 1:
        warn(f"There is only one batch, {batches.names[0]!r}, so there was nothing to integrate.")
        if needs_batches:
            return Integration(batches.points, np.zeros(n), sparse.csr_matrix((n, n)))
    if small := [name for name, size in zip(batches.names, batches.sizes, strict=True) if size < NEIGHBORS]:
        warn(f"The batches {listed(sorted(small))} have fewer than {NEIGHBORS} cells, so their correction is rough.")
    result = step(batches)
    if result.points.shape[0] != n or not np.isfinite(result.points).all():
        raise ValueError(f"The last step must return finite coordinates for each of the {n} cells.")
    return result
