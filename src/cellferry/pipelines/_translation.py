"""Translation between modalities that share few features or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._anndata.cells import Cells, Design, listed
from .._anndata.expression import Expression, shared_genes, unique_genes
from .._anndata.results import Slots, require_writable, write
from .._anndata.space import Representation
from .._anndata.translated import plan_slots
from .._settings import settings
from ..ot import Coupling
from ..ot._coupling import safe_inverse
from ..ot._gromov.solve import ALPHA
from ..ot._solve import Rho
from ..ot._threads import blocks
from ..ot._types import Array, Device, Seed
from ..steps import Gromov, Pair
from ..steps._joint import joint_embedding
from ..steps._matching import matched_shares
from ..steps._projection import guides_of, projected
from ..steps._representation import dense
from ._params import params_of

type Either[T] = T | tuple[T, T]
"""One value for both modalities, or a tuple of the source's and the target's."""
type Names = bool | Sequence[str]
_TOOL, _TARGET = "Translation", "Translation (as its target)"
_FEWEST_CELLS = 5


@dataclass(kw_only=True)
class Translation:
    """Carries the cells of one modality into another. The options are those of `cellferry.tl.translate`.

    >>> coupling = Translation(label_key="cell_type").fit(atac, rna).coupling_
    """

    default_key: ClassVar[str] = "translated"

    shared: Names | Mapping[str, str] = False
    label_key: str | None = None
    impute: Names = False
    joint: bool = False
    use_rep: Either[str | None] = None
    layer: Either[str | None] = None
    mask_var: Either[str | Array | None] = None
    n_pcs: Either[int | None] = None
    alpha: float | None = None
    epsilon: float | None = None
    rho: Rho = Gromov.rho
    n_starts: int = Gromov.n_starts
    tol: float = Gromov.tol
    max_iter: int = Gromov.max_iter
    key_added: str | None = None
    rng: Seed = 0
    device: Device = "cpu"
    coupling_: Coupling | None = field(default=None, init=False, repr=False, compare=False)
    """After `fit`, source cells × target cells in the inputs' order."""

    def fit(self, source: AnnData, target: AnnData) -> Self:
        """Match the two modalities, and write the result into `source`. Only `joint` writes into `target`."""
        cells, slots = (
            Cells.of([source, target]),
            Slots.of(self.default_key if self.key_added is None else self.key_added),
        )
        sides, readers = [Cells.of(part) for part in cells.parts], self._representations()
        self._check(cells, slots, readers)
        wanted = self._imputed_features(source, target)
        features, labels = self._shared_features(sides, readers), self._labels(cells)
        x, y = (reader.fit(side, np.zeros(len(side), int))[1] for reader, side in zip(readers, sides, strict=True))
        alpha = (1.0 if features is None else ALPHA) if self.alpha is None else self.alpha
        options = {
            name: getattr(self, name) for name in ("epsilon", "rho", "n_starts", "tol", "max_iter", "rng", "device")
        }
        match = Gromov(alpha=alpha, **options).explain(Pair(x, y, labels, features=features))
        coupling, sent = match.coupling, match.coupling.marginals[0]
        guides = guides_of(x, sent > 0)
        obsm: dict[str, Array] = {slots.points: projected(coupling, guides, x, y, shared=False).astype(np.float32)}
        obs = {
            slots.matched: matched_shares(sent).astype(np.float32),
            f"{slots.name}_stability": match.stability.astype(np.float32),
        }
        record, plan = plan_slots(coupling, target, slots)
        record |= {"params": self._params()} | match.details
        if wanted is not None:
            obsm[slots.imputed] = _imputed(coupling, guides, _expression(sides[1], readers[1], wanted))
            record["imputed_features"] = target.var_names[wanted].to_numpy(object)
        if self.joint:
            bases = (geometry.basis for geometry in match.geometries)
            obsm[slots.joint], other = joint_embedding(coupling, *bases)
            write(sides[1], slots, _TARGET, {"params": record["params"]}, obsm={slots.joint: other})
        write(sides[0], slots, _TOOL, record, obsm=obsm | plan, obs=obs)
        self.coupling_ = coupling
        return self

    def _representations(self) -> list[Representation]:
        given = [getattr(self, option.name) for option in fields(Representation)]
        if any(isinstance(value, list) for value in (self.use_rep, self.layer, self.n_pcs)):
            raise ValueError("To give each modality its own use_rep, layer or n_pcs, pass a tuple and not a list.")
        if any(isinstance(value, tuple) and len(value) != 2 for value in given):
            raise ValueError(
                "A tuple gives use_rep, layer, mask_var or n_pcs for the source and the target, so has two."
            )
        return [
            Representation(*(value[side] if isinstance(value, tuple) else value for value in given)) for side in (0, 1)
        ]

    def _check(self, cells: Cells, slots: Slots, readers: list[Representation]) -> None:
        require_writable(Cells.of(cells.parts[0]), slots, _TOOL)
        if self.joint:
            require_writable(Cells.of(cells.parts[1]), slots, _TARGET)
        if min(part.n_obs for part in cells.parts) < _FEWEST_CELLS:
            raise ValueError(f"Each modality needs at least {_FEWEST_CELLS} cells to have a shape.")
        if readers[0].use_rep in (slots.points, slots.joint) or readers[1].use_rep == slots.joint:
            raise ValueError(f"The result {slots.name!r} would overwrite its own input. Pass another key_added.")
        if self.shared is False and self.alpha not in (None, 1):
            raise ValueError("alpha weighs the shapes against shared features, so it needs shared=.")

    def _labels(self, cells: Cells) -> tuple[Array, Array] | None:
        if (codes := Design.of(cells, None, self.label_key).labels) is None:
            return None
        own, other = (codes[rows] for rows in cells.slices)
        if not np.any(np.intersect1d(own, other) >= 0):
            raise ValueError(f"The modalities have no value of obs[{self.label_key!r}] in common.")
        return own, other

    def _shared_features(self, sides: list[Cells], readers: list[Representation]) -> tuple[Array, Array] | None:
        """Each in standard deviations from its modality's mean, since the assays' units differ."""
        if self.shared is False:
            return None
        parts = sides[0].parts + sides[1].parts
        names = shared_genes(parts) if self.shared is True else _as_names(self.shared)
        if not len(names):
            raise ValueError("The modalities share no var_names. Pair their features with shared={source: target}.")
        partners = list(self.shared.values()) if isinstance(self.shared, Mapping) else names
        settings.require_memory(8.0 * len(names) * sum(map(len, sides)), "The shared features", "Name fewer")
        standardized = []
        for side, reader, own, role in zip(sides, readers, (names, partners), ("source", "target"), strict=True):
            expression = _expression(side, reader, _positions(side.parts[0], own, role))
            values = np.concatenate([dense(block) for _, block in expression.read()]).astype(float)
            standardized.append((values - values.mean(0)) * safe_inverse(values.std(0)))
        return standardized[0], standardized[1]

    def _imputed_features(self, source: AnnData, target: AnnData) -> Array | None:
        if self.impute is False:
            return None
        columns = (
            np.arange(target.n_vars) if self.impute is True else _positions(target, _as_names(self.impute), "target")
        )
        settings.require_memory(
            4.0 * source.n_obs * len(columns), "The imputed modality", "Name fewer features in impute"
        )
        return columns

    def _params(self) -> dict[str, Any]:
        names = {
            name: np.array([str(side) for side in getattr(self, name)], object)
            for name in ("use_rep", "layer")
            if isinstance(getattr(self, name), tuple)
        }
        return params_of(self) | names


def _as_names(names: Any) -> list[str]:
    if not np.iterable(names):
        raise ValueError(f"shared and impute must be True, False or names of features, not {names!r}.")
    return [names] if isinstance(names, str) else list(names)


def _positions(adata: AnnData, names: Any, role: str) -> Array:
    columns = unique_genes(adata).get_indexer(names)
    if not len(columns) or columns.min() < 0:
        raise KeyError(
            f"Expected features of the {role}, but its var_names lack {listed(pd.Index(names)[columns < 0])}."
        )
    return columns


def _expression(side: Cells, reader: Representation, columns: Array) -> Expression:
    """Some features, normalised over all of them."""
    return Expression.of(side, side.parts[0].var_names, reader.layer, as_given=reader.use_rep == "X").select(columns)


def _imputed(coupling: Coupling, guides: Array, expression: Expression) -> Array:
    parts = [block for _, block in expression.read()]
    values = sparse.vstack(parts, format="csc") if sparse.issparse(parts[0]) else np.concatenate(parts)
    out = np.empty((len(guides), values.shape[1]), np.float32)
    for columns in blocks(values.shape[1], 512):
        out[:, columns] = coupling.barycenters(values[:, columns])[guides]
    return out
