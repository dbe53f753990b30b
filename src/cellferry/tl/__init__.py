"""Tools: functions that read an AnnData and write their result into it."""

from ._labels import transfer_labels
from ._mapped import impute_genes, map_labels, spot_proportions
from ._mapping import spatial_map
from ._mnn import embed_mnn, mnn_correct
from ._translate import translate
from ._transport import transport_correct, transport_map

__all__ = [
    "embed_mnn",
    "impute_genes",
    "map_labels",
    "mnn_correct",
    "spatial_map",
    "spot_proportions",
    "transfer_labels",
    "translate",
    "transport_correct",
    "transport_map",
]
