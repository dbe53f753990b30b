# %% [markdown]
# # Building your own pipeline
#
# An integration is a chain: shared genes, PCA, a **matching** that couples the cells of two batches, and a **last
# step** that moves them. Both are small objects or plain functions on arrays, and you can replace either. cellferry
# still reads the AnnData and stores the result, so its scores and plots work on yours too.
#
# The data are blood cells from three 10x chemistries: 3′ v1, 3′ v2 and 5′.

# %%
import numpy as np
import pandas as pd
import scanpy as sc

import cellferry as cf

adata = cf.datasets.pbmc()
pd.crosstab(adata.obs["batch"], adata.obs["cell_type"])

# %% [markdown]
# ## Combine the steps in `cf.steps`
#
# Any matching goes with any last step. Here unbalanced transport finds the matches, and each cell moves by a smoothed
# vector towards them. `CustomCorrection` runs a last step on an AnnData.

# %%
step = cf.steps.CorrectionVectors(cf.steps.Transport(epsilon=0.01, rho=0.1))
cf.CustomCorrection(step=step, key_added="vectors").fit(adata, "batch")
print(adata.obsm["X_vectors"].shape)

# %% [markdown]
# ## Write a matching
#
# A matching is a function of two arrays of cells. It returns a `Coupling`, or any matrix of weights. This one compares
# the cells' directions, and ignores their lengths.


# %%
def by_direction(x, y):
    return cf.ot.solve(x, y, metric="cosine", epsilon=0.01, rho=0.1)


cf.CustomCorrection(step=cf.steps.CorrectionVectors(by_direction), key_added="cosine").fit(adata, "batch")
print(adata.obsm["X_cosine"].shape)

# %% [markdown]
# ## Write a last step
#
# A last step takes `Batches`, whose `clouds` are the batches' PCs, and returns an `Integration` with the cells in the
# same order. The simplest one subtracts each batch's mean.


# %%
def centre(batches):
    return cf.steps.Integration(np.concatenate([cloud - cloud.mean(0) for cloud in batches.clouds]))


# %% [markdown]
# One shift cannot fit all types, though. So give each cell a shift of its own: the mean of its matches in the
# reference, less the mean of its matches in its own batch. Blurred matches pull a cell towards the centre of its type,
# and the subtraction cancels that pull.


# %%
def local_shifts(batches):
    reference = batches.clouds[batches.home()]
    match = cf.steps.Transport(epsilon=0.05, rho=0.5)
    moved = [x + match(x, reference).barycenters(reference) - match(x, x).barycenters(x) for x in batches.clouds]
    return cf.steps.Integration(np.concatenate(moved))


for step in (centre, local_shifts):
    cf.CustomCorrection(step=step, key_added=step.__name__).fit(adata, "batch")

# %% [markdown]
# ## Compare them

# %%
cf.tl.transport_correct(adata, "batch")
keys = ["centre", "local_shifts", "vectors", "cosine", "transport"]
pd.DataFrame({key: cf.metrics.before_after(adata, key, label_key="cell_type")["after"] for key in keys}).round(2)

# %% [markdown]
# Centring keeps every neighbour, but mixes the batches least. The four lines of `local_shifts` mix them much better
# and keep the types as well apart, though the built-in steps still mix more and keep more neighbours.
#
# The first two PCs mostly show the types. So we pass a layout of our own: the first PC against the one on which the
# batches differ most.

# %%
before, after = adata.obsm["local_shifts_input"], adata.obsm["X_local_shifts"]
pc = pd.DataFrame(before, adata.obs_names).groupby(adata.obs["batch"], observed=True).mean().var().argmax()
basis = f"PC1 and PC{pc + 1}", f"PC1 and PC{pc + 1}, corrected"
adata.obsm[basis[0]], adata.obsm[basis[1]] = before[:, [0, pc]], after[:, [0, pc]]
cf.pl.integration(adata, "local_shifts", color=["batch", "cell_type"], basis=basis)

# %% [markdown]
# Before, the 5′ cells lie above the 3′ cells, among lymphocytes and monocytes alike. After, all three overlap.
#
# ## Do the types carry over between chemistries?
#
# We keep only the labels of the 3′ v2 cells, transfer them in our own embedding, and look at known markers in the
# 5′ cells, whose genes are as they were measured.

# %%
adata.obs["known"] = adata.obs["cell_type"].where(adata.obs["batch"] == "3pv2")
cf.tl.transfer_labels(adata, "known", use_rep="X_local_shifts")

five_prime = adata[(adata.obs["batch"] == "5p") & (adata.obs["transferred"] != "unknown")].copy()
markers = ["MS4A1", "CD79A", "FCER1A", "CD14", "FCGR3A", "GNLY", "CD3D", "IL7R", "CD8B"]
sc.pl.dotplot(five_prime, markers, "transferred", standard_scale="var", title="5′ cells, labelled from 3′ v2")

# %% [markdown]
# **The same types, with the same markers, are found from either end of the transcript.** Among the 5′ cells, those
# labelled B have MS4A1 and CD79A, dendritic cells (DC) have FCER1A, the two kinds of monocyte have CD14 and FCGR3A, NK
# cells have GNLY, and of the two kinds of T cell, with CD3D, it is the CD8 cells that have CD8B. The rarest types are
# missing: 3′ v2 has no HSC, and its two MK cells win no vote.
