"""Two ways to lengthen Sinkhorn's step. Both only propose: the loop checks each proposal."""

import numpy as np
from scipy.linalg import lapack

from ._costs import ALL, Cost
from ._kernel import GROUP
from ._problem import Problem
from ._tiled_cost import TiledCost
from ._types import Array

_REGIONS, _MOST_COLUMNS = 64, 2**16
# Newton's step is built on the host, at the price of dozens of iterations on a GPU. A mild problem ends sooner.
_FIRST_WAIT = {"cpu": 0, "cuda": 40}


def sample_rows(cost: Cost, weights: Array, size: int, problem: Problem) -> tuple[Array, Array]:
    """About `size` rows, with weights that give each region of the data its exact mass.

    A plain sample misjudges which of two clusters is the heavier, and so which way mass must flow.
    The draw is fixed, since it steers only the path to the solution.
    """
    rng = np.random.default_rng(0)
    landmarks = cost.take(columns=rng.permutation(cost.shape[1])[:_REGIONS])
    kernel = landmarks.kernel(problem.scale, device=problem.device)
    regions = kernel.strongest(np.zeros(landmarks.shape[1]), 1)[0][:, 0] + 1
    order = rng.permutation(len(weights))
    order = order[np.argsort(regions[order].astype(np.uint8), kind="stable")]
    cumulative = np.cumsum(weights[order])
    drawn = order[np.searchsorted(cumulative, (np.arange(size) + 0.5) / size * cumulative[-1])]
    rows = np.concatenate([drawn, order[np.diff(regions[order], prepend=-1) > 0]])
    return rows, np.bincount(regions, weights)[regions[rows]] / np.bincount(regions[rows])[regions[rows]]


class Anderson:
    """Mixes the last few proposals of a fixed-point iteration so that their residuals cancel."""

    def __init__(self, weights: Array, memory: int = 12) -> None:
        self._weights, self._seen = weights, 0
        self._proposals, self._residuals = np.empty((2, memory, len(weights)))
        self._gram = np.empty((memory, memory))

    def forget(self) -> None:
        """Start afresh."""
        self._seen = 0

    def propose(self, proposal: Array, residual: Array) -> Array:
        """The best mix of this proposal and the earlier ones."""
        slot, self._seen = self._seen % len(self._gram), self._seen + 1
        used = min(self._seen, len(self._gram))
        self._proposals[slot], self._residuals[slot] = proposal, residual * self._weights
        self._gram[slot, :used] = self._gram[:used, slot] = self._residuals[:used] @ self._residuals[slot]
        gram = self._gram[:used, :used].copy()
        gram.flat[:: used + 1] = gram.diagonal() * (1 + 1e-8) + 1e-100
        mix = lapack.dgesv(gram, np.ones(used))[2]
        return (mix / mix.sum()) @ self._proposals[:used]


class CoarseNewton:
    """Newton's step, with the plan's curvature read from a sample of its rows.

    Sinkhorn is slow to move mass between loosely linked clusters. With S the plan's rows scaled to sum
    to 1, and R its columns, Newton stretches the step by (I - RᵀS)⁻¹ = I + Rᵀ(I - S Rᵀ)⁻¹ S, and a few
    hundred rows see those slow directions about as well as all of them.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, (n, m) = problem, problem.cost.shape
        self._cost, self._size, pairs, held = problem.cost, min(n, 512), n * m, _MOST_COLUMNS
        if isinstance(problem.cost, TiledCost):  # the sample shrinks with the tiles, whose memory it must not dwarf
            self._cost, pairs = problem.cost.whole, problem.cost.tiles.weights.nnz * GROUP**2
            self._size = min(self._size, max(2 * _REGIONS, n // GROUP))
            held = min(held, max(4 * self._size, pairs // 2**14))
        self._width = min(m, held, max(4 * self._size, pairs // 2**14))
        self._columns = ALL if m <= held else np.sort(np.random.default_rng(0).permutation(m)[:held])
        # What building it costs, in iterations.
        self._price = self._size**2 * (self._width + self._size / 2) / 50 / (pairs + 5e5)
        self._first_wait = _FIRST_WAIT[problem.device] if problem.scale <= 110 * problem.epsilon else 0
        self._built_at = 0
        self._shares: Array | None = None

    def refresh(self, f: Array, g: Array, log_masses: Array, iteration: int) -> bool:
        """Measure the curvature at these potentials and row masses, if that is likely to pay. Says whether it did."""
        problem, (n, m) = self._problem, self._problem.cost.shape
        again = max(15 if self._size == n else 25, 4 * self._price)  # a sample's own noise hides small changes
        wait = max(self._price, self._first_wait, problem.newton_after) if self._shares is None else again
        if iteration - self._built_at < wait or not self._cost.is_dense:
            return False
        rows, masses = np.arange(n), np.maximum(np.exp(log_masses - max(log_masses.max(), -1e300)), 1e-6)
        if self._size < n:
            rows, masses = sample_rows(self._cost, masses, self._size - _REGIONS, problem)
        log_v = (problem.log_weights[1] + g)[self._columns]
        kernel = self._cost.take(rows, self._columns).kernel(problem.epsilon, device=problem.device)
        shares = kernel.shares(log_v)
        shares *= shares > 1e-12  # their products would be subnormal, and slow
        masses = (masses / masses.max()).astype(np.float32)
        row_gains, column_gains = problem.responses(f, g)
        inverse_sums = 1 / (masses @ shares + np.float32(1e-9))
        seen = np.sort(np.random.default_rng(0).permutation(len(log_v))[: self._width])
        scaled = shares.take(seen, axis=1)
        coverage = scaled.sum(1, keepdims=True) + np.float32(1e-20)
        scaled *= np.sqrt(inverse_sums * column_gains[self._columns], dtype=np.float32)[seen]
        self._row_weights = (masses * row_gains[rows]).astype(np.float32)
        links = scaled @ scaled.T
        del scaled
        links /= coverage
        links *= self._row_weights
        # In a sample, a row that links mostly to itself looks more isolated than it is.
        caution = 1e-4 if (self._size, self._width) == (n, m) else 0.005 + 0.5 * links.diagonal()
        links *= links > 1e-10
        self._factors = lapack.sgetrf(np.diag(np.ones(len(rows), np.float32) + caution) - links)[:2]
        self._shares, self._built_at = shares, iteration
        if self._columns is ALL:
            self._spread = lambda on_rows: (on_rows * self._row_weights) @ shares * (inverse_sums * column_gains)
        else:  # R is too long to hold
            back = self._cost.take(rows).T.kernel(problem.epsilon, device=problem.device)
            log_u = np.log(masses) - np.nan_to_num(kernel.log_sums(log_v, len(rows)), neginf=0)
            self._spread = lambda on_rows: (
                back.average(log_u, (on_rows * row_gains[rows])[:, None])[:, 0] * column_gains
            )
        return True

    def stretch(self, step: Array) -> Array:
        """Newton's step from Sinkhorn's."""
        if self._shares is None:
            return step
        on_rows = self._shares @ step[self._columns].astype(np.float32)
        if self._problem.is_balanced:  # a constant added to g changes nothing
            on_rows -= self._row_weights @ on_rows / self._row_weights.sum()
        solved = lapack.sgetrs(*self._factors, on_rows)[0]
        return step + self._spread(solved)
