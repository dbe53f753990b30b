"""The commands, their options, and the calls that they make."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cellferry as cf

Call = Callable[..., list[Any]]
"""From the input objects to those for the outputs."""
Prepare = Callable[[dict[str, Any], list[Path | None]], Call]

_METHODS = {"transport": "transport_correct", "mnn": "mnn_correct", "embed": "embed_mnn"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def parser() -> argparse.ArgumentParser:
    """Of the whole command line."""
    whole = _Parser(prog="cellferry", description="Optimal transport for single cells.")
    whole.add_argument("--version", action="version", version=f"cellferry {cf.__version__}")
    commands = whole.add_subparsers(metavar="COMMAND", required=True)
    _correct_options(_command(commands, "correct", "remove batch effects", _correct))
    return whole


def _command(commands: Any, name: str, purpose: str, prepare: Prepare) -> Callable[..., Any]:
    """Add a command with the options that all share; returns what adds its own."""
    # Options that are not given are not passed on, so each default stands in one place.
    command = commands.add_parser(name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS)
    command.set_defaults(prepare=prepare)
    add = command.add_argument
    add("input", metavar="IN", type=Path, help="an .h5ad file or a .zarr store")
    add("-o", "--output", metavar="OUT", type=Path, required=True, help="the input with the result, as .h5ad or .zarr")
    add = command.add_argument_group("options of every command").add_argument
    add("--use-rep", metavar="KEY", help="start from this key of obsm, in place of the PCs of X")
    add("--layer", metavar="KEY", help="read this layer in place of X")
    add("--mask-var", metavar="KEY", help="column of var that marks the genes for the PCA")
    add("--n-pcs", metavar="N", type=int, help="how many PCs")
    add("--key-added", metavar="KEY", help="the name of the result")
    add("--device", metavar="NAME", help="cpu or cuda")
    add("--lazy", action="store_true", help="stream the expression from the file, which may be larger than memory")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler, whose workers take the PCA and the separate pairs")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    return command.add_argument


def _correct_options(add: Callable[..., Any]) -> None:
    add(
        "--batch-key", metavar="KEY", action="append", required=True, help="column of obs; repeat it to combine several"
    )
    add("--method", choices=_METHODS, default="transport", help="transport_correct, mnn_correct or embed_mnn")
    add("--reference", metavar="BATCH", help="a batch that does not move")
    add("--label-key", metavar="KEY", help="column of known types, which are never matched to one another")
    add("--genes", action="store_true", help="also write corrected genes to a layer")
    add("--no-refine", dest="refine", action="store_false", help="stop after the coarse stage")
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
    add("--seed", dest="rng", metavar="N", type=int, help="the random seed")


def _correct(options: dict[str, Any], _: Any) -> Call:
    function = getattr(cf.tl, _METHODS[method := options.pop("method")])
    if stray := [name for name in options if name not in inspect.signature(function).parameters]:
        raise ValueError(f"--method {method} has no option {', '.join(stray).replace('_', '-')}.")
    return _in_place(function, options)


def _in_place(function: Callable[..., Any], options: dict[str, Any]) -> Call:
    def call(*objects: Any) -> list[Any]:
        function(*objects, **options)
        return list(objects)

    return call
