"""The models: each a short chain of steps, from AnnData to AnnData."""

from ._transport import TransportCorrection

__all__ = ["TransportCorrection"]
