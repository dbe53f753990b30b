"""The transport engine. It works on arrays, and imports neither anndata, scanpy nor pandas."""

from ._costs import Cost, MatrixCost, PointCloud
from ._coupling import Convergence, ConvergenceWarning, Coupling, SparseCoupling
from ._entropic import EntropicCoupling
from ._factored import FactoredCoupling, solve_factored
from ._geodesic import geodesic_cost, geodesic_distances, landmark_mds, mesh_graph, neighbor_graph
from ._gromov.barycenter import GromovBarycenter, gromov_barycenter
from ._gromov.coupling import GromovCoupling
from ._gromov.geometry import FactoredGeometry, Geometry, MatrixGeometry
from ._gromov.problem import GromovLoss
from ._gromov.solve import solve_gromov
from ._low_rank_coupling import LowRankCoupling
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
    "FactoredGeometry",
    "Geometry",
    "GromovBarycenter",
    "GromovCoupling",
    "GromovLoss",
    "LowRankCoupling",
    "MatrixCost",
    "MatrixGeometry",
    "PointCloud",
    "SparseCost",
    "SparseCoupling",
    "assign",
    "geodesic_cost",
    "geodesic_distances",
    "gromov_barycenter",
    "landmark_mds",
    "mesh_graph",
    "nearest_neighbors",
    "neighbor_graph",
    "sinkhorn_divergence",
    "solve",
    "solve_factored",
    "solve_gromov",
    "transport_distance",
]
