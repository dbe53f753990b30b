"""Type names shared across the package."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Device = Literal["cpu", "cuda"]
Metric = Literal["sqeuclidean", "euclidean", "cosine", "correlation"]
type Seed = int | np.random.Generator | None
