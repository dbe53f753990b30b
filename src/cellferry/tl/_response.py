"""Prediction of treatment responses, as scanpy-style functions."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.cells import Data, Keys, copy_of
from .._anndata.conditions import labels_of
from .._anndata.results import Slots
from ..ot._checks import require_count
from ..ot._types import Array, Device, Seed
from ..pipelines import ResponsePrediction
from ..pipelines._response import Method
from ..pipelines._response_model import Prediction, ResponseModel, ResponseSlots, one, require_room


def predict_response(
    train: Data,
    unseen: AnnData,
    condition_key: str,
    *,
    control: Any,
    treated: Any = None,
    sample_key: Keys = None,
    method: Method = ResponsePrediction.method,
    write_genes: bool = False,
    rho: float | None = ResponsePrediction.rho,
    max_cells: int | None = ResponsePrediction.max_cells,
    use_rep: str | None = None,
    layer: str | None = None,
    mask_var: str | Array | None = None,
    n_pcs: int | None = None,
    key_added: str | None = None,
    rng: Seed = ResponsePrediction.rng,
    device: Device = ResponsePrediction.device,
    copy: bool = False,
) -> AnnData | None:
    """Learn how a treatment moves cells, and predict it for cells of new patients or types.

    Parameters
    ----------
    train
        Control and treated cells: an AnnData, or a list or dict of them. It is left as it is.
    unseen
        The cells to predict for; it may be `train` itself. Those with any condition but the control in its
        `obs[condition_key]` stay where they are, and serve plots as the observed cells.
    condition_key
        The column of `train.obs` with the conditions.
    control, treated
        Two of its values. `treated` may be a list, and by default is every other condition. With a list, or more
        than one, each treatment's keys begin with "response_<treatment>".
    sample_key
        The column of patients. Cells are then coupled within each.
    method
        "factored", "gaussian" or "entropic"; "blended" for the best of those or their mean, by cross-validation over
        patients; with the `neural` extra, "convex" or "monge_gap". To set a map's options, pass the object from
        `cellferry.steps`.
    write_genes
        Also predict the genes, into a dense layer on the log scale.
    rho
        The price of a change in the types' shares, relative to the mean cost among control cells. None keeps
        every cell's weight, and so reads such a change as cells turning from one type into another.
    max_cells
        The most cells of each condition to fit on, shared among the patients, of whom each keeps at least 100.
    use_rep, layer, mask_var, n_pcs
        As in `transport_correct`. PCs are found in `train`. An entry of `obsm` must have the same axes in both.
    key_added
        Replaces "response" in the keys below.
    rng
        The seed.
    device
        "cpu", or "cuda" with the `gpu` extra.
    copy
        Leave `unseen` as it is, and return a copy with the result.

    Returns
    -------
    None, or the copy. It writes to `unseen`:

    `obsm["X_response"]`, `obsm["response_input"]`
        The predicted coordinates after the treatment, and those before.
    `obsm["response_vector"]`, `obs["response_size"]`
        Their difference, and its length; that is NaN for cells that were treated already.
    `obs["response_novelty"]`, `obs["response_novel"]`
        How unlike the control cells of `train` a cell is, where 0 is typical of those; and whether that is above 1.
    `layers["response"]`
        The predicted genes, with `write_genes=True`.
    `uns["response"]`
        The parameters and the fitted map, as plain arrays, for `apply_response`.
    """
    inputs = "train", "unseen", "condition_key", "control", "treated", "copy"
    options = {name: value for name, value in locals().items() if name not in (*inputs, "inputs")}
    unseen = copy_of(unseen) if copy else unseen
    ResponsePrediction(**options).fit_predict(train, unseen, condition_key, control=control, treated=treated)
    return unseen if copy else None


def apply_response(
    adata: AnnData,
    trained: AnnData,
    *,
    key: str = ResponsePrediction.default_key,
    write_genes: bool = False,
    layer: str | None = None,
    key_added: str | None = None,
    device: Device = ResponsePrediction.device,
    copy: bool = False,
) -> AnnData | None:
    """Predict for more cells with a stored map. It needs no training cells, and no torch.

    Parameters
    ----------
    adata
        The new cells.
    trained
        An AnnData that `predict_response` wrote to, or any subset of it, as it is or read from a file.
    key
        The result that holds the map.
    layer
        The layer of `adata` to read, in place of X. By default, the one that the stored prediction read.
    key_added
        The key of the new result; by default `key`.
    write_genes, device, copy
        As in `predict_response`.

    Returns
    -------
    None, or the copy. It writes to `adata` what `predict_response` does.
    """
    model = ResponseModel.read(trained, Slots.of(key))
    layer = model.details["params"].get("layer") if layer is None else layer
    adata = copy_of(adata) if copy else adata
    cells, slots = one(adata, "adata"), ResponseSlots(Slots.of(key if key_added is None else key_added).name)
    require_room(cells, slots, model.space.use_rep, layer, int(write_genes))
    model.write(cells, slots, layer, model.predict(cells, slots, layer, write_genes, device))
    return adata if copy else None


def rank_response_genes(
    adata: AnnData,
    label_key: str | None = None,
    *,
    key: str = ResponsePrediction.default_key,
    n_genes: int | None = None,
) -> pd.DataFrame:
    """Rank the genes by the size of their predicted change, in each type. It needs no layer of predicted genes.

    Parameters
    ----------
    adata
        What `predict_response` wrote to.
    label_key
        A column of types. Without it, all cells are one group, "all". Cells with NaN are left out.
    key
        The result.
    n_genes
        How many genes to list for each type; by default all.

    Returns
    -------
    A row for each `group` and `gene`, with its `rank` from 1, the mean `change` over the group's `n_cells`, and the
    share of those that are `novel`. Where the input was counts, the change is in log1p of normalised counts.
    """
    if n_genes is not None:
        require_count(n_genes, "n_genes")
    stored = Prediction.of(adata, key)
    genes = stored.model.require_genes()
    labels = pd.Categorical(["all"] * adata.n_obs) if label_key is None else labels_of(stored.cells, label_key)
    rows = stored.moved & ~labels.isna()
    labels = labels[rows].remove_unused_categories()
    if not len(labels.categories):
        raise ValueError(f"obs[{label_key!r}] is missing (NaN) for every predicted cell.")
    start, end = stored.start[rows], stored.end[rows]
    changes = genes.decoder.mean_changes(start, end, labels.codes.astype(int), len(labels.categories))
    novel, tables = np.asarray(adata.obs[stored.slots.novel])[rows], []
    for group, change in sorted(zip(labels.categories, changes, strict=True), key=lambda pair: pair[0]):
        order, own = np.argsort(-np.abs(change), kind="stable")[:n_genes], labels == group
        columns = {"group": group, "gene": genes.names[order], "rank": np.arange(len(order)) + 1}
        tables.append(
            pd.DataFrame(columns | {"change": change[order], "n_cells": own.sum(), "novel": novel[own].mean()})
        )
    return pd.concat(tables, ignore_index=True)
