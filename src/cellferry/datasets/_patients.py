"""Cohorts of patients."""

import pandas as pd
from anndata import AnnData, read_h5ad

from ._cache import fetch
from ._tidy import UNSTATED, numbered, read_r, tidy


def melanoma() -> AnnData:
    """16,291 cells by 10 PCs, from 48 melanoma samples (Sade-Feldman et al. 2018).

    `obs["condition"]` is "R" for a sample that responded to checkpoint therapy, or "NR". `obs["sample"]` has names
    such as "Pre_P1" and "Post_P1", whose P number is `obs["patient"]`: split by that when cross-validating.
    """
    pcs, names, samples = map(read_r, fetch("melanoma"))
    obs = pd.DataFrame({"sample": names}, index=pcs["dim_0"].to_numpy())
    obs["patient"] = obs["sample"].str.split("_").str[1]
    obs["condition"] = obs["sample"].map(samples.set_index("label")["condition"])
    return tidy(
        pcs,
        obs,
        numbered("PC", 10),
        study="Sade-Feldman et al. 2018, Cell, as shipped in the R package DAseq.",
        labels=UNSTATED,
    )


def kidney() -> AnnData:
    """24,227 glomeruli, not cells, by 14 unscaled measures of shape, from PILOT's tutorial (Joodaki et al. 2024).

    `obs["sample"]` names 634 samples of IgA nephropathy. `obs["condition"]` is the band of kidney function (eGFR):
    "<30", "30-60" or ">60". `obs["cluster"]` has 14 clusters.
    """
    source = read_h5ad(*fetch("kidney"))
    obs = pd.DataFrame(
        {
            "sample": source.obs["sampleID"],
            "condition": source.obs["status"].cat.reorder_categories(["<30", "30-60", ">60"]),
            "cluster": source.obs["Cell_type"].astype("category"),
        }
    )
    return tidy(
        source.X,
        obs,
        source.var_names,
        study="The tutorial data of PILOT (Joodaki et al. 2024), which does not name the original study.",
        labels="The eGFR bands are from PILOT's tutorial. It does not say who made the clusters.",
    )
