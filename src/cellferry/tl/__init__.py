"""Tools: functions that read an AnnData and write their result into it."""

from ._translate import translate
from ._transport import transport_correct, transport_map

__all__ = ["translate", "transport_correct", "transport_map"]
