"""Treatments whose effect on each cell is known."""

import anndata as ad
import numpy as np
import pandas as pd

GENES = 60


def gaussians(d, n=1500, seed=0, stretch=(0.5, 2)):
    """Samples of two Gaussians, then new points and their images under the optimal map."""
    rng = np.random.default_rng(seed)
    first, second = (np.linalg.qr(rng.normal(size=(d, d)))[0] for _ in range(2))
    matrix, shift = first * np.geomspace(*stretch, d) @ first.T, rng.normal(0, 2, d)
    x, y, new = rng.normal(size=(3, n, d)) @ (second * np.geomspace(0.7, 1.5, d)).T
    return x, y @ matrix + shift, new, new @ matrix + shift


def types(move, before=(300, 300, 300), after=(300, 300, 300), d=6, seed=0):
    """As `gaussians`, for three types that all shift. The first also moves by `move` toward no other."""
    rng = np.random.default_rng(seed)
    moves = np.zeros((3, d))
    moves[0, 3], moves[:, 4] = move, 3
    kinds = [rng.permutation(np.repeat(np.arange(3), sizes)) for sizes in (before, after, before)]
    x, y, new = (7 * np.eye(3, d)[kind] + rng.normal(size=(len(kind), d)) for kind in kinds)
    return x, y + moves[kinds[1]], new, new + moves[kinds[2]]


def unexplained(predicted, truth):
    return ((predicted - truth) ** 2).sum(1).mean() / truth.var(0).sum()


def as_adata(x, y=None):
    points = x if y is None else np.concatenate([x, y])
    obs = {"condition": np.where(np.arange(len(points)) < len(x), "control", "drug")}
    return ad.AnnData(obs=pd.DataFrame(obs, index=np.arange(len(points)).astype(str)), obsm={"X_pca": points})


def effects(kind, condition):
    """The drug raises g0 in every type and g1 in t0 alone. The other treatment lowers g2."""
    change, kind, condition = np.zeros((len(kind), GENES)), np.asarray(kind), np.asarray(condition)
    change[:, 0], change[:, 1] = 2 * (condition == "drug"), 3 * ((condition == "drug") & (kind == "t0"))
    change[:, 2] = -2 * (condition == "a/b")
    return change


def trial(patients=3, size=30, conditions=("control", "drug"), n_types=3, seed=0):
    """Shuffled cells, `size` for each patient, condition and type. Each patient has an offset."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    centres, offsets = fixed.normal(0, 0.8, (4, GENES)), rng.normal(0, 0.05, (patients, GENES))
    grid = [(p, c, t) for p in range(patients) for c in range(len(conditions)) for t in range(n_types)]
    patient, condition, kind = rng.permutation(np.repeat(grid, size, axis=0)).T
    obs = pd.DataFrame(
        {
            "patient": [f"p{p}" for p in patient],
            "condition": np.array(conditions)[condition],
            "type": [f"t{t}" for t in kind],
        },
        index=[f"c{i}" for i in range(len(kind))],
    ).astype("category")
    x = (
        centres[kind]
        + offsets[patient]
        + effects(obs["type"], obs["condition"])
        + rng.normal(0, 0.25, (len(obs), GENES))
    )
    return ad.AnnData(x.astype(np.float32), obs=obs, var=pd.DataFrame(index=[f"g{j}" for j in range(GENES)]))
