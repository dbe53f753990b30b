"""The models: each a short chain of steps, from AnnData to AnnData."""

from ._base import CustomCorrection
from ._ground_metric import GroundMetric
from ._mapping import SpatialMapping
from ._mnn import EmbedMNN, MNNCorrection
from ._response import ResponsePrediction
from ._slices import SliceAlignment
from ._temporal import TemporalCoupling
from ._translation import Translation
from ._transport import TransportCorrection

__all__ = [
    "CustomCorrection",
    "EmbedMNN",
    "GroundMetric",
    "MNNCorrection",
    "ResponsePrediction",
    "SliceAlignment",
    "SpatialMapping",
    "TemporalCoupling",
    "Translation",
    "TransportCorrection",
]
