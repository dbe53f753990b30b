"""The transport engine. It works on arrays, and imports neither anndata, scanpy nor pandas."""

from ._costs import Cost, MatrixCost, PointCloud
from ._coupling import Convergence, ConvergenceWarning, Coupling, SparseCoupling
from ._entropic import EntropicCoupling
from ._factored import FactoredCoupling, solve_factored
from ._neighbors import nearest_neighbors
from ._solve import assign, sinkhorn_divergence, solve, transport_distance
from ._sparse_cost import SparseCost

__all__ = [
    "Convergence",
    "ConvergenceWarning",
    "Cost",
    "Coupling",
    "EntropicCoupling",
    "FactoredCoupling",
    "MatrixCost",
    "PointCloud",
    "SparseCost",
    "SparseCoupling",
    "assign",
    "nearest_neighbors",
    "sinkhorn_divergence",
    "solve",
    "solve_factored",
    "transport_distance",
]
