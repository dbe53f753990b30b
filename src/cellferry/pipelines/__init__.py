"""The models: each a short chain of steps, from AnnData to AnnData."""

from ._translation import Translation
from ._transport import TransportCorrection

__all__ = ["Translation", "TransportCorrection"]
