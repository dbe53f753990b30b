"""Scores of a spatial mapping on held-out genes, as tables, and the settings that they choose."""

from dataclasses import replace

import numpy as np
import pandas as pd

from .._log import info
from ..steps._mapping.mapping import Mapper
from ..steps._mapping.validation import held_out_scores
from ._mapping_inputs import MappingInputs

N_FOLDS = 5
_ALPHA_FACTORS, _EPSILON_FACTORS = (0, 1, 3), (0.5, 1, 2)


def tuned(mapper: Mapper, inputs: MappingInputs) -> tuple[Mapper, pd.DataFrame]:
    """The best of a grid around the defaults, for whichever of alpha and epsilon is not given."""
    maps = inputs.map(mapper)
    alpha, epsilon = maps[0].alpha, float(np.median([one.epsilon for one in maps]))
    alphas = [min(alpha * factor, 0.9) for factor in _ALPHA_FACTORS] if mapper.alpha is None else [alpha]
    epsilons = [epsilon * factor for factor in _EPSILON_FACTORS] if mapper.epsilon is None else [epsilon]
    table = summarized(
        gene_scores(inputs, [replace(mapper, alpha=a, epsilon=e) for a in alphas for e in epsilons], N_FOLDS)
    )
    best = table[table["method"] == "mapping"].iloc[0]
    info(f"held-out genes chose alpha={best['alpha']:.3g} and epsilon={best['epsilon']:.3g}")
    return replace(mapper, alpha=best["alpha"], epsilon=best["epsilon"]), table


def summarized(scores: pd.DataFrame) -> pd.DataFrame:
    """A row for each setting, best first, from a row for each setting and gene."""
    baseline = scores[scores["method"] != "mapping"].set_index("gene")["pearson"]
    groups = scores.assign(better=scores["pearson"] > scores["gene"].map(baseline)).groupby("setting")
    table = groups.agg(
        method=("method", "first"),
        alpha=("alpha", "first"),
        epsilon=("epsilon", "first"),
        pearson=("pearson", "mean"),
        median_pearson=("pearson", "median"),
        beats_neighbors=("better", "mean"),
    )
    table.loc[table["method"] != "mapping", "beats_neighbors"] = np.nan
    return table.sort_values("pearson", ascending=False, kind="stable").reset_index(drop=True)


def gene_scores(inputs: MappingInputs, mappers: list[Mapper], n_folds: int) -> pd.DataFrame:
    """A row for each setting and gene. The last setting is nearest-neighbour regression."""
    found = held_out_scores(
        inputs.panel.values, len(inputs.panel.columns), inputs.context, inputs.tissue, inputs.states, mappers, n_folds
    )
    tables = [
        pd.DataFrame(
            {"setting": place, "method": "mapping" if place < len(mappers) else "nearest neighbors"}
            | {"alpha": alpha, "epsilon": epsilon, "gene": inputs.gene_names, "pearson": pearson}
        )
        for place, (alpha, epsilon, pearson) in enumerate(found)
    ]
    return pd.concat(tables, ignore_index=True).dropna(subset="pearson")
