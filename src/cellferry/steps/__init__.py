"""The interchangeable parts of a pipeline. They work on arrays.

A matching couples two sets of cells. A last step turns `Batches` into an `Integration`.
"""

from ._batches import Batches, Integration
from ._gromov import Gromov
from ._matching import Matching, Pair
from ._projection import BarycentricProjection
from ._transport import Transport
from ._two_stage import HubTransport

__all__ = ["BarycentricProjection", "Batches", "Gromov", "HubTransport", "Integration", "Matching", "Pair", "Transport"]
