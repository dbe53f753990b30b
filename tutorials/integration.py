# %% [markdown]
# # Integrating two conditions
#
# Kang et al. (2018) sequenced blood cells with and without interferon-β. The treatment moves every cell, so one type
# shows up as two clusters. We align the conditions, carry the types from the controls to the stimulated cells, and
# then ask which types respond, and how.

# %%
import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc

import cellferry as cf

adata = cf.datasets.kang()
print(adata)

# %% [markdown]
# ## Align the conditions
#
# The data are raw counts. `transport_correct` normalises them and takes the PCs by itself, leaves `X` as it is, and
# writes the corrected PCs to `obsm["X_transport"]`. It does not see the cell types.

# %%
cf.tl.transport_correct(adata, "condition")
cf.pl.integration(adata, label_key="cell_type", basis="pca")

# %% [markdown]
# Before, the conditions lie apart, and the monocytes farthest. After, they overlap. The last row is each cell's
# matched score, which is low where a cell has no counterpart in the other condition. We draw PCs because they are
# quick; leave out `basis` for a UMAP.
#
# ## Check the result
#
# Mixing alone proves little, since shuffling the cells would mix them too. `batch_lisi` should approach
# `batch_lisi_shuffled` while the scores of the labels hold and most neighbours are kept.

# %%
cf.metrics.before_after(adata, label_key="cell_type").round(2)

# %% [markdown]
# The coupling says which cells were matched. Summed by type, every row is heaviest on its own type, and most of the
# rest goes to close relatives, such as the subsets of T cells.

# %%
cf.pl.coupling(adata, "cell_type", source="stimulated", target="control")

# %% [markdown]
# ## Label the stimulated cells
#
# Suppose that only the controls had been annotated. Cells with no label take one from their labelled neighbours in
# the corrected space, or become "unknown" if the vote is unclear.

# %%
stimulated = adata.obs["condition"] == "stimulated"
adata.obs["known"] = adata.obs["cell_type"].where(~stimulated)
cf.tl.transfer_labels(adata, "known")

right = adata.obs["transferred"].astype(str) == adata.obs["cell_type"].astype(str)
print(f"{right[stimulated].mean():.0%} of the stimulated cells get their published type")

# %% [markdown]
# ## Which types respond?
#
# The correction removed the response, so we measure that on the counts, and use the integration only for the labels.

# %%
genes = ["ISG15", "IFIT1", "IFIT3", "CXCL10", "CXCL11", "CCL8", "CD3D", "CD79A", "GNLY"]
labelled = adata[adata.obs["transferred"] != "unknown"]
logged = np.log1p(1e4 * sc.get.obs_df(labelled, genes).div(labelled.obs["total_counts"], axis=0))
means = logged.groupby([labelled.obs["condition"], labelled.obs["transferred"]], observed=True).mean()
response = means.loc["stimulated"] - means.loc["control"]
response = response.sort_values("CXCL10", ascending=False)

fig, ax = plt.subplots(figsize=(6, 4), layout="constrained")
image = ax.imshow(response, cmap="RdBu_r", vmin=-6, vmax=6, aspect="auto")
ax.set_xticks(range(len(genes)), genes, rotation=90)
ax.set_yticks(range(len(response)), response.index)
fig.colorbar(image, label="stimulated − control, mean log expression")
plt.show()

# %% [markdown]
# **Every type answers interferon, but the chemokines come mostly from myeloid cells.** ISG15, IFIT1 and IFIT3 rise in
# every row. CXCL10 and CXCL11 rise most in the monocytes and dendritic cells (DC), and CCL8 most in the CD14
# monocytes. The markers of T, B and NK cells in the last three columns change little, as they should if like was
# matched with like.
