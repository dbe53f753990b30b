import anndata as ad
import numpy as np
import pytest

import cellferry as cf
from cellferry._anndata.cells import Cells
from cellferry._anndata.plans import Plan, StoredPlans, as_slots
from cellferry._anndata.results import Slots, write

SOLVERS = {
    "entropic": lambda x, y: cf.ot.solve(x, y, rho=(1, None), a=np.arange(1, len(x) + 1)),
    "precise": lambda x, y: cf.ot.solve(x, y, tol=1e-8, mass=0.6),
    "root": lambda x, y: cf.ot.solve(x, y, metric="euclidean"),
    "banned": lambda x, y: cf.ot.solve(
        cost=cf.ot.PointCloud(x, y).within_labels(np.arange(len(x)) % 3 - 1, np.arange(len(y)) % 2), rho=1
    ),
    "listed": lambda x, y: cf.ot.solve(cost=cf.ot.SparseCost(np.abs(x @ y.T).round()), rho=1),
    "exact": lambda x, y: cf.ot.solve(x, y, epsilon=0),
    "low_rank": lambda x, y: cf.ot.solve(x, y, rank=3),
    "gromov": lambda x, y: cf.ot.solve_gromov(x, y, a=np.full(len(x), 2 / len(x)), b=np.full(len(y), 2 / len(y))),
}


def stored(solvers, parts=1):
    """Groups of 40, 50, ... cells in mixed rows, each coupled to the next."""
    rng = np.random.default_rng(0)
    time = rng.permutation(np.repeat(np.arange(len(solvers) + 1), 40 + 10 * np.arange(len(solvers) + 1)))
    points = rng.normal(size=(len(time), 3)) * [1, 2, 4]
    rows = [rng.permutation(np.flatnonzero(time == t)) for t in range(len(solvers) + 1)]
    plans = [
        Plan(str(t), str(t + 1), rows[t], rows[t + 1], SOLVERS[name](points[rows[t]], points[rows[t + 1]]))
        for t, name in enumerate(solvers)
    ]
    whole = ad.AnnData(points, obs={"time": time, "row": np.arange(len(time))})
    objects = [whole[part].copy() for part in np.array_split(np.arange(len(time)), parts)]
    record, obsm = as_slots(plans, Slots("course"), len(time))
    write(Cells.of(objects), Slots("course"), "test", record, obsm=obsm)
    return objects, plans


@pytest.mark.parametrize("parts", [1, 2])
def test_every_kind_survives_a_file_and_a_shuffle(tmp_path, parts):
    objects, plans = stored(list(SOLVERS), parts)
    for place, part in enumerate(objects):
        part[np.random.default_rng(1).permutation(part.n_obs)].copy().write_h5ad(tmp_path / "a.h5ad")
        objects[place] = ad.read_h5ad(tmp_path / "a.h5ad")
    obs = ad.concat(objects).obs
    for t, plan in enumerate(plans):
        truth = np.zeros((len(obs), len(obs)))
        truth[np.ix_(plan.rows, plan.columns)] = plan.coupling.to_dense()
        truth = truth[np.ix_(obs["row"][obs["time"] == t], obs["row"][obs["time"] == t + 1])]
        found = cf.get.coupling(objects, "course", float(t), t + 1)
        u, v = (np.arange(size) % 7 for size in truth.shape)
        assert np.abs(found.to_dense() - truth).sum() < 1e-6 * truth.sum()
        assert found.pull(v) == pytest.approx(truth @ v, rel=1e-3, abs=1e-7)
        assert found.push(u) == pytest.approx(u @ truth, rel=1e-3, abs=1e-7)
        assert found.to_sparse(1).toarray().max(1) == pytest.approx(truth.max(1), rel=1e-3, abs=1e-7)
        backward = cf.get.coupling(objects, "course", t + 1, t)
        assert np.abs(backward.to_dense().T - truth).sum() < 1e-3 * truth.sum()


def test_a_long_course_takes_no_more_columns_than_a_short_one():
    widths = [stored(["entropic"] * n)[0][0].obsm["course_plan_factors"].shape[1] for n in (2, 6)]
    assert widths == [6, 6]


def test_dropped_cells_matter_only_to_their_own_plans():
    (adata,), plans = stored(["entropic", "entropic"])
    fewer = adata[np.arange(adata.n_obs) != plans[0].rows[0]]
    assert cf.get.coupling(fewer, "course", 1, 2).shape == (50, 60)
    with pytest.raises(ValueError, match="couples 40 cells of '0', but 39 are here"):
        cf.get.coupling(fewer, "course", 0, 1)
    with pytest.raises(KeyError, match="no coupling '0 → 2'; it has '0 → 1', '1 → 2'"):
        cf.get.coupling(adata, "course", 0, 2)


def test_objects_of_different_runs_are_refused():
    first, second = stored(["entropic"], 2)[0], stored(["root"], 2)[0]
    with pytest.raises(ValueError, match="different results"):
        StoredPlans.of([first[0], second[1]], "course")
