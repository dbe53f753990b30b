"""The interchangeable parts of a pipeline. They work on arrays.

A matching couples two sets of cells. A last step turns `Batches` into an `Integration`.
"""

from ._batches import Batches, Integration
from ._embedding import JointEmbedding
from ._gromov import Gromov
from ._matching import Matching, Pair
from ._neighbor_matchings import BalancedNeighbors, MutualNeighbors
from ._projection import BarycentricProjection
from ._response.base import FittedMap, Sample, TransportMap
from ._response.blend import BlendedMap
from ._response.entropic import EntropicMap, FactoredMap
from ._response.gaussian import GaussianMap
from ._response.networks import ConvexMap, MongeGapMap
from ._transport import Transport
from ._two_stage import HubTransport
from ._vectors import CorrectionVectors

__all__ = [
    "BalancedNeighbors",
    "BarycentricProjection",
    "Batches",
    "BlendedMap",
    "ConvexMap",
    "CorrectionVectors",
    "EntropicMap",
    "FactoredMap",
    "FittedMap",
    "GaussianMap",
    "Gromov",
    "HubTransport",
    "Integration",
    "JointEmbedding",
    "Matching",
    "MongeGapMap",
    "MutualNeighbors",
    "Pair",
    "Sample",
    "Transport",
    "TransportMap",
]
