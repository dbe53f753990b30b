"""Ground metric learning, as scanpy-style functions."""

import numpy as np
import pandas as pd
from scipy import sparse

from .._anndata.cells import Data, Keys, copy_of
from .._anndata.space import Space
from ..ot._types import Array, Device
from ..pipelines import GroundMetric
from ..steps._patients.learning import Penalty


def learn_ground_metric(
    adata: Data,
    sample_key: Keys,
    label_key: str,
    *,
    rank: int = GroundMetric.rank,
    margin: float = GroundMetric.margin,
    penalty: Penalty = GroundMetric.penalty,
    strength: float = GroundMetric.strength,
    learning_rate: float = GroundMetric.learning_rate,
    max_iter: int = GroundMetric.max_iter,
    min_gain: float = GroundMetric.min_gain,
    max_cells: int | None = GroundMetric.max_cells,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    key_added: str | None = None,
    device: Device = GroundMetric.device,
    copy: bool = False,
) -> Data | None:
    """Learn a distance between cells under which samples of one class are close in transport distance (GGML).

    The training samples will look well separated even if their labels are random. Judge the metric with
    `cellferry.metrics.held_out_patients`.

    Parameters
    ----------
    adata
        An AnnData, or a list or dict of them.
    sample_key
        The column of obs that names the samples, or several. With None, each AnnData is a sample.
    label_key
        A column with one class for each sample. Samples with NaN or "unknown" are placed, but not learned from.
    rank
        The most dimensions that the learned space has.
    margin
        How much nearer a sample should be to its own class, relative to the mean distance at the start.
    penalty, strength
        The norm of the projection that is added to the loss, and its value at the start. "frobenius" shrinks the
        whole, "l1" drops input dimensions, and "nuclear" drops learned ones.
    learning_rate, max_iter
        The size of the gradient steps, and the limit on their number.
    min_gain
        Stop once a step gains less than this share of what the best step gained, or no loss is left. 0 takes all
        `max_iter` steps, which fits the training samples better, and new ones usually worse.
    max_cells
        The steps see at most this many cells of each sample; None takes all. No sample is dropped.
    use_rep, layer, mask_var, n_pcs
        As in `transport_correct`. Each dimension is standardised, so its units do not matter.
    key_added
        Replaces "ggml" in the keys below.
    device
        Where `GroundMetric.distances` compares large samples. The steps run on the CPU.
    copy
        Leave the input as it is, and return a copy with the result.

    Returns
    -------
    None, or the copy. It writes:

    `obsm["X_ggml"]`
        The cells in the learned space, whose Euclidean distance is the metric. Its strongest axis is first.
    `uns["ggml"]`
        The `projection` (input dimensions × learned ones), the `loss` and `penalty` at each step, the parameters,
        and all that `apply_ground_metric` and `rank_metric_genes` need.
    """
    options = {name: value for name, value in locals().items() if name not in ("adata", "sample_key", "label_key")}
    adata = copy_of(adata) if options.pop("copy") else adata
    GroundMetric(**options).fit(adata, sample_key, label_key)
    return adata if copy else None


def apply_ground_metric(
    adata: Data, trained: Data, *, key: str = GroundMetric.default_key, layer: str | None = None, copy: bool = False
) -> Data | None:
    """Place the cells of new patients in the space of an earlier `learn_ground_metric`.

    Parameters
    ----------
    adata
        The new cells. If the earlier call had `use_rep`, they need that key too, in the same space.
    trained
        What the earlier call wrote to, also after it was saved and read again.
    key
        The earlier call's `key_added`.
    layer, copy
        As in `learn_ground_metric`.

    Returns
    -------
    None, or the copy. It writes `obsm["X_ggml"]` and `uns["ggml"]`.
    """
    model = GroundMetric.load(trained, key)
    adata = copy_of(adata) if copy else adata
    model.transform(adata, layer=layer)
    return adata if copy else None


def rank_metric_genes(adata: Data, *, key: str = GroundMetric.default_key) -> pd.DataFrame:
    """Rank genes by their weight in a learned metric. Turning the learned axes would change nothing here.

    Parameters
    ----------
    adata
        What `learn_ground_metric` wrote to. It must have started from X, or from scanpy's PCs with their loadings.
    key
        That call's `key_added`.

    Returns
    -------
    A row for each gene that the metric reads, heaviest first. Nothing is written.

    `weight`
        How far a cell moves in the learned space when the gene changes by one unit of what the PCA saw, or by one
        standard deviation where there was no PCA.
    `share`
        Its share of the squared weights.
    `toward`
        The class toward which more of the gene moves a cell most.
    """
    record = GroundMetric.load(adata, key).record
    space = Space.from_uns(record["space"])
    if space.genes is not None:
        genes = space.genes[space.used]
        loadings = sparse.diags(record["scales"]) if space.axes is None else space.axes.components
    elif "loadings" in record:
        genes, loadings = pd.Index(record["genes"]), record["loadings"]
    else:
        raise ValueError(
            f"The metric was learned on obsm[{space.use_rep!r}], whose genes are not known. Learn it without use_rep, "
            "or on scanpy's PCs with their loadings in varm."
        )
    moves, means = loadings @ record["projection"], record["class_means"]
    weights = np.linalg.norm(moves, axis=1)
    toward = pd.Categorical.from_codes((moves @ (means - means.mean(0)).T).argmax(1), record["classes"])
    table = pd.DataFrame({"weight": weights, "share": weights**2 / (weights @ weights), "toward": toward}, genes)
    return table.sort_values("weight", ascending=False, kind="stable")
