"""The commands, their options, and the calls that they make."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cellferry as cf

type Call = Callable[..., list[Any]]
"""From the input objects to those for the outputs."""
type Prepare = Callable[[dict[str, Any], list[Path | None]], Call]

_METHODS = {"transport": "transport_correct", "mnn": "mnn_correct", "embed": "embed_mnn"}
_SOLVER_OPTIONS = {
    "epsilon": "the blur of a transport plan",
    "rho": "the price of missing a marginal",
    "alpha": "the weight of geometry against expression",
}
_SHARED: dict[str, dict[str, Any]] = {
    "--mask-var": {"metavar": "KEY", "help": "column of var that marks the genes for the PCA"},
    "--seed": {"metavar": "N", "dest": "rng", "type": int, "help": "the random seed"},
    "--spatial-key": {"metavar": "KEY", "help": "the coordinates in obsm"},
    "--max-iter": {"metavar": "N", "type": int, "help": "the limit on iterations"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def parser() -> argparse.ArgumentParser:
    """Of the whole command line."""
    whole = _Parser(prog="cellferry", description="Optimal transport for single cells.")
    whole.add_argument("--version", action="version", version=f"cellferry {cf.__version__}")
    commands = whole.add_subparsers(metavar="COMMAND", required=True)
    _correct_options(_command(commands, "correct", "remove batch effects", _correct))
    _temporal_options(_command(commands, "temporal", "couple the times of a time course", _temporal))
    _map_options(_command(commands, "map", "put dissociated cells back in a tissue", _map))
    _align_options(_command(commands, "align", "bring slices of a tissue into one frame", _align))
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
    add("--n-pcs", metavar="N", type=int, help="how many PCs")
    for option in ("epsilon", "rho", "alpha"):
        add(f"--{option}", metavar="X", type=float, help=_SOLVER_OPTIONS[option])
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
    add("--write-genes", action="store_true", help="also write corrected genes to a layer")
    add("--no-refine", dest="refine", action="store_false", help="stop after the coarse stage")
    add("--matching", metavar="NAME", help="hubs, mnn, bbknn, exact, entropic, unbalanced, partial, gw or fgw")
    add("--metric", metavar="NAME", help="sqeuclidean, euclidean, cosine or correlation")
    add("--mass", metavar="X", type=float, help="partial matching: the share to move")
    add("-k", metavar="N", type=int, help="mnn, embed: neighbours sought in the other batch")
    add("--n-neighbors", metavar="N", type=int, help="mnn, embed: neighbours within a batch")
    add("--no-prealign", dest="prealign", action="store_false", help="mnn, embed: match the uncorrected cells")
    add("--smoothing", metavar="N", type=int, help="mnn: how many times the vectors are averaged")
    add("--layout", metavar="NAME", help="embed: umap or mde")
    add("--n-components", metavar="N", type=int, help="embed: 2 or 3")
    add("--min-dist", metavar="X", type=float, help="embed: how tightly UMAP packs the cells")
    _shared(add, "--mask-var", "--seed")


def _correct(options: dict[str, Any], _: Any) -> Call:
    function = getattr(cf.tl, _METHODS[method := options.pop("method")])
    if stray := [name for name in options if name not in inspect.signature(function).parameters]:
        raise ValueError(f"--method {method} has no option {', '.join(stray).replace('_', '-')}.")
    return _in_place(function, options)


def _temporal_options(add: Callable[..., Any]) -> None:
    add("--time-key", metavar="KEY", required=True, help="column of obs: numbers, or an ordered categorical")
    add("--pair", dest="pairs", metavar=("FROM", "TO"), nargs=2, action="append", help="in place of consecutive times")
    add("--condition-key", metavar="KEY", help="couple each value of this column on its own")
    add("--shared-until", metavar="TIME", help="the last time whose cells belong to every condition")
    growth = "prior growth rates"
    add("--growth-key", metavar="KEY", help=f"column of {growth}")
    add("--score-growth", action="store_true", help=f"take {growth} from proliferation and apoptosis genes")
    add("--growth-iters", metavar="N", type=int, help="solves, each starting from the growth that the last learned")
    add("--label-key", metavar="KEY", help="column of the labels that --forbid names")
    add(
        "--forbid", dest="forbidden", metavar=("FROM", "TO"), nargs=2, action="append", help="a transition with no mass"
    )
    add("--clone-key", metavar="KEY", help="column of clones")
    add("--barcode-key", metavar="KEY", help="lineage barcodes in obsm")
    _shared(add, "--spatial-key", "--mask-var", "--max-iter")


def _temporal(options: dict[str, Any], _: Any) -> Call:
    if not options.pop("score_growth", False):
        return _in_place(cf.tl.temporal_coupling, options)
    if "growth_key" in options:
        raise ValueError("Pass --growth-key or --score-growth, not both.")

    def call(adata: Any) -> list[Any]:
        cf.tl.growth_prior(adata, layer=options.get("layer"))
        return _in_place(cf.tl.temporal_coupling, options | {"growth_key": "growth_rate"})(adata)

    return call


def _map_options(add: Callable[..., Any]) -> None:
    add("tissue", metavar="TISSUE", type=Path, help="the spots, with their coordinates; IN holds the cells")
    add("--tissue-output", metavar="OUT", type=Path, help="the tissue with its half of the plan, for later analyses")
    add("--imputed-output", metavar="OUT", type=Path, help="the spots with the cells' genes")
    add("--impute", metavar="GENE", nargs="+", help="only these genes in --imputed-output")
    add("--slice-key", metavar="KEY", help="column of the tissue's sections")
    add("--density-key", metavar="KEY", help="column of the spots' numbers of cells")
    add("--tune", action="store_true", help="choose alpha and epsilon on held-out genes")
    _shared(add, "--spatial-key", "--seed")


def _map(options: dict[str, Any], outputs: list[Path | None]) -> Call:
    genes, imputes = options.pop("impute", None), outputs[2] is not None
    if genes and not imputes:
        raise ValueError("--impute needs --imputed-output.")

    def call(cells: Any, tissue: Any) -> list[Any]:
        cf.tl.spatial_map(cells, tissue, **options)
        reading = {"key": options["key_added"]} if "key_added" in options else {}
        imputed = cf.tl.impute_genes(cells, tissue, genes, layer=options.get("layer"), **reading) if imputes else None
        return [cells, tissue, imputed]

    return call


def _align_options(add: Callable[..., Any]) -> None:
    add("--slice-key", metavar="KEY", required=True, help="column of obs")
    add("--reference", metavar="SLICE", help="the slice that does not move")
    add("--pairing", metavar="NAME", help="consecutive or reference")
    add("--transform", metavar="NAME", help="rigid, affine or nonrigid")
    add("--rescale", action=argparse.BooleanOptionalAction, help="whether the slices' units may differ")
    add("--allow-reflection", action="store_true", help="a slice may lie face down")
    _shared(add, "--spatial-key", "--mask-var", "--max-iter")


def _align(options: dict[str, Any], _: Any) -> Call:
    return _in_place(cf.tl.align_slices, options)


def _shared(add: Callable[..., Any], *flags: str) -> None:
    for flag in flags:
        add(flag, **_SHARED[flag])


def _in_place(function: Callable[..., Any], options: dict[str, Any]) -> Call:
    def call(*objects: Any) -> list[Any]:
        function(*objects, **options)
        return list(objects)

    return call
