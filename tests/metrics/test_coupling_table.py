import numpy as np
import pandas as pd
import pytest
from helpers import blobs, clouds
from hypothesis import given
from hypothesis import strategies as st

import cellferry as cf
from cellferry.metrics import coupling_table


def summed(plan, rows, columns):
    return pd.DataFrame(plan).groupby(np.asarray(rows)).sum().T.groupby(np.asarray(columns)).sum().T


def test_rows_sum_to_one_and_the_table_says_so():
    plan = cf.ot.SparseCoupling([[4, 2, 1], [3, 0, 0], [0, 5, 0]])
    table = coupling_table(
        plan, labels=pd.Series(["A", "A", "Z"], name="early"), target_labels=pd.Series(["B", "C", "C"], name="late")
    )
    np.testing.assert_allclose(table.loc["A", ["B", "C"]], [0.7, 0.3])
    assert (table.index.name, table.columns.name) == ("source: early", "target: late")
    assert "rows sum to 1" in table.attrs["values"]


@given(st.sampled_from(["rows", "columns", "all", None]), st.integers(1, 6), st.integers(1, 6), st.integers(0, 99))
def test_equals_the_dense_sum(normalize, n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    plan, rows, columns = rng.random((9, 7)), rng.integers(n_rows, size=9), rng.integers(n_columns, size=7)
    sums = summed(plan, rows, columns).to_numpy()
    totals = {"rows": sums.sum(1)[:, None], "columns": sums.sum(0), "all": sums.sum(), None: 1}[normalize]
    found = coupling_table(cf.ot.SparseCoupling(plan), labels=rows, target_labels=columns, normalize=normalize)
    np.testing.assert_allclose(found, sums / totals)


def test_an_implicit_plan_is_never_dense(monkeypatch):
    plan = cf.ot.solve(*clouds(300, 200), epsilon=0.1)
    rows, columns = np.arange(300) % 2, np.arange(200) % 3
    expected = summed(plan.to_dense(), rows, columns)
    monkeypatch.setattr(cf.settings, "memory_budget", 20_000)
    np.testing.assert_allclose(
        coupling_table(plan, labels=rows, target_labels=columns, normalize=None), expected, rtol=1e-4
    )


def test_order_missing_labels_and_groups_without_mass():
    rows = pd.Categorical(["z", "a", None], ["unused", "z", "a"])
    with pytest.warns(UserWarning, match="rows 'a' have no mass"):
        table = coupling_table(cf.ot.SparseCoupling(np.diag([1, 0, 2])), labels=rows, target_labels=["t10", "t9", "t2"])
    assert (list(table.index), list(table.columns)) == (["z", "a", "NA"], ["t2", "t9", "t10"])
    np.testing.assert_array_equal(table, [[0, 0, 1], [0, 0, 0], [1, 0, 0]])


@pytest.mark.parametrize(("source", "target"), [("b0", "b2"), ("b1", None), (None, None)])
def test_from_a_stored_result(source, target):
    adata = cf.tl.transport_correct(blobs([(40, 40, 40)] * 3), "batch", copy=True)
    obs = adata.obs.assign(coarse=np.where(adata.obs["type"] == "t0", "first", "rest"))
    adata.obs = obs
    rows, columns = (((obs["batch"] == batch) | (batch is None)).to_numpy() for batch in (source, target))
    sums = summed(
        adata.obsp["transport_coupling"].toarray()[rows][:, columns], obs["coarse"][rows], obs["type"][columns]
    )
    table = coupling_table(adata, "coarse", target_label_key="type", source=source, target=target)
    assert table.shape == (2, 3)
    np.testing.assert_allclose(table, sums.div(sums.sum(axis=1), axis=0), atol=1e-5)
    assert table.index.name == (f"source: coarse in {source}" if source else "source: coarse")


def test_bad_input():
    plan = cf.ot.SparseCoupling(np.ones((2, 3)))
    with pytest.raises(ValueError, match="target_labels must have one value for each of the 3 cells"):
        coupling_table(plan, labels=["a", "b"])
    with pytest.raises(ValueError, match="normalize must be one of"):
        coupling_table(plan, labels=[0, 1], target_labels=[0, 1, 2], normalize="row")
    with pytest.raises(TypeError, match="no columns and no batches"):
        coupling_table(plan, labels=[0, 1], target_labels=[0, 1, 2], source="b0")
    with pytest.raises(TypeError, match="AnnData or a Coupling"):
        coupling_table(np.ones((2, 3)), [0, 1])
    with pytest.raises(TypeError, match="name of a column"):
        coupling_table(blobs(), [0, 1])
