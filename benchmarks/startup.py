"""Whole processes: imports, the first call with an empty kernel cache, and the command."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from common import timed

import cellferry as cf

CORRECT = "import cellferry as cf; cf.tl.transport_correct(cf.datasets.kang(), 'condition')"
HARMONY = """
import cellferry as cf, harmonypy, scanpy as sc
adata = cf.datasets.kang()
sc.pp.normalize_total(adata, target_sum=1e4), sc.pp.log1p(adata), sc.pp.pca(adata, 30)
harmonypy.run_harmony(adata.obsm["X_pca"], adata.obs, "condition", verbose=False)
"""


def report(name, command, repeats=3, **environment):
    run = partial(subprocess.run, command, check=True, env=os.environ | environment)
    print(f"{name}: {timed(run, repeats)[0]:.2f} s", flush=True)


if __name__ == "__main__":
    python = [sys.executable, "-c"]
    for module in ("anndata", "cellferry"):
        report(f"import {module}", [*python, f"import {module}"])
    with TemporaryDirectory() as folder:
        report("first correction ever", [*python, CORRECT], 1, NUMBA_CACHE_DIR=folder)
        report("in a later process", [*python, CORRECT], NUMBA_CACHE_DIR=folder)
        report("scanpy's PCA and harmonypy", [*python, HARMONY])
        cf.datasets.kang().write_h5ad(source := Path(folder) / "in.h5ad")
        command = [Path(sys.executable).with_name("cellferry"), "correct", source, "-o", Path(folder) / "out.h5ad"]
        for method in ("transport", "mnn", "embed"):
            report(f"the command, {method}", [*command, "--batch-key", "condition", "--method", method, "-q"])
