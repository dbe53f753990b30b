"""The layer of corrected genes. Genes that not every object has are left uncorrected."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._anndata.expression import Expression
from .._log import progress
from ..ot._threads import blocks
from ..ot._types import Array
from ..steps import Batches, Integration
from ..steps._genes import GeneShifts


def corrected_layers(expression: Expression, batches: Batches, result: Integration) -> list[Any]:
    """One layer for each object."""
    if result.carry is not None:
        return _carried(expression, batches, result.carry)
    home = result.details.get("reference")
    fixed = batches if home is None else replace(batches, reference=batches.names.index(home))
    moves = (result.points - batches.points)[batches.places]
    return expression.layers(GeneShifts.fit(expression.read, fixed), moves, batches.codes[batches.places])


def _carried(expression: Expression, batches: Batches, carry: Callable[[Array], Array]) -> list[Array]:
    """A cell's genes come from other cells, so this goes by blocks of genes, and in memory."""
    layers, columns = expression.layers(may_be_lazy=False), [source.columns for source in expression.sources]
    cells = expression.cells
    for block in progress(blocks(len(expression.genes), max(16, 2**22 // len(cells))), "Correcting genes"):
        values = np.concatenate([layer.take(own[block], axis=1) for layer, own in zip(layers, columns, strict=True)])
        corrected = carry(values[batches.rows])[batches.places]
        for layer, own, rows in zip(layers, columns, cells.slices, strict=True):
            layer[:, own[block]] = corrected[rows]
    return layers
