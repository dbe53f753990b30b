import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from helpers import blobs
from mapping_data import gradients
from time_courses import course
from tissues import series

import cellferry as cf
from cellferry.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blobs().write_h5ad("in.h5ad")


def files():
    return sorted(path.name for path in Path().iterdir())


def test_the_installed_command_gives_what_the_function_gives():
    command = [
        Path(sys.executable).with_name("cellferry"),
        "correct",
        "in.h5ad",
        "-o",
        "out.h5ad",
        "--batch-key",
        "batch",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "X_transport" in result.stderr
    expected = cf.tl.transport_correct(blobs(), "batch", copy=True).obsm["X_transport"]
    np.testing.assert_array_equal(ad.read_h5ad("out.h5ad").obsm["X_transport"], expected)


def test_zarr_in_place_with_options(capsys):
    blobs().write_zarr("in.zarr")
    assert (
        main(
            [
                "correct",
                "in.zarr",
                "-o",
                "in.zarr",
                "--batch-key",
                "batch",
                "--reference",
                "b1",
                "--write-genes",
                "--no-refine",
                "-q",
            ]
        )
        == 0
    )
    result = ad.read_zarr("in.zarr")
    assert result.uns["transport"]["params"]["reference"] == "b1"
    assert not result.uns["transport"]["params"]["refine"]
    assert "transport" in result.layers
    assert files() == ["in.h5ad", "in.zarr"]
    assert "mixing" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.h5ad -o out.h5ad --batch-key batch", "does not exist"),
        ("notes.h5ad -o out.h5ad --batch-key batch", "cannot be read as AnnData"),
        ("in.h5ad -o out.h5ad --batch-key bach", "'bach' is not in obs"),
        ("in.h5ad -o out.h5ad --batch-key batch --method embed --write-genes", "embed has no option write-genes"),
        ("in.h5ad -o out.csv --batch-key batch", "must end in"),
        ("in.h5ad -o nowhere/out.h5ad --batch-key batch", "folder"),
        ("in.h5ad -o thesis.zarr --batch-key batch", "will not be replaced"),
    ],
)
def test_an_error_is_one_line(arguments, message, capsys):
    Path("notes.h5ad").write_text("text")
    Path("thesis.zarr").mkdir()
    before = files()
    assert main(["correct", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cellferry: error:")
    assert message in line
    assert files() == before


def test_a_failed_write_leaves_the_old_output(monkeypatch):
    def fail(self, path):
        Path(path).write_text("half")
        raise OSError("No space left on device")

    Path("out.h5ad").write_text("old")
    monkeypatch.setattr(ad.AnnData, "write_h5ad", fail)
    assert main(["correct", "in.h5ad", "-o", "out.h5ad", "--batch-key", "batch"]) == 1
    assert Path("out.h5ad").read_text() == "old"
    assert files() == ["in.h5ad", "out.h5ad"]


@pytest.mark.parametrize(
    ("arguments", "function", "key", "options"),
    [
        ("mnn -k 7 --smoothing 1", "mnn_correct", "X_mnn", {"k": 7, "smoothing": 1}),
        ("embed --n-components 3 --no-prealign", "embed_mnn", "X_embed_mnn", {"n_components": 3, "prealign": False}),
    ],
)
def test_the_other_methods(arguments, function, key, options):
    assert main(f"correct in.h5ad -o out.h5ad --batch-key batch --method {arguments}".split()) == 0
    expected = getattr(cf.tl, function)(blobs(), "batch", copy=True, **options).obsm[key]
    np.testing.assert_array_equal(ad.read_h5ad("out.h5ad").obsm[key], expected)


@pytest.mark.filterwarnings("ignore:.*Two different matchings")
@pytest.mark.parametrize(("arguments", "options"), [("gw", {}), ("fgw --alpha 0.3", {"alpha": 0.3})])
def test_the_gromov_matchings(arguments, options):
    assert main(f"correct in.h5ad -o out.h5ad --batch-key batch --reference b1 --matching {arguments}".split()) == 0
    result, options = ad.read_h5ad("out.h5ad"), options | {"matching": arguments.split()[0], "reference": "b1"}
    expected = cf.tl.transport_correct(blobs(), "batch", copy=True, **options)
    np.testing.assert_array_equal(result.obsm["X_transport"], expected.obsm["X_transport"])
    assert options.items() <= result.uns["transport"]["params"].items()
    assert result.uns["transport"]["mixing_after"] > result.uns["transport"]["mixing_before"]
    assert cf.get.coupling(result, "transport", "b0", "b1").marginals[0].all()


def test_temporal_gives_what_the_function_gives():
    course().write_h5ad("in.h5ad")
    assert main(["temporal", "in.h5ad", "-o", "out.h5ad", "--time-key", "day", "--pair", "0", "2", "--rho", "1"]) == 0
    expected = cf.tl.temporal_coupling(course(), "day", pairs=[(0, 2)], rho=1, copy=True)
    plans = [cf.get.coupling(adata, "temporal", 0, 2).to_dense() for adata in (ad.read_h5ad("out.h5ad"), expected)]
    np.testing.assert_allclose(*plans)


def test_temporal_scores_growth_and_forbids_transitions():
    adata = cf.datasets.kang()
    adata.obs["hour"] = 6 * (adata.obs["condition"] == "stimulated")
    adata.write_h5ad("in.h5ad")
    options = ["--time-key", "hour", "--score-growth", "--label-key", "cell_type", "--forbid", "NK", "CD8 T"]
    assert main(["temporal", "in.h5ad", "-o", "out.h5ad", *options]) == 0
    found = ad.read_h5ad("out.h5ad")
    assert found.obs["growth_rate"].std() > 0
    assert cf.tl.transition_table(found, "cell_type", 0, 6).loc["NK", "CD8 T"] == 0


def test_map_writes_all_three_files_or_none(capsys):
    cells, tissue = gradients()[:2]
    cells.write_h5ad("cells.h5ad")
    tissue.write_h5ad("tissue.h5ad")
    command = ["map", "cells.h5ad", "tissue.h5ad", "-o", "c.h5ad", "--tissue-output", "t.zarr", "--key-added", "mine"]
    assert main([*command, "--imputed-output", "i.h5ad", "--impute", "no such gene"]) == 1
    assert "no such gene" in capsys.readouterr().err
    assert main([*command, "--imputed-output", "c.h5ad"]) == 1
    assert files() == ["cells.h5ad", "in.h5ad", "tissue.h5ad"]
    genes = list(cells.var_names[-2:])
    assert main([*command, "--imputed-output", "i.h5ad", "--impute", *genes]) == 0
    cf.tl.spatial_map(cells, tissue)
    expected = cf.tl.impute_genes(cells, tissue, genes).X
    np.testing.assert_allclose(ad.read_h5ad("i.h5ad").X, expected)
    again = cf.tl.impute_genes(ad.read_h5ad("c.h5ad"), ad.read_zarr("t.zarr"), genes, key="mine")
    np.testing.assert_allclose(again.X, expected)


@pytest.mark.parametrize("lazy", [[], ["--lazy"]])
def test_align_gives_what_the_function_gives(lazy):
    series().write_h5ad("in.h5ad")
    options = ["--slice-key", "slice", "--reference", "b", "--no-rescale", *lazy]
    assert main(["align", "in.h5ad", "-o", "out.h5ad", *options]) == 0
    expected = cf.tl.align_slices(series(), "slice", reference="b", rescale=False, copy=True)
    np.testing.assert_allclose(ad.read_h5ad("out.h5ad").obsm["spatial_aligned"], expected.obsm["spatial_aligned"])
