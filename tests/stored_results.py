"""A small result of each kind, and what is read from it. As a script, it stores the kinds that have no file yet."""

from pathlib import Path
from unittest.mock import patch

import anndata as ad
import numpy as np
from helpers import blobs
from mapping_data import gradients
from time_courses import course
from tissues import series

import cellferry as cf
from cellferry._anndata.results import SCHEMA_VERSION

FOLDER = Path(__file__).with_name("stored")
SMALL = ((25, 20, 15), (20, 20, 20))


def batches(tool, **options):
    return lambda: [getattr(cf.tl, tool)(blobs(SMALL, genes=60), "batch", n_pcs=5, copy=True, **options)]


def between_batches(key):
    return lambda adata: cf.get.coupling(adata, key, "b1", "b0").pull(np.arange(60))


def new_batch(adata):
    new = blobs(SMALL, genes=60)[:50].copy()
    cf.TransportCorrection.load(adata).transform(new)
    return new.obsm["transport_input"]


def near_linear():
    adata = course([{"P": 500, "Q": 300}, {"A": 400, "Q": 400}], dims=3)
    with (
        patch.object(cf.settings, "near_linear_above", 1),
        patch.multiple("cellferry.ot._near_linear", _FEWEST_PARTNERS=200, _ERROR=1),
    ):
        cf.tl.temporal_coupling(adata, "day")
    assert cf.get.coupling(adata, "temporal", 0, 1).convergence.pairs_kept < 1
    return [adata]


def translation():
    source, target = (ad.AnnData(course(seed=seed).X[:80]) for seed in (0, 1))
    cf.tl.translate(source, target, use_rep="X")
    return [source]


def response():
    adata = blobs(SMALL, genes=60)
    unseen = adata[:20].copy()
    cf.tl.predict_response(adata, unseen, "batch", control="b0", n_pcs=5)
    return [unseen]


def responds(stored):
    new = blobs(SMALL, genes=60)
    cf.tl.apply_response(new, stored)
    return new.obsm["X_response"]


def ground_metric():
    adata = cf.datasets.ggml_toy()[::20].copy()
    cf.tl.learn_ground_metric(adata, "sample", "condition")
    return [adata]


def places(stored):
    new = stored[:30].copy()
    del new.obsm["X_ggml"], new.uns["ggml"]
    cf.tl.apply_ground_metric(new, stored)
    return new.obsm["X_ggml"]


def transitions(adata):
    return cf.tl.transition_table(adata, "type").to_numpy()


def slices(adata):
    moved = cf.tl.transform_points(adata, np.eye(2), "b").ravel()
    return np.append(
        moved, cf.get.coupling(adata, "slices", "a", "b").pull(np.arange(np.sum(adata.obs["slice"] == "b")))
    )


KINDS = {
    "transport": (batches("transport_correct"), lambda a: np.append(between_batches("transport")(a), new_batch(a))),
    "textbook": (batches("transport_correct", matching="unbalanced"), between_batches("transport")),
    "mnn": (batches("mnn_correct"), between_batches("mnn")),
    "embed_mnn": (batches("embed_mnn", layout=None), between_batches("embed_mnn")),
    "translation": (translation, lambda adata: adata.obsm["X_translated"]),
    "temporal": (lambda: [cf.tl.temporal_coupling(course(), "day", copy=True)], transitions),
    "near_linear": (near_linear, transitions),
    "mapping": (
        lambda: cf.tl.spatial_map(*gradients(60, 50, genes=20)[:2], copy=True),
        lambda cells, tissue: cf.tl.impute_genes(cells, tissue).X,
    ),
    "slices": (lambda: [cf.tl.align_slices(series(("a", "b"), 150), "slice", transform="nonrigid", copy=True)], slices),
    "ggml": (ground_metric, places),
    "response": (response, responds),
}

if __name__ == "__main__":
    for kind, (make, read) in KINDS.items():
        if not (folder := FOLDER / f"v{SCHEMA_VERSION}" / kind).exists():
            objects = make()
            expected = read(*objects)
            folder.mkdir(parents=True)
            np.save(folder / "expected.npy", expected)
            for place, adata in enumerate(objects):
                adata.write_h5ad(folder / f"{place}.h5ad", compression="gzip")
