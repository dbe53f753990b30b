"""Optimal transport for single cells: AnnData in and out, right at its defaults, and fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._settings import MemoryBudgetError, settings

if TYPE_CHECKING:
    from . import datasets, get, metrics, ot, pl, steps, tl
    from .pipelines import (
        CustomCorrection,
        EmbedMNN,
        GroundMetric,
        MNNCorrection,
        ResponsePrediction,
        SliceAlignment,
        SpatialMapping,
        TemporalCoupling,
        Translation,
        TransportCorrection,
    )

__all__ = [
    "CustomCorrection",
    "EmbedMNN",
    "GroundMetric",
    "MNNCorrection",
    "MemoryBudgetError",
    "ResponsePrediction",
    "SliceAlignment",
    "SpatialMapping",
    "TemporalCoupling",
    "Translation",
    "TransportCorrection",
    "datasets",
    "get",
    "metrics",
    "ot",
    "pl",
    "settings",
    "steps",
    "tl",
]


def __getattr__(name: str) -> Any:
    """Import each part on first use."""
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return (
        import_module(f".{name}", __name__) if name.islower() else getattr(import_module(".pipelines", __name__), name)
    )


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
