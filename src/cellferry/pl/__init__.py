"""Plots of an integration and of its couplings. None of them changes the AnnData."""

from ._coupling import coupling
from ._integration import integration
from ._mapping import imputed_genes, mapped_cells
from ._matches import matches
from ._slices import slices

__all__ = ["coupling", "imputed_genes", "integration", "mapped_cells", "matches", "slices"]
