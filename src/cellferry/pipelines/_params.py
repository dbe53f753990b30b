"""A pipeline's options, as uns can hold them."""

from dataclasses import fields
from numbers import Real
from typing import Any

import numpy as np


def params_of(pipeline: Any, **more: Any) -> dict[str, Any]:
    """Its options and `more`, but for those that are None. One that is an object is only named."""
    given = {option.name: getattr(pipeline, option.name) for option in fields(pipeline) if option.init} | more
    return {name: _storable(value) for name, value in given.items() if value is not None}


def _storable(value: Any) -> Any:
    if isinstance(value, str | bool | int | float | np.number | np.bool_):
        return value
    if (
        isinstance(value, tuple | list | np.ndarray)
        and len(value) == 2
        and all(isinstance(v, Real | None) for v in value)
    ):
        return np.array([np.inf if side is None else side for side in value], float)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
