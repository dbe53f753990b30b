import sys

import numpy as np
import pytest
from helpers import assert_integrated, blobs

import cellferry as cf


@pytest.mark.parametrize("n_components", [2, 3])
def test_pymde_embeds_the_joint_graph(n_components):
    pytest.importorskip("pymde")
    first, second = (
        cf.tl.embed_mnn(blobs(), "batch", layout="mde", n_components=n_components, copy=True) for _ in "12"
    )
    assert first.obsm["X_embed_mnn"].shape == (570, n_components)
    assert_integrated(first.obsm["X_embed_mnn"], first.obs)
    np.testing.assert_array_equal(first.obsm["X_embed_mnn"], second.obsm["X_embed_mnn"])


def test_a_missing_pymde_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymde", None)
    with pytest.raises(ImportError, match="`mde` extra"):
        cf.tl.embed_mnn(blobs(), "batch", layout="mde")
