"""The CUDA kernel against float64 numpy, and the solvers on it against the CPU.

Without a GPU only the error messages are tested, unless TRITON_INTERPRET=1 runs the kernel on the CPU, slowly.
"""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import cellferry as cf
from cellferry.ot import _devices
from cellferry.ot._devices import kernel_on
from cellferry.ot._kernel import Ban, Layout, RowRule

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FORMS, DTYPES = ["product", "root", "matrix"], [np.float32, np.float64]
large = pytest.mark.skipif(INTERPRETED, reason="too slow to interpret")


def clouds(n, m, depth=30):
    rng = np.random.default_rng(0)
    centres = 2 * rng.normal(size=(5, depth))
    return [centres[rng.integers(5, size=size)] + rng.normal(size=(size, depth)) for size in (n, m)]


def layout_of(form, dtype, n, m, depth=30, banned=False):
    rng = np.random.default_rng(n + m)
    left, right = (rng.normal(size=(size, depth)) / np.sqrt(depth) for size in (n, m))
    if form == "root":  # away from zero, where a root magnifies rounding
        left, right = np.abs(left) + 0.01, np.abs(right) + 0.01
    if form == "matrix":
        left, right = np.where(rng.random((n, m)) < 0.1, np.inf, rng.random((n, m))), np.empty((0, 0))
    bans = ()
    if banned:
        labels = rng.integers(-1, 4, n), rng.integers(0, 3, m)  # rows labelled 3 have nowhere to go
        bans = Ban(rng.integers(-1, 9, n), rng.integers(-1, 9, m), True), Ban(*labels, False)
    return Layout(form, left.astype(dtype), right.astype(dtype), 2.0, rng.normal(size=n), rng.random(m), bans)


def exponents_of(layout, epsilon):
    core = layout.left.astype(float)
    if layout.form != "matrix":
        core = -core @ layout.right.T if layout.form == "product" else np.sqrt(np.abs(core @ layout.right.T))
    logs = -(layout.rows[:, None] + layout.columns + layout.unit * core) / epsilon
    for ban in layout.bans:
        logs[ban.covers(np.arange(len(logs))[:, None], np.arange(logs.shape[1]))] = -np.inf
    return logs


def shares_of(logs):
    return np.exp(logs - np.maximum(logsumexp(logs, axis=1, keepdims=True), -1e300))


def scalings(*shape):
    log_v = np.random.default_rng(1).normal(size=shape)
    log_v[..., 2::7] = -np.inf
    return log_v


def check_strongest(kernel, log_v, logs, k, tol):
    columns, found = kernel.strongest(log_v, k)
    expected = -np.sort(-np.pad(logs, ((0, 0), (0, k)), constant_values=-np.inf), axis=1)[:, :k]
    assert_allclose(found, expected, atol=tol, rtol=0)
    assert_array_equal(columns < 0, expected == -np.inf)
    assert_allclose(np.take_along_axis(logs, columns, 1)[columns >= 0], expected[columns >= 0], atol=2 * tol, rtol=0)
    ordered = np.sort(columns, axis=1)
    assert not ((np.diff(ordered, axis=1) == 0) & (ordered[:, 1:] >= 0)).any()


def check_every_method(layout, epsilon=0.2, p=5):
    (n, m), rng = (len(layout.rows), len(layout.columns)), np.random.default_rng(2)
    tol = 1e-5 if layout.left.dtype == np.float32 else 1e-12
    kernel, log_v, rule = kernel_on("cuda", layout, epsilon), scalings(m), RowRule(rng.normal(size=n), 0.9, 0.3)
    logs = exponents_of(layout, epsilon) + log_v
    shares, expected_rows = shares_of(logs), logsumexp(logs, axis=1)
    log_rows, log_columns = kernel.sweep(log_v, rule)
    assert_allclose(log_rows, expected_rows, atol=tol, rtol=0)
    expected_columns = logsumexp(logs + (rule.log_a + rule.potential(expected_rows))[:, None], axis=0)
    assert_allclose(log_columns, expected_columns, atol=tol, rtol=0)
    assert_array_equal(kernel.log_sums(log_v, n), log_rows)
    assert_allclose(kernel.shares(log_v), shares, rtol=tol)
    on_rows, on_columns = rng.random((n, p)), rng.random((m, p))
    assert_allclose(kernel.average(log_v, on_columns), shares @ on_columns, rtol=tol)
    assert_allclose(kernel.spread(log_v, on_rows), shares.T @ on_rows, rtol=tol)
    check_strongest(kernel, log_v, logs, 7, tol)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"needs .*triton.*cellferry\[gpu\]"):
        cf.ot.solve(*clouds(5, 6), device="cuda")


def test_a_missing_gpu_is_named(monkeypatch):
    torch = SimpleNamespace(__version__="2.10+cpu", cuda=SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(_devices, "find_spec", lambda name: name)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        kernel_on("cuda", layout_of("product", np.float32, 5, 6), 1.0)


@pytest.mark.usefixtures("gpu")
class TestKernel:
    @pytest.mark.parametrize("banned", [False, True])
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("form", FORMS)
    def test_forms(self, form, dtype, banned):
        check_every_method(layout_of(form, dtype, 141, 77, banned=banned))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("depth", [1, 32, 50, 130, pytest.param(2000, marks=large)])
    def test_depths(self, depth, dtype):
        check_every_method(layout_of("product", dtype, 70, 67, depth), epsilon=0.2 if depth > 1 else 3.0)

    @pytest.mark.parametrize(
        ("n", "m", "p"),
        [(1, 1, 1), (128, 256, 32), (3, 1100, 33), (1100, 3, 1), (1100, 5, 70)]
        + [pytest.param(*shape, marks=large) for shape in [(3000, 3001, 40), (300_000, 20, 3), (20, 300_000, 3)]],
    )
    def test_shapes(self, n, m, p):
        check_every_method(layout_of("product", np.float32, n, m), p=p)

    @pytest.mark.parametrize("p", [1, 3])
    @pytest.mark.parametrize("own_scalings", [False, True])
    def test_groups(self, own_scalings, p):
        layout, rng = layout_of("product", np.float32, 1200, 40, banned=True), np.random.default_rng(0)
        bounds, log_v = np.array([0, 1, 1, 70, 1200]), scalings(4, 40) if own_scalings else scalings(40)
        on_rows, on_columns = rng.random((1200, p)), rng.random((4, 40, p))
        kernel, logs = kernel_on("cuda", layout, 0.2), exponents_of(layout, 0.2)
        means, sums = kernel.average(log_v, on_columns, bounds), kernel.spread(log_v, on_rows, bounds)
        for group, (start, stop) in enumerate(pairwise(bounds)):
            shares = shares_of(logs + np.broadcast_to(log_v, (4, 40))[group])[start:stop]
            assert_allclose(means[start:stop], shares @ on_columns[group], rtol=1e-5)
            assert_allclose(sums[group], shares.T @ on_rows[start:stop], rtol=1e-5)

    @pytest.mark.parametrize("k", [1, 32, 33, 65, 200])
    def test_any_k(self, k):
        layout = layout_of("product", np.float32, 40, 150, banned=True)
        check_strongest(
            kernel_on("cuda", layout, 0.2), scalings(150), exponents_of(layout, 0.2) + scalings(150), k, 1e-5
        )

    @pytest.mark.parametrize(("m", "k"), [(300, 20), (300, 100), pytest.param(50_000, 20, marks=large)])
    def test_ties_go_to_the_first_column(self, m, k):
        matrix = np.random.default_rng(0).integers(m // 6, size=(9, m)).astype(np.float32)
        kernel = cf.ot.MatrixCost(matrix).kernel(1.0, device="cuda")
        assert_array_equal(kernel.strongest(np.zeros(m), k)[0], np.argsort(matrix, kind="stable")[:, :k])

    def test_every_column_forbidden(self):
        kernel, log_v = kernel_on("cuda", layout_of("product", np.float32, 9, 8), 0.2), np.full(8, -np.inf)
        assert np.isneginf(np.concatenate(kernel.sweep(log_v, RowRule(np.zeros(9))))).all()
        assert not kernel.shares(log_v).any()
        assert not kernel.average(log_v, np.ones((8, 2))).any()
        assert not kernel.spread(log_v, np.ones((9, 2))).any()
        assert (kernel.strongest(log_v, 3)[0] == -1).all()

    def test_float32_holds_for_points_of_any_size(self):
        layout, sizes = layout_of("product", np.float32, 60, 32), np.geomspace(1e-9, 1e9, 60, dtype=np.float32)[:, None]
        layout = replace(layout, left=layout.left * sizes, rows=np.zeros(60), columns=np.zeros(32))
        columns, logs = kernel_on("cuda", layout, 2.0).strongest(np.zeros(32), 32)
        assert (np.abs(logs - np.take_along_axis(exponents_of(layout, 2.0), columns, 1)) / sizes).max() < 4e-7

    @pytest.mark.skipif(INTERPRETED, reason="the interpreter rounds a product by the shape of its tile")
    def test_mass_is_conserved_where_exponents_are_huge(self):
        kernel, log_v = kernel_on("cuda", layout_of("product", np.float32, 200, 150), 1e-8), np.zeros(150)
        assert_allclose(np.exp(kernel.sweep(log_v, RowRule(np.zeros(200)))[1]).sum(), 200, rtol=1e-6)
        assert_allclose(kernel.spread(log_v, np.ones((200, 2))).sum(0), 200, rtol=1e-6)
        assert_allclose(kernel.average(log_v, np.ones((150, 2))), 1, rtol=1e-6)

    def test_inputs_may_be_read_only_or_strided_and_are_not_changed(self):
        layout = layout_of("product", np.float32, 20, 30)
        layout = replace(layout, left=layout.left[::-1], right=np.asfortranarray(layout.right))
        kernel, values = kernel_on("cuda", layout, 0.2), np.ones((20, 1), np.float32)
        expected = shares_of(exponents_of(layout, 0.2)).T @ values
        for given in (values, values[:, ::-1], np.broadcast_to(np.float32(1), (20, 1))):
            assert_allclose(kernel.spread(np.zeros(30), given), expected, rtol=1e-5)
        assert (values == 1).all()

    @large
    def test_large_arrays_travel_whole(self):
        from cellferry.ot._cuda.transfers import download, upload

        values = np.random.default_rng(0).random((30, 1_000_003)).T
        assert_array_equal(download(upload(values, np.float32, _devices._gpu())), values.astype(np.float32))

    def test_threads_share_a_kernel_and_get_the_same_bits(self):
        layout = layout_of("product", np.float32, 150, 140)
        kernel, rule = kernel_on("cuda", layout, 0.2), RowRule(np.zeros(150))
        starts = list(np.random.default_rng(0).normal(size=(16, 140)))
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda log_v: kernel.sweep(log_v, rule)[1], starts))
        assert_array_equal(found, [kernel_on("cuda", layout, 0.2).sweep(log_v, rule)[1] for log_v in starts])

    @large
    def test_a_new_shape_compiles_nothing(self, monkeypatch):
        from triton import knobs

        check_every_method(layout_of("product", np.float32, 33, 35))
        compiled = []
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
        for n, m, depth, p in [(16, 1, 16, 16), (1, 64, 32, 2), (4096, 2049, 29, 64)]:
            check_every_method(layout_of("product", np.float32, n, m, depth), p=p)
        assert not compiled

    @large
    def test_offsets_past_32_bits(self):
        import torch

        n, m = 2**16 + 64, 2**15
        if torch.cuda.mem_get_info()[0] < 5 * n * m:
            pytest.skip("needs 11 GB of GPU memory")
        matrix = np.zeros((n, m), np.float32)  # untouched pages take no memory
        matrix[-1, -2] = -30
        kernel = kernel_on("cuda", Layout("matrix", matrix, matrix[:0, :0], 1.0, np.zeros(n), np.zeros(m)), 1.0)
        log_rows, log_columns = kernel.sweep(np.zeros(m), RowRule(np.zeros(n)))
        assert_allclose(log_rows[-2:], [np.log(m), 30], rtol=1e-6)
        assert_allclose(np.exp(log_columns[-2:]), (n - 1) / m + np.array([1, 0]), rtol=1e-5)


@large
@pytest.mark.usefixtures("gpu")
class TestSolvers:
    @pytest.mark.parametrize(
        "options",
        [{}, {"epsilon": 0.001}, {"tol": 1e-9}, {"rho": 0.1}, {"mass": 0.7}, {"metric": "euclidean"}],
        ids=str,
    )
    def test_entropic(self, options):
        x, y = clouds(2000, 1700)
        found, expected = (cf.ot.solve(x, y, device=device, **options) for device in ("cuda", "cpu"))
        plan, tol = found.to_dense(), options.get("tol", 1e-3)
        assert np.abs(plan - expected.to_dense()).sum() < 20 * tol
        assert_allclose(found.cost, expected.cost, rtol=10 * tol)
        assert_allclose(plan.sum(0), found.marginals[1], rtol=1e-4, atol=1e-12)
        assert_allclose(found.pull(y), plan @ y, atol=1e-7)
        assert_allclose(found.push(x), plan.T @ x, atol=1e-7)
        assert_array_equal(pickle.loads(pickle.dumps(found)).pull(y), found.pull(y))

    @pytest.mark.skipif(find_spec("ot") is None, reason="needs POT")
    @pytest.mark.parametrize("mass", [None, 0.8])
    def test_exact(self, mass):
        costs = [cf.ot.solve(*clouds(900, 800), epsilon=0, mass=mass, device=device).cost for device in ("cuda", "cpu")]
        assert_allclose(*costs, rtol=1e-8)

    def test_factored(self):
        costs = [cf.ot.solve_factored(*clouds(2000, 1700), device=device).cost for device in ("cuda", "cpu")]
        assert_allclose(*costs, rtol=1e-3)

    @pytest.mark.parametrize(
        "options", [{}, {"metric": "euclidean"}, {"rho": 1}, {"rank": 10}, {"n_partners": 20, "rho": 1}], ids=str
    )
    def test_fused_gromov(self, options):
        x, y = clouds(900, 800)
        plans = [
            cf.ot.solve_gromov(x, y[:, ::-1], features=(x[:, :3], y[:, :3]), device=device, **options)
            for device in ("cuda", "cpu")
        ]
        assert np.abs(plans[0].to_dense() - plans[1].to_dense()).sum() < 0.05

    @pytest.mark.parametrize("depth", [2, 30])
    def test_neighbors(self, depth):
        x = clouds(20_000, 1, depth)[0]
        found, expected = (cf.ot.nearest_neighbors(x, device=device) for device in ("cuda", "cpu"))
        assert_array_equal(found, expected)

    def test_batch_correction(self):
        x, y = clouds(3000, 2500)
        batches = cf.steps.Batches.of({"x": x, "y": y + 0.5}, {"x": np.arange(3000), "y": np.arange(3000, 5500)})
        found, expected = (cf.steps.HubTransport(device=device)(batches) for device in ("cuda", "cpu"))
        assert np.abs(found.points - expected.points).mean() < 1e-3
        assert np.abs(found.matched - expected.matched).mean() < 1e-3


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")  # results are uninitialised
@pytest.mark.parametrize(
    ("capability", "form", "dtype"), [(90, "product", np.float32), (80, "root", np.float64), (86, "matrix", np.float32)]
)
def test_the_passes_compile_for_a_real_card(monkeypatch, capability, form, dtype):
    """The interpreter accepts code that Triton's compiler refuses."""
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    from cellferry.ot._cuda.kernel import CudaKernel

    card = SimpleNamespace(
        get_current_device=lambda: f"pretended {capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    run, shared_memory = triton.JITFunction.run, {}

    def compile_only(function, *arguments, **options):
        compiled = run(function, *arguments, **options | {"warmup": True})
        shared_memory[compiled.name] = compiled.metadata.shared

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=card))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    kernel, log_v = CudaKernel(layout_of(form, dtype, 70, 90, banned=True), 0.5, torch.device("cpu")), np.zeros(90)
    kernel.sweep(log_v, RowRule(np.zeros(70)))
    kernel.average(log_v, np.ones((90, 3)))
    kernel.spread(log_v, np.ones((70, 3)))
    kernel.shares(log_v)
    kernel.strongest(log_v, 5)
    assert len(shared_memory) >= 8
    assert max(shared_memory.values()) <= 99 * 1024  # the least that a supported card has
