"""Tools: functions that read an AnnData and write their result into it."""

from ._labels import transfer_labels
from ._mapped import impute_genes, map_labels, spot_proportions
from ._mapping import spatial_map
from ._mnn import embed_mnn, mnn_correct
from ._slices import align_slices, consensus_slice, stack_slices, transform_points
from ._translate import translate
from ._transport import transport_correct, transport_map

__all__ = [
    "align_slices",
    "consensus_slice",
    "embed_mnn",
    "impute_genes",
    "map_labels",
    "mnn_correct",
    "spatial_map",
    "spot_proportions",
    "stack_slices",
    "transfer_labels",
    "transform_points",
    "translate",
    "transport_correct",
    "transport_map",
]
