"""Plots of an integration and of its couplings. None of them changes the AnnData."""

from ._coupling import coupling
from ._ground_metric import ground_metric, metric_genes, training_curve
from ._integration import integration
from ._mapping import imputed_genes, mapped_cells
from ._matches import matches
from ._response import response, response_genes
from ._samples import sample_distances, samples
from ._sankey import sankey, transitions
from ._slices import slices
from ._trajectory import gene_trends, trajectory

__all__ = [
    "coupling",
    "gene_trends",
    "ground_metric",
    "imputed_genes",
    "integration",
    "mapped_cells",
    "matches",
    "metric_genes",
    "response",
    "response_genes",
    "sample_distances",
    "samples",
    "sankey",
    "slices",
    "training_curve",
    "trajectory",
    "transitions",
]
