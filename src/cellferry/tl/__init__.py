"""Tools: functions that read an AnnData and write their result into it."""

from ._transport import transport_correct, transport_map

__all__ = ["transport_correct", "transport_map"]
