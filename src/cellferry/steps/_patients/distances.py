"""Transport distances between samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from ..._settings import settings
from ..._workers import solve_each
from ...ot import Cost, MatrixCost, PointCloud, solve_factored
from ...ot._checks import require_choice, require_count, require_positive
from ...ot._costs import on_sphere
from ...ot._devices import require_device
from ...ot._many import Clouds, exact_costs
from ...ot._simplex import DENSE_SIDE
from ...ot._solve import EPSILON, pose, solve_entropic, solve_problem
from ...ot._threads import run_all, serial_blas
from ...ot._types import Array, Device, Metric, Seed

Method = Literal["exact", "entropic", "factored"]
type CostFunction = Callable[[Array, Array], Array]
_TASKS_IN_A_CHUNK = {"exact": 32, "entropic": 4, "factored": 1}  # each takes about as long
_SCALE_CELLS = 1024
_TOL = 1e-4  # a divergence is a small difference of large terms


@dataclass(frozen=True)
class SampleDistance:
    """The options are those of `cellferry.tl.sample_distances`."""

    method: Method = "exact"
    metric: Metric | CostFunction = "euclidean"
    epsilon: float = EPSILON
    n_hubs: int = 10
    rng: Seed = 0
    device: Device = "cpu"

    def __post_init__(self) -> None:
        require_choice(self.method, get_args(Method), "method")
        require_positive(self.epsilon, "epsilon")
        require_count(self.n_hubs, "n_hubs")
        require_device(self.device)
        if not callable(self.metric):
            require_choice(self.metric, get_args(Metric), "metric")
        elif self.method == "factored":
            raise ValueError("A factored distance averages cells, so it needs a named metric or a projection.")

    def matrix(self, clouds: Clouds) -> Array:
        """Samples × samples."""
        count = len(clouds)
        settings.require_memory(32.0 * count * count, f"Comparing {count} samples", "Check sample_key")
        pairs, matrix = np.column_stack(np.triu_indices(count, 1)), np.zeros((count, count))
        matrix[pairs[:, 0], pairs[:, 1]] = self.between(clouds, pairs)
        return matrix + matrix.T

    def between(self, clouds: Clouds, pairs: Array) -> Array:
        """The distances of some pairs of samples."""
        if not callable(self.metric):
            clouds = clouds.at(on_sphere(clouds.points, self.metric, "the cells' coordinates"))
        if self.method == "entropic":
            # One epsilon for all pairs makes their values comparable, and each sample's own term is needed once.
            few = clouds.points[:: 1 + len(clouds.points) // _SCALE_CELLS]
            even = np.full(len(few), 1 / len(few))
            scale, own = self.cost(few, few).mean(even, even) or 1.0, np.arange(len(clouds)).repeat(2).reshape(-1, 2)
            values = self._costs(clouds, np.concatenate([own, pairs]), scale)
            costs = np.maximum(values[len(own) :] - values[pairs].mean(1), 0)
        else:
            costs = self._costs(clouds, pairs, 0.0)
        return np.sqrt(costs) if self.metric == "sqeuclidean" else costs

    def _costs(self, clouds: Clouds, pairs: Array, scale: float) -> Array:
        seed = int(np.random.default_rng(self.rng).integers(2**32))
        tasks = clouds.tasks(pairs, _TASKS_IN_A_CHUNK[self.method])
        chunks = [_Chunk(self, clouds, pairs[task], scale, seed) for task in tasks]
        return np.concatenate([np.empty(0), *solve_each(_solve_chunk, chunks, "Pairs of samples")])

    def cost(self, x: Array, y: Array) -> Cost:
        """Between the cells of two samples."""
        if not callable(self.metric):
            return PointCloud(x, y, "euclidean" if self.metric == "euclidean" else "sqeuclidean")
        settings.require_memory(8.0 * len(x) * len(y), "The costs of a metric that is a function", "Pass max_cells")
        cost = MatrixCost(self.metric(x, y))
        if cost.shape != (len(x), len(y)):
            raise ValueError(f"metric must return a {len(x)} × {len(y)} matrix of costs, but gave {cost.shape}.")
        return cost


@dataclass(frozen=True)
class _Chunk:
    distance: SampleDistance
    clouds: Clouds
    pairs: Array
    scale: float
    seed: int


def _solve_chunk(chunk: _Chunk) -> Array:
    distance, clouds, pairs = chunk.distance, chunk.clouds, chunk.pairs
    root, device = distance.metric == "euclidean", distance.device

    def one(pair: Array) -> float:
        (x, y), (a, b) = (clouds[k] for k in pair), (w / w.sum() for w in map(clouds.weights_of, pair))
        if distance.method == "factored":
            plan = solve_factored(x, y, n_hubs=distance.n_hubs, a=a, b=b, rng=chunk.seed, device=device)
            return float(plan.weights @ np.linalg.norm(plan.shifts, axis=1)) if root else plan.squared_distance
        if distance.method == "exact":
            return solve_problem(pose(distance.cost(x, y), a, b, epsilon=0, device=device)).cost
        problem = pose(distance.cost(x, y), a, b, epsilon=distance.epsilon, scale=chunk.scale, device=device)
        return solve_entropic(problem, _TOL, None).objective

    batched, costs = np.zeros(len(pairs), bool), np.empty(len(pairs))
    if distance.method == "exact" and not callable(distance.metric):
        sizes = clouds.sizes[pairs]
        batched = (sizes.max(1) <= DENSE_SIDE) & (8 * sizes.prod(1) <= settings.memory_budget)
        costs[batched] = exact_costs(clouds, pairs[batched], root=root)
    with serial_blas():
        costs[~batched] = run_all(one, pairs[~batched])
    return costs
