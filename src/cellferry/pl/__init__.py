"""Plots of an integration and of its couplings. None of them changes the AnnData."""

from ._coupling import coupling
from ._integration import integration
from ._matches import matches

__all__ = ["coupling", "integration", "matches"]
