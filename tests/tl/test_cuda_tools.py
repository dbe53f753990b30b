"""Each tool that takes a device gives the CPU's result on a GPU. Without one, these skip."""

import anndata as ad
import numpy as np
import pytest
from helpers import blobs
from mapping_data import gradients
from time_courses import course
from tissues import series
from treatments import trial

import cellferry as cf


def corrected(tool, slot, **options):
    return lambda device: tool(blobs(), "batch", device=device, copy=True, **options).obsm[slot]


def mapped_onto_reference(device):
    reference = cf.tl.transport_correct(blobs(), "batch", copy=True)
    return cf.tl.transport_map(blobs(seed=0)[::2].copy(), reference, device=device, copy=True).obsm["X_transport"]


def transferred_labels(device):
    adata = cf.tl.transport_correct(blobs(), "batch", copy=True)
    adata.obs["known"] = adata.obs["type"].where(adata.obs["batch"] == "b0")
    cf.tl.transfer_labels(adata, "known", use_rep="X_transport", key_added="guess", device=device)
    return adata.obs["guess"].cat.codes.to_numpy()


def translated(device):
    cells = blobs(((150, 90, 50),))
    source, target = cells[:, :40].copy(), cells[:, 40:].copy()
    cf.tl.translate(source, target, use_rep="X", label_key="type", device=device)
    return source.obsm["X_translated"]


def transitions(device):
    adata = cf.tl.temporal_coupling(course(), "day", device=device, copy=True)
    return cf.tl.transition_table(adata, "type").to_numpy()


def places(device):
    return cf.tl.spatial_map(*gradients()[:2], device=device, copy=True)[0].obsm["X_spatial"]


def aligned(device):
    return cf.tl.align_slices(series(), "slice", transform="nonrigid", device=device, copy=True).obsm["spatial_aligned"]


def consensus(device):
    return cf.tl.consensus_slice(cf.tl.align_slices(series(), "slice", copy=True), device=device).X


def distances(method):
    return lambda device: cf.tl.sample_distances(trial(), "patient", method=method, device=device).to_numpy()


def ground_metric(device):
    adata = cf.datasets.ggml_toy()[::10].copy()
    return cf.tl.learn_ground_metric(adata, "sample", "condition", device=device, copy=True).obsm["X_ggml"]


def response(method):
    def predict(device):
        train, unseen = trial(), trial(conditions=("control",), seed=1)
        cf.tl.predict_response(train, unseen, "condition", control="control", method=method, device=device)
        new = ad.AnnData(unseen.X, var=unseen.var)
        cf.tl.apply_response(new, unseen, device=device)
        return np.vstack([unseen.obsm["X_response"], new.obsm["X_response"]])

    return predict


TOOLS = {
    "transport": corrected(cf.tl.transport_correct, "X_transport"),
    "textbook": corrected(cf.tl.transport_correct, "X_transport", matching="unbalanced"),
    "mnn": corrected(cf.tl.mnn_correct, "X_mnn"),
    "transport_map": mapped_onto_reference,
    "labels": transferred_labels,
    "translation": translated,
    "time": transitions,
    "space": places,
    "slices": aligned,
    "consensus": consensus,
    "ground_metric": ground_metric,
    **{f"{method} distances": distances(method) for method in ("exact", "entropic", "factored")},
    **{f"{method} response": response(method) for method in ("factored", "entropic", "blended", "convex", "monge_gap")},
}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("tool", TOOLS)
def test_the_devices_agree(tool):
    found, expected = (TOOLS[tool](device) for device in ("cuda", "cpu"))
    assert np.abs(found - expected).mean() < 0.02 * expected.std(0).mean()
