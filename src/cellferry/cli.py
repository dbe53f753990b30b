"""The `cellferry` command: read a file, call `tl`, write a file."""

import argparse
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import cellferry as cf

_METHODS = {"transport": "transport_correct", "mnn": "mnn_correct", "embed": "embed_mnn"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cellferry", description="Optimal transport for single cells.")
    parser.add_argument("--version", action="version", version=f"cellferry {cf.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    # Options that are not given are not passed on, so each default stands in one place.
    correct = commands.add_parser("correct", help="remove batch effects", argument_default=argparse.SUPPRESS)
    add = correct.add_argument
    add("input", metavar="IN", type=Path, help="an .h5ad file or a .zarr store")
    add("-o", "--output", metavar="OUT", type=Path, required=True, help="the input with the result, as .h5ad or .zarr")
    add(
        "--batch-key", metavar="KEY", action="append", required=True, help="column of obs; repeat it to combine several"
    )
    add("--method", choices=_METHODS, default="transport", help="transport_correct, mnn_correct or embed_mnn")
    add("--reference", metavar="BATCH", help="a batch that does not move")
    add("--label-key", metavar="KEY", help="column of known types, which are never matched to one another")
    add("--genes", action="store_true", help="also write corrected genes to a layer")
    add("--no-refine", dest="refine", action="store_false", help="stop after the coarse stage")
    add("--use-rep", metavar="KEY", help="start from this key of obsm, in place of the PCs of X")
    add("--layer", metavar="KEY", help="read this layer in place of X")
    add("--mask-var", metavar="KEY", help="column of var that marks the genes for the PCA")
    add("--n-pcs", metavar="N", type=int, help="how many PCs")
    add("--matching", metavar="NAME", help="hubs, mnn, bbknn, exact, entropic, unbalanced, partial, gw or fgw")
    add("--metric", metavar="NAME", help="sqeuclidean, euclidean, cosine or correlation")
    for name in ("epsilon", "rho", "mass", "alpha"):
        add(f"--{name}", metavar="X", type=float, help="for a transport matching, as in cellferry.ot")
    add("-k", metavar="N", type=int, help="mnn, embed: neighbours sought in the other batch")
    add("--n-neighbors", metavar="N", type=int, help="mnn, embed: neighbours within a batch")
    add("--no-prealign", dest="prealign", action="store_false", help="mnn, embed: match the uncorrected cells")
    add("--smoothing", metavar="N", type=int, help="mnn: how many times the vectors are averaged")
    add("--layout", metavar="NAME", help="embed: umap or mde")
    add("--n-components", metavar="N", type=int, help="embed: 2 or 3")
    add("--min-dist", metavar="X", type=float, help="embed: how tightly UMAP packs the cells")
    add("--key-added", metavar="KEY", help="the name of the result")
    add("--seed", dest="rng", metavar="N", type=int, help="the random seed")
    add("--device", metavar="NAME", help="cpu or cuda")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = vars(_parser().parse_args(arguments))
    del options["command"]
    logger, handler = logging.getLogger("cellferry"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if options.pop("quiet", False) else logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            _correct(options.pop("input"), options.pop("output"), options)
    except (ImportError, KeyError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        message = error.args[0] if isinstance(error, KeyError) else error
        print("cellferry: error:", *(str(message) or type(error).__name__).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0


def _correct(source: Path, output: Path, options: dict[str, Any]) -> None:
    _check_output(output)
    function = getattr(cf.tl, _METHODS[method := options.pop("method")])
    if stray := [name for name in options if name not in inspect.signature(function).parameters]:
        raise ValueError(f"--method {method} has no option {', '.join(stray).replace('_', '-')}.")
    adata = _read(source)
    function(adata, **options)
    _write(adata, output.resolve(), output.suffix)
    logging.getLogger("cellferry").info("wrote %s", output)


def _check_output(output: Path) -> None:
    if output.suffix not in (".h5ad", ".zarr"):
        raise ValueError(f"The output must end in .h5ad or .zarr, but is {output}.")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"The output's folder {output.parent} does not exist.")
    is_store = any((output / name).exists() for name in ("zarr.json", ".zgroup"))
    if output.exists() and not (is_store if output.suffix == ".zarr" else output.is_file()):
        raise FileExistsError(f"{output} exists and is not {output.suffix} data, so it will not be replaced.")


def _read(source: Path) -> Any:
    import anndata  # here, so that --help is instant

    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    try:
        return anndata.read_zarr(source) if source.is_dir() else anndata.read_h5ad(source)
    except Exception as error:
        raise ValueError(f"{source} cannot be read as AnnData: {error}") from error


def _write(adata: Any, output: Path, suffix: str) -> None:
    """Write beside the output and then rename, so that no reader ever sees half of it."""
    import anndata

    with TemporaryDirectory(prefix=".cellferry-", dir=output.parent) as folder:
        fresh, old = Path(folder) / f"new{suffix}", Path(folder) / "old"
        with anndata.settings.override(allow_write_nullable_strings=True):  # the input may have them
            (adata.write_zarr if suffix == ".zarr" else adata.write_h5ad)(fresh)
        try:
            if output.is_dir():  # a folder cannot be renamed onto another
                os.replace(output, old)
            os.replace(fresh, output)
        finally:
            if old.exists() and not output.exists():
                os.replace(old, output)
