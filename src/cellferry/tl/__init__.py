"""Tools: functions that read an AnnData and write their result into it."""

from ._labels import transfer_labels
from ._mnn import embed_mnn, mnn_correct
from ._translate import translate
from ._transport import transport_correct, transport_map

__all__ = ["embed_mnn", "mnn_correct", "transfer_labels", "translate", "transport_correct", "transport_map"]
