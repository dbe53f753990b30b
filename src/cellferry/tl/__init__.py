"""Tools: functions that read an AnnData and write their result into it."""

from ._ground_metric import apply_ground_metric, learn_ground_metric, rank_metric_genes
from ._growth import growth_prior
from ._interpolate import interpolate_time
from ._labels import transfer_labels
from ._mapped import impute_genes, map_labels, spot_proportions
from ._mapping import spatial_map
from ._mnn import embed_mnn, mnn_correct
from ._response import apply_response, predict_response, rank_response_genes
from ._samples import sample_distances
from ._slices import align_slices, consensus_slice, stack_slices, transform_points
from ._temporal import temporal_coupling
from ._time_genes import driver_genes, gene_trends
from ._trajectories import ancestors, descendants, fate_probabilities, transition_entropy
from ._transitions import compare_transitions, transition_flows, transition_table
from ._translate import translate
from ._transport import transport_correct, transport_map

__all__ = [
    "align_slices",
    "ancestors",
    "apply_ground_metric",
    "apply_response",
    "compare_transitions",
    "consensus_slice",
    "descendants",
    "driver_genes",
    "embed_mnn",
    "fate_probabilities",
    "gene_trends",
    "growth_prior",
    "impute_genes",
    "interpolate_time",
    "learn_ground_metric",
    "map_labels",
    "mnn_correct",
    "predict_response",
    "rank_metric_genes",
    "rank_response_genes",
    "sample_distances",
    "spatial_map",
    "spot_proportions",
    "stack_slices",
    "temporal_coupling",
    "transfer_labels",
    "transform_points",
    "transition_entropy",
    "transition_flows",
    "transition_table",
    "translate",
    "transport_correct",
    "transport_map",
]
