"""Scores that judge an integration. For the full scIB panel, use scib-metrics."""

from ._before_after import before_after
from ._coupling_table import coupling_table
from ._foscttm import foscttm
from ._held_out import HeldOut, held_out_patients
from ._held_out_genes import held_out_genes
from ._held_out_response import held_out_response
from ._held_out_time import held_out_time
from ._label_transfer import label_transfer_accuracy
from ._lisi import batch_lisi, label_lisi, lisi
from ._neighbors_kept import neighbors_kept
from ._two_sample import energy_distance, mmd

__all__ = [
    "HeldOut",
    "batch_lisi",
    "before_after",
    "coupling_table",
    "energy_distance",
    "foscttm",
    "held_out_genes",
    "held_out_patients",
    "held_out_response",
    "held_out_time",
    "label_lisi",
    "label_transfer_accuracy",
    "lisi",
    "mmd",
    "neighbors_kept",
]
