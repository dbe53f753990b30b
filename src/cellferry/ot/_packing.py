"""Couplings as plain arrays, of which all that is per point has a row per point."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ._costs import FactoredCost
from ._coupling import Convergence, Coupling, SparseCoupling
from ._entropic import EntropicCoupling
from ._gromov.coupling import GromovCoupling
from ._kernel import Ban, Tiles
from ._low_rank_coupling import LowRankCoupling
from ._problem import Problem
from ._sparse_cost import SparseCost
from ._tiled_cost import TiledCost
from ._types import Array


class Side(NamedTuple):
    """What belongs to the sources, or to the targets. Only `terms` needs float64."""

    terms: Array
    factors: Array


@dataclass(frozen=True)
class Packed:
    """A coupling, exactly, in memory that is linear in its points."""

    header: dict[str, Any]
    sources: Side
    targets: Side
    entries: Any = None
    """The matrix of a sparse coupling."""


def pack(coupling: Coupling) -> Packed:
    """Take a coupling apart. A Gromov-Wasserstein one leaves its history behind."""
    report = coupling.convergence
    header: dict[str, Any] = {**vars(report), "trace": np.array(report.trace, float)}
    scale = 1.0
    if isinstance(coupling, GromovCoupling):
        scale, coupling = coupling.total, coupling.plan
    (n, m), nothing = coupling.shape, np.empty((max(coupling.shape), 0), np.float32)
    if isinstance(coupling, LowRankCoupling):
        sides = Side(coupling.q * scale, nothing[:n]), Side(coupling.r * scale, nothing[:m])
        return Packed(header | {"kind": "low_rank", "cost": coupling.cost}, *sides)
    if isinstance(coupling, EntropicCoupling) and not isinstance(coupling.problem.cost, SparseCost):
        return _pack_entropic(coupling, header, scale)
    if not isinstance(coupling, SparseCoupling | EntropicCoupling):
        raise TypeError(f"A {type(coupling).__name__} cannot be stored.")
    sides = Side(nothing[:n], nothing[:n]), Side(nothing[:m], nothing[:m])
    return Packed(header | {"kind": "sparse", "cost": coupling.cost}, *sides, coupling.to_sparse() * scale)


def _pack_entropic(coupling: EntropicCoupling, header: dict[str, Any], scale: float) -> Packed:
    problem, cost, groups = coupling.problem, coupling.problem.cost, []
    if isinstance(cost, TiledCost):
        header["tiles"], groups, cost = cost.tiles.weights, [cost.tiles[:2]], cost.whole
    if not isinstance(cost, FactoredCost):
        raise TypeError("An entropic plan on a dense matrix of costs cannot be stored in linear memory.")
    header |= {
        "kind": "entropic",
        "epsilon": problem.epsilon,
        "scale": problem.scale,
        "rho": np.array(problem.rho),
        "mass": problem.mass or 0.0,
        "total": problem.total * scale,
        "unit": cost.unit,
        "root": cost.root,
        "bans_equal": np.array([ban.equal for ban in cost.bans], bool),
        "dtype": np.dtype(coupling.dtype).name,
    }
    per_side = (problem.a, problem.b), coupling.scaled_potentials, coupling.log_marginals, (cost.rows, cost.columns)
    terms = [np.column_stack(side) for side in zip(*per_side, *(ban[:2] for ban in cost.bans), *groups, strict=True)]
    factors = [side.astype(coupling.dtype, copy=False) for side in (cost.left, cost.right)]
    return Packed(header, Side(terms[0], factors[0]), Side(terms[1], factors[1]))


def unpack(packed: Packed) -> Coupling:
    """The inverse of `pack`. The coupling runs on the CPU."""
    header, sources, targets = packed.header, packed.sources, packed.targets
    report = Convergence(**{name: type(default)(header[name]) for name, default in vars(Convergence()).items()})
    if header["kind"] == "sparse":
        return SparseCoupling(packed.entries, header["cost"], report)
    if header["kind"] == "low_rank":
        return LowRankCoupling(sources.terms, targets.terms, header["cost"], report)
    weights, potentials, log_marginals, offsets, *codes = zip(
        np.ascontiguousarray(sources.terms.T), np.ascontiguousarray(targets.terms.T), strict=True
    )
    codes = [(rows.astype(int), columns.astype(int)) for rows, columns in codes]
    bans = [Ban(*pair, bool(equal)) for pair, equal in zip(codes, header["bans_equal"], strict=False)]
    left, right = (np.ascontiguousarray(side.factors, header["dtype"]) for side in (sources, targets))
    cost = FactoredCost(left, right, offsets[0], offsets[1], unit=header["unit"], root=bool(header["root"]))
    cost = cost.banning(*bans)
    if "tiles" in header:
        cost = TiledCost(cost, Tiles(*codes[-1], sparse.csr_matrix(header["tiles"])))
    rho, mass = tuple(header["rho"]), header["mass"] or None
    problem = Problem(cost, *weights, header["epsilon"], header["scale"], rho, mass, header["total"])
    return EntropicCoupling(problem, potentials, log_marginals, np.dtype(header["dtype"]), report)
