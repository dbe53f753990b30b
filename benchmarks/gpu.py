"""Times entropic transport on a GPU against flash-sinkhorn, POT and ott-jax, at equal accuracy.

    python benchmarks/gpu.py --sizes 50000 200000

Each library gets a fresh process and numpy arrays, so uploads count. Its plan is then checked here, in float64.
POT and flash-sinkhorn stop on other norms, so they are told how many iterations reach the L1 error: that search is
not timed. Past 50,000 points ott-jax must stream its cost, which needs jax below 0.11.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

TOL = 1e-3
DEPTH = 30
CHECKED = 10_000  # rows and columns whose sums are checked
POT_UP_TO, OTT_STORES_UP_TO, CPU_UP_TO, STREAMED_UP_TO = 30_000, 50_000, 100_000, 200_000


class Case(NamedTuple):
    n: int
    epsilon: float
    plain_iterations: int = 0


class Result(NamedTuple):
    method: str
    case: Case
    first: float
    again: float
    iterations: int
    log_scalings: tuple[np.ndarray, np.ndarray]
    """The plan is exp(log u + log v - C / epsilon)."""


Solver = Callable[[np.ndarray, np.ndarray, Case], tuple[Any, Any, int]]
Solvers = dict[str, tuple[Solver, float]]  # and the largest size for each


def clouds(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Two batches of the same twelve types, in other proportions and with a shift."""
    rng = np.random.default_rng(0)
    spectrum = np.arange(1, DEPTH + 1) ** -0.5
    centres, shift = 4 * spectrum * rng.normal(size=(12, DEPTH)), spectrum * rng.normal(size=DEPTH)
    shares = rng.dirichlet(np.full(12, 5.0), 2)
    x, y = (centres[rng.choice(12, n, p=p)] + rng.normal(size=(n, DEPTH)) for p in shares)
    return x.astype(np.float32), (y + shift).astype(np.float32)


def mean_cost(x: Any, y: Any) -> float:
    """The mean squared distance, for arrays of any of the libraries."""
    return float((x**2).sum(1).mean() + (y**2).sum(1).mean() - 2 * (x.mean(0) * y.mean(0)).sum())


def cellferry_solvers(device: str) -> Solvers:
    from cellferry import settings
    from cellferry.ot import solve

    settings.near_linear_above = np.inf  # both devices solve the same problem
    if device == "cuda":
        import torch

        torch.zeros(1, device="cuda")

    def run(x: np.ndarray, y: np.ndarray, case: Case) -> tuple[Any, Any, int]:
        plan: Any = solve(x, y, epsilon=case.epsilon, tol=TOL, device=device)
        log_u, log_v = (potential / plan.epsilon - np.log(case.n) for potential in plan.potentials)
        return log_u, log_v, plan.convergence.n_iter

    return {f"cellferry {device}": (run, np.inf if device == "cuda" else CPU_UP_TO)}


def pot_solvers() -> Solvers:
    os.environ.update({f"POT_BACKEND_DISABLE_{name}": "1" for name in ("JAX", "CUPY", "TENSORFLOW")})
    import ot
    import torch

    torch.zeros(1, device="cuda")

    def run(x: np.ndarray, y: np.ndarray, case: Case, dtype: Any) -> tuple[Any, Any, int]:
        p, q = (torch.as_tensor(points, device="cuda").to(dtype) for points in (x, y))
        a = p.new_full((case.n,), 1 / case.n)
        options = {"numItermax": case.plain_iterations, "stopThr": 0, "log": True, "warn": False}
        log = ot.sinkhorn(a, a, ot.dist(p, q), case.epsilon * mean_cost(p, q), **options)[1]
        return log["u"].log().cpu().numpy(), log["v"].log().cpu().numpy(), log["niter"] + 1

    return {f"POT {name}": (partial(run, dtype=getattr(torch, name)), POT_UP_TO) for name in ("float32", "float64")}


def flash_solvers() -> Solvers:
    import torch
    from flash_sinkhorn.sinkhorn_solvers import sinkhorn_flashstyle_alternating as solve

    torch.zeros(1, device="cuda")

    def run(x: np.ndarray, y: np.ndarray, case: Case, tf32: bool) -> tuple[Any, Any, int]:
        p, q = (torch.as_tensor(points, device="cuda") for points in (x, y))
        a, epsilon = p.new_full((case.n,), 1 / case.n), case.epsilon * mean_cost(p, q)
        potentials = solve(p, q, a, a, eps=epsilon, n_iters=case.plain_iterations, allow_tf32=tf32)
        log_u, log_v = (potential.cpu().numpy() / epsilon - np.log(case.n) for potential in potentials)
        return log_u, log_v, case.plain_iterations

    return {
        f"flash-sinkhorn {name}": (partial(run, tf32=name == "tf32"), STREAMED_UP_TO) for name in ("tf32", "float32")
    }


def ott_solvers() -> Solvers:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    jax.config.update("jax_default_matmul_precision", "highest")  # the default is tf32
    jax.numpy.zeros(1).block_until_ready()

    @partial(jax.jit, static_argnums=3)
    def solve(x: Any, y: Any, epsilon: float, lse_mode: bool) -> tuple[Any, Any, Any]:
        geometry = PointCloud(x, y, epsilon=epsilon, batch_size=None if len(x) <= OTT_STORES_UP_TO else 4096)
        out = linear.solve(geometry, threshold=TOL, lse_mode=lse_mode)
        return out.f / epsilon, out.g / epsilon, out.n_iters

    def run(x: np.ndarray, y: np.ndarray, case: Case, lse_mode: bool = True) -> tuple[Any, Any, int]:
        p, q = jax.device_put((x, y))
        return jax.device_get(solve(p, q, case.epsilon * mean_cost(p, q), lse_mode))

    return {"ott-jax": (run, STREAMED_UP_TO), "ott-jax kernel mode": (partial(run, lse_mode=False), STREAMED_UP_TO)}


LIBRARIES: dict[str, Callable[[], Solvers]] = {
    "cuda": partial(cellferry_solvers, "cuda"),
    "cpu": partial(cellferry_solvers, "cpu"),
    "flash": flash_solvers,
    "pot": pot_solvers,
    "ott": ott_solvers,
}


def timed(job: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    value = job(*arguments)
    return time.perf_counter() - start, value


def measure(library: str, cases: list[Case]) -> tuple[float, list[Result]]:
    """The time to import a library and start its device; each first call, and the median of later ones if short."""
    startup, solvers = timed(LIBRARIES[library])
    results = []
    for method, (solver, largest) in solvers.items():
        for case in (case for case in cases if case.n <= largest):
            x, y = clouds(case.n)
            first, (log_u, log_v, iterations) = timed(solver, x, y, case)
            later = [timed(solver, x, y, case)[0]] if first < 10 else [first]
            later += [timed(solver, x, y, case)[0] for _ in range(min(int(1 / later[0]), 8))]
            results.append(Result(method, case, first, float(np.median(later)), int(iterations), (log_u, log_v)))
    return startup, results


def on_gpu(*arrays: np.ndarray) -> Iterator[Any]:
    import torch

    return (torch.tensor(values, dtype=torch.float64, device="cuda") for values in arrays)


def with_plain_iterations(case: Case) -> Case:
    """Counts the iterations that Sinkhorn's own algorithm, as POT runs it, needs."""
    import torch

    if case.n > STREAMED_UP_TO:
        return case
    x, y = on_gpu(*clouds(case.n))
    epsilon = case.epsilon * mean_cost(x, y)

    def column_sums(v: Any) -> Any:
        blocks = (torch.cdist(part, y).square_().div_(-epsilon).exp_() for part in x.split(2**28 // case.n))
        return sum((1 / (kernel @ v)) @ kernel for kernel in blocks)

    sums, iterations, error = column_sums(torch.ones_like(y[:, 0])), 1, np.inf
    while error > TOL:
        v = 1 / sums
        sums = column_sums(v)
        iterations, error = iterations + 1, float((sums * v - 1).abs().mean())
    return case._replace(plain_iterations=iterations)


def marginal_error(result: Result) -> float:
    """The L1 error of both marginals, on a sample of each where they are long."""
    import torch

    x, y, log_u, log_v = on_gpu(*clouds(result.case.n), *result.log_scalings)
    epsilon, error = result.case.epsilon * mean_cost(x, y), 0.0
    for own, other, log_own, log_other in ((x, y, log_u, log_v), (y, x, log_v, log_u)):
        logs = [(log_other - torch.cdist(part, other) ** 2 / epsilon).logsumexp(1) for part in own[:CHECKED].split(250)]
        error += float(((torch.cat(logs) + log_own[:CHECKED]).exp() * result.case.n - 1).abs().mean())
    return error


def report(library: str, cases: list[Case], note: str = "") -> None:
    import torch

    torch.cuda.empty_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        startup, results = process.submit(measure, library, cases).result()
    for result in results:
        print(
            f"| {result.method}{note} | {result.case.n} | {result.case.epsilon} | {startup:.1f} | {result.first:.3f} "
            f"| {result.again:.4f} | {result.iterations} | {marginal_error(result):.1e} |",
            flush=True,
        )


def compare_devices() -> None:
    """Our other solvers on both devices, after a first call on fewer points."""
    import cellferry as cf

    def correct(x: np.ndarray, y: np.ndarray, device: Any) -> Any:
        rows = np.split(np.arange(2 * len(x)), 4)
        parts = dict(zip("abcd", np.split(np.concatenate([x, y]), 4), strict=True))
        return cf.steps.HubTransport(device=device)(cf.steps.Batches.of(parts, dict(zip(parts, rows, strict=True))))

    tasks: list[tuple[str, int, Callable[..., Any]]] = [
        ("unbalanced, rho=1", 100_000, partial(cf.ot.solve, rho=1)),
        ("partial, mass=0.8", 30_000, partial(cf.ot.solve, mass=0.8)),
        ("exact", 10_000, partial(cf.ot.solve, epsilon=0)),
        ("solve_factored", 100_000, cf.ot.solve_factored),
        ("nearest_neighbors", 300_000, cf.ot.nearest_neighbors),
        ("HubTransport, two batches a side", 50_000, correct),
        ("HubTransport, two batches a side", 500_000, correct),
    ]
    print("| task | points a side | cuda, s | cpu, s |\n" + "|---" * 4 + "|")
    for name, n, task in tasks:
        times = []
        for run in (partial(task, device="cuda"), partial(task, device="cpu")):
            run(*clouds(n // 10))
            times.append(timed(run, *clouds(n))[0])
        print(f"| {name} | {n} | {times[0]:.2f} | {times[1]:.2f} |", flush=True)


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[50_000, 200_000])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.05, 0.01])
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--other-solvers", action="store_true", help="compare our two devices on these instead")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores\n")
    if options.other_solvers:
        return compare_devices()
    cases = [with_plain_iterations(Case(n, epsilon)) for n in options.sizes for epsilon in options.epsilons]
    print("| method | points a side | epsilon | import, s | first call, s | later calls, s | iterations | L1 error |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        for library in options.libraries:
            if library == "cuda":
                report(library, cases[:1], ", nothing compiled yet")
            report(library, cases)


if __name__ == "__main__":
    main()
