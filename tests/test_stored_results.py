import anndata as ad
import numpy as np
import pytest
from stored_results import FOLDER, KINDS

from cellferry._anndata.results import SCHEMA_VERSION


@pytest.mark.parametrize("folder", sorted(FOLDER.glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_what_was_stored_still_gives_the_same_answers(folder):
    objects = [ad.read_h5ad(path) for path in sorted(folder.glob("*.h5ad"))]
    np.testing.assert_allclose(KINDS[folder.name][1](*objects), np.load(folder / "expected.npy"), rtol=5e-3, atol=1e-4)


def test_every_kind_is_stored_in_the_present_format():
    assert {path.name for path in (FOLDER / f"v{SCHEMA_VERSION}").iterdir()} == set(KINDS)
