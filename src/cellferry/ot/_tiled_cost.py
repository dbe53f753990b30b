"""A factored cost of which only some tiles are kept."""

from typing import Any

import numpy as np

from ._costs import Cost, FactoredCost, Index
from ._cpu.tiled_kernel import TiledKernel
from ._kernel import Kernel, Tiles
from ._types import Device


class TiledCost(FactoredCost):
    """Its kernel is that of `whole`, times the weight of each pair's tile. `whole` brings its own bans."""

    is_dense = False

    def __init__(self, whole: Cost, tiles: Tiles) -> None:
        assert isinstance(whole, FactoredCost)
        super().__init__(whole.left, whole.right, whole.rows, whole.columns, unit=whole.unit, root=whole.root)
        self.whole, self.tiles = whole, tiles

    def kernel(self, epsilon: float, dtype: Any = np.float32, device: Device = "cpu") -> Kernel:
        return TiledKernel(self.whole.layout(dtype), self.tiles, epsilon)

    def stored_if_faster(self) -> Cost:
        return self

    def _part(self, rows: Index, columns: Index) -> Cost:
        tiles = Tiles(self.tiles.rows[rows], self.tiles.columns[columns], self.tiles.weights)
        return TiledCost(self.whole.take(rows, columns), tiles)

    def _transposed(self) -> Cost:
        return TiledCost(self.whole.T, Tiles(self.tiles.columns, self.tiles.rows, self.tiles.weights.T.tocsr()))
