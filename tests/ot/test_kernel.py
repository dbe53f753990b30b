import os

import numpy as np
import pytest
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from cellferry.ot import MatrixCost, PointCloud, SparseCost
from cellferry.ot._kernel import RowRule


def build(kind, x, y):
    if kind == "matrix":
        return MatrixCost(cdist(x, y, "cityblock")), cdist(x, y, "cityblock")
    if kind == "sparse":
        matrix = cdist(x, y)
        listed = matrix < np.median(matrix)
        return SparseCost(sparse.csr_matrix(matrix * listed)), np.where(listed, matrix, np.inf)
    return PointCloud(x, y, kind), cdist(x, y, kind)


@pytest.mark.parametrize("kind", ["sqeuclidean", "euclidean", "cosine", "correlation", "matrix", "sparse"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-9)])
@given(n=st.integers(1, 80), m=st.integers(1, 150), d=st.integers(3, 40), p=st.integers(1, 70), banned=st.booleans())
def test_every_operation_equals_dense_arithmetic(kind, dtype, tolerance, n, m, d, p, banned):
    rng = np.random.default_rng([n, m, d])
    cost, matrix = build(kind, rng.normal(size=(n, d)), rng.normal(size=(m, d)) + 1)
    if banned:
        rows, columns = rng.integers(-1, 3, n), rng.integers(-1, 3, m)
        cost = cost.within_labels(rows, columns)
        matrix[(rows[:, None] != columns) & (rows[:, None] >= 0) & (columns >= 0)] = np.inf
    np.testing.assert_allclose(cost.to_dense(), matrix, atol=1e-9)
    np.testing.assert_allclose(cost.T.take(np.arange(m)[::2]).to_dense(), matrix.T[::2], atol=1e-9)
    epsilon, log_v = 0.1 * (matrix[np.isfinite(matrix)].max(initial=1)), rng.normal(size=m)
    kernel, logs = cost.kernel(epsilon, dtype), log_v - matrix / epsilon
    sums = logsumexp(logs, axis=1)
    shares = np.exp(logs - np.maximum(sums, -1e300)[:, None])
    close = {"atol": tolerance, "rtol": tolerance}

    log_rows, log_columns = kernel.sweep(log_v, RowRule(np.zeros(n), damping=0.7))
    np.testing.assert_allclose(log_rows, sums, **close)
    np.testing.assert_allclose(np.exp(log_columns), np.exp(0.3 * sums) @ shares, **close)
    np.testing.assert_allclose(kernel.shares(log_v), shares, **close)
    right, left = rng.normal(size=(m, p)), rng.normal(size=(n, p))
    np.testing.assert_allclose(kernel.average(log_v, right), shares @ right, **close)
    np.testing.assert_allclose(kernel.spread(log_v, left), shares.T @ left, **close)
    found, values = kernel.strongest(log_v, p)
    padded = np.column_stack([logs, np.full((n, p), -np.inf)])
    np.testing.assert_allclose(values, -np.sort(-padded)[:, :p], **close)
    np.testing.assert_allclose(np.take_along_axis(padded, found.astype(int), 1), values, **close)


def test_groups_of_rows_have_their_own_columns():
    rng = np.random.default_rng(0)
    x, y, bounds = rng.normal(size=(100, 4)), rng.normal(size=(9, 4)), np.array([0, 1, 40, 100])
    log_v, values = rng.normal(size=(3, 9)), rng.normal(size=(3, 9, 2))
    kernel = PointCloud(x, y).kernel(2.0, np.float64)
    for group in range(3):
        rows = slice(*bounds[group : group + 2])
        shares = kernel.shares(log_v[group])[rows]
        np.testing.assert_allclose(kernel.average(log_v, values, bounds)[rows], shares @ values[group])
        np.testing.assert_allclose(kernel.spread(log_v, x, bounds)[group], shares.T @ x[rows])


def test_ties_go_to_the_first_columns():
    matrix = np.ones((3, 1000))
    matrix[1, 900:] = 0
    found, _ = MatrixCost(matrix).kernel(1.0).strongest(np.zeros(1000), 5)
    np.testing.assert_array_equal(found, [range(5), range(900, 905), range(5)])


SOLVE = """
import numpy as np, cellferry as cf
from scipy.spatial.distance import cdist
x, y = np.random.default_rng(0).normal(size=(2, 1700, 12))
plan = cf.ot.solve(x, y + 1, epsilon=0.02)
assert abs(plan.to_dense().sum(0) - 1 / 1700).sum() < 1.1e-3
assert np.allclose(plan.pull(y), plan.to_dense() @ y, atol=1e-8)
assert np.allclose(plan.push(x), plan.to_dense().T @ x, atol=1e-8)
assert (cf.ot.nearest_neighbors(x, y, k=20)[0] == cdist(x, y).argsort()[:, :20]).all()
print(repr(plan.cost))
"""


def test_any_number_of_threads_gives_identical_numbers():
    assert len({run_python(SOLVE, env=os.environ | {"NUMBA_NUM_THREADS": threads}) for threads in "13"}) == 1


@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx2,+fma")])
def test_narrower_processors_agree(name, features):
    from llvmlite.binding import get_host_cpu_features

    if features and not get_host_cpu_features().get("avx2"):
        pytest.skip("needs AVX2")
    narrow = run_python(SOLVE, env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features})
    assert float(narrow) == pytest.approx(float(run_python(SOLVE)), rel=1e-4)
