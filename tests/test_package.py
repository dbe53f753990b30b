import inspect
import os

from helpers import run_python

import cellferry as cf


def test_imports_are_light():
    heavy = "{'anndata', 'pandas', 'scanpy', 'ot', 'torch', 'umap', 'matplotlib'}"
    code = f"import sys, cellferry as cf; print('numpy' in sys.modules); cf.ot; print({heavy} & set(sys.modules))"
    assert run_python(code).split() == ["False", "set()"]


def test_a_second_process_compiles_nothing():
    code = "import cellferry as cf; cf.tl.transport_correct(cf.datasets.kang(), 'condition')"
    run_python(code)
    log = run_python(code, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    assert "data loaded" in log
    assert "data saved" not in log


def test_every_public_name_resolves():
    assert all(getattr(cf, name) is not None for name in dir(cf))


def test_every_public_signature_can_be_read():
    """Python evaluates annotations here, so a name imported only for type checkers would raise."""
    for part in (cf, cf.datasets, cf.get, cf.metrics, cf.ot, cf.pl, cf.steps, cf.tl):
        for value in (getattr(part, name) for name in part.__all__):
            if inspect.isfunction(value):
                assert "return" in value.__annotations__, value


def test_kang():
    adata = cf.datasets.kang()
    assert adata.shape == (3000, 1500)
    assert set(adata.obs["condition"]) == {"control", "stimulated"}
