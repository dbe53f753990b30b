"""Integration by matched neighbours."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from .._anndata.cells import Cells, Keys
from ..ot._threads import run_all
from ..steps import Batches, CorrectionVectors, Integration, JointEmbedding
from ..steps._embedding import GraphLayout
from ..steps._linking import MOST_GROUPS
from ..steps._matching import MatchingLike
from ._base import Correction, LastStep, Pipeline
from ._matchings import named_matching


@dataclass(kw_only=True)
class MNNCorrection(Correction):
    """Corrects batches by vectors to their matches. The options are those of `cellferry.tl.mnn_correct`."""

    default_key: ClassVar[str] = "mnn"

    matching: str | MatchingLike = "mnn"
    k: int | None = None
    metric: str | None = None
    n_neighbors: int = CorrectionVectors.n_neighbors
    smoothing: int = CorrectionVectors.smoothing
    prealign: bool = CorrectionVectors.prealign

    def last_step(self) -> LastStep:
        """The matching, followed by correction vectors."""
        matching = named_matching(self.matching, self.device, self.rng, k=self.k, metric=self.metric)
        return CorrectionVectors(matching, self.n_neighbors, self.smoothing, self.prealign, self.rng, self.device)


@dataclass(kw_only=True)
class EmbedMNN(Pipeline):
    """Embeds a joint graph of the batches. The options are those of `cellferry.tl.embed_mnn`."""

    default_key: ClassVar[str] = "embed_mnn"
    needs_batches: ClassVar[bool] = False

    matching: str | MatchingLike = "auto"
    k: int | None = None
    metric: str | None = None
    n_neighbors: int = JointEmbedding.n_neighbors
    layout: GraphLayout = JointEmbedding.layout
    n_components: int = JointEmbedding.n_components
    min_dist: float = JointEmbedding.min_dist
    prealign: bool = JointEmbedding.prealign
    connectivities_: Any = field(default=None, init=False, repr=False, compare=False)
    """After `fit`, the joint graph, in the input's order."""

    def last_step(self) -> LastStep:
        """The matching, followed by the joint graph and its layout."""
        # Mutual matches leave rare types alone. But where batches share a group, they crowd out the small ones.
        few, many = ("mnn", "bbknn") if self.matching == "auto" else (self.matching, self.matching)
        options = self.n_neighbors, self.layout, self.n_components, self.min_dist, self.prealign, self.rng, self.device
        steps = [
            JointEmbedding(
                named_matching(name, self.device, self.rng, also=("auto",), k=self.k, metric=self.metric), *options
            )
            for name in (few, many)
        ]
        return lambda batches: steps[len(batches.sizes) > MOST_GROUPS](batches)

    def _outputs(self, cells: Cells, batches: Batches, result: Integration) -> tuple[dict[str, Any], dict[str, Any]]:
        entries, record = super()._outputs(cells, batches, result)
        assert result.graph is not None
        graphs = run_all(batches.graph_in_input_order, result.graph)
        self.connectivities_ = graphs[0]
        for kind, graph in zip(("connectivities", "distances"), graphs, strict=True):
            entries["obsp"][f"{self._slots.name}_{kind}"] = graph
            record[f"{kind}_key"] = f"{self._slots.name}_{kind}"
        return entries, record

    def _params(self, batch_key: Keys) -> dict[str, Any]:
        """With what scanpy expects of a neighbour graph."""
        return super()._params(batch_key) | {"method": "umap", "use_rep": self._slots.start}
