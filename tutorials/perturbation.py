# %% [markdown]
# # How would these cells respond?
#
# Kang et al. measured blood cells with and without interferon-β. No cell is seen twice, so its response must be
# inferred from the two populations. We hide two types, learn from the other eight, and check the prediction against
# the hidden cells that really were treated.

# %%
import matplotlib.pyplot as plt

import cellferry as cf

adata = cf.datasets.kang()
# Only the variable genes are shipped, and interferon raises many of them. So scale by each cell's total over all genes.
adata.X = adata.X.multiply(1e4 / adata.obs[["total_counts"]].to_numpy()).tocsr().log1p()

hidden = adata.obs["cell_type"].isin(["CD16 Mono", "CD8 T"])
train, unseen = adata[~hidden].copy(), adata[hidden].copy()

# %% [markdown]
# ## Predict
#
# The PCA and the map are fitted on `train` alone. The treated cells of `unseen` are only drawn, for comparison.

# %%
cf.tl.predict_response(train, unseen, "condition", control="control")
cf.pl.response(unseen, color=["cell_type", "response_size"])

# %% [markdown]
# The T cells land on their treated cells. The monocytes move about twice as far, and some overshoot: they are treated
# like their nearest known relatives, the CD14 monocytes, which respond even more strongly.
#
# ## Is that better than adding the mean response?
#
# Hide each type in turn. The energy distance is from the prediction to the treated cells, so lower is better.

# %%
scores = cf.metrics.held_out_response(adata, "condition", control="control", hold_out="cell_type")
distances = scores.pivot(index="held_out", columns="prediction", values="energy_distance")
distances[["no change", "mean shift", "map"]].plot.bar(
    color=["0.7", "C0", "C1"], rot=90, xlabel="hidden type", ylabel="energy distance", figsize=(7, 4)
)
plt.tight_layout()
plt.show()

# %% [markdown]
# The map is far closer for every type but the CD16 monocytes, where it is level with the mean shift. One shift cannot
# suit both lymphocytes and monocytes.
#
# ## Which genes?

# %%
cf.tl.rank_response_genes(unseen, "cell_type", n_genes=5)

# %%
cf.pl.response_genes(unseen, ["ISG15", "CXCL10", "APOBEC3A"], label_key="cell_type")

# %% [markdown]
# **Interferon-β induces ISG15 in both types, but CXCL10 and APOBEC3A mainly in monocytes.** The prediction (orange)
# shows this split without having seen either type, and the means of the treated cells (blue) confirm it.
