# %% [markdown]
# # Matching chromatin to RNA
#
# SNARE-seq measures open chromatin (ATAC) and RNA in the same nucleus. We treat the two as separate experiments, with
# no cells and no features in common, and match them by their shapes alone. The true pairs then tell us how well that
# went. The cells are a mixture of four lines: BJ fibroblasts, GM lymphoblastoid cells, H1 stem cells and K562
# leukaemia cells.

# %%
import matplotlib.pyplot as plt
import numpy as np

import cellferry as cf

atac, rna = cf.datasets.snare_atac(), cf.datasets.snare_rna()
print(f"{atac.n_obs} cells, as {atac.n_vars} chromatin topics and as {rna.n_vars} PCs of RNA")

# %% [markdown]
# ## Translate
#
# Gromov-Wasserstein transport matches cells so that those close together in one modality are close in the other. It
# uses neither the labels nor the order of the rows. Both matrices are reduced already, so we ask for them as they are.

# %%
cf.tl.translate(atac, rna, use_rep="X")

fig, axes = plt.subplots(1, 2, figsize=(8, 3.6), sharex=True, sharey=True, layout="constrained")
views = {"RNA, measured": (rna, rna.X), "ATAC, translated": (atac, atac.obsm["X_translated"])}
for ax, (title, (cells, points)) in zip(axes, views.items(), strict=True):
    for line in cells.obs["cell_type"].cat.categories:
        ax.scatter(*points[cells.obs["cell_type"] == line, :2].T, s=6, label=line)
    ax.set(title=title, xlabel="RNA PC1")
axes[0].set_ylabel("RNA PC2")
fig.legend(*ax.get_legend_handles_labels(), markerscale=2, loc="outside right center")
plt.show()

# %% [markdown]
# Most ATAC cells land on the RNA cells of their own line. A translated cell is a mean over its matches, so the clouds
# are tighter than the measured ones.
#
# ## Can we trust it?
#
# Shapes cannot tell apart two types that sit alike among the others. So the search keeps the best rival matching, and
# warns if its `rival_gap` is under 0.05. This check needs no truth.

# %%
print(f"rival gap: {atac.uns['translated']['rival_gap']:.2f}")

# %% [markdown]
# The lead is only just enough. Features that both sides measure (`shared`) or a few known cells (`label_key`)
# can widen it. With five known cells of each line, the rival falls well behind.

# %%
for cells in (atac, rna):
    cells.obs["known"] = cells.obs["cell_type"].groupby(cells.obs["cell_type"], observed=True).head(5)
cf.tl.translate(atac, rna, use_rep="X", label_key="known", key_added="hinted")
print(f"rival gap: {atac.uns['hinted']['rival_gap']:.2f}")

# %% [markdown]
# We go on with the first result, which saw no labels, and check it against the truth. FOSCTTM is the fraction of cells
# closer than a cell's true partner: 0 is perfect and 0.5 is chance.

# %%
print(f"FOSCTTM: {cf.metrics.foscttm(atac.obsm['X_translated'], rna.X):.2f}")
coupling = cf.get.coupling([atac, rna], "translated", "source", "target")
cf.pl.coupling(coupling, labels=atac.obs["cell_type"].rename("ATAC"), target_labels=rna.obs["cell_type"].rename("RNA"))

# %% [markdown]
# Every line sends over four fifths of its mass to itself. The lines are matched, but do not expect a cell to find its
# very own partner within a line.
#
# ## Which chromatin belongs to which line?
#
# Types are easier to name from RNA than from peaks. We carry the RNA labels across the coupling, and compare the
# topics of the ATAC cells by the label that they received.

# %%
cf.tl.transfer_labels(atac, "cell_type", labeled=rna, coupling=coupling)

labelled = atac[atac.obs["transferred"] != "unknown"]
shares = labelled.to_df().div(labelled.X.sum(1), axis=0)
means = shares.groupby(labelled.obs["transferred"], observed=True).mean()
enrichment = np.log2(means / means.median())
enrichment = enrichment.iloc[:, np.lexsort([-enrichment.max(), enrichment.to_numpy().argmax(0)])]

fig, ax = plt.subplots(figsize=(8, 2.8), layout="constrained")
image = ax.imshow(enrichment, cmap="RdBu_r", vmin=-3, vmax=3, aspect="auto")
ax.set_xticks(range(atac.n_vars), enrichment.columns, rotation=90)
ax.set_yticks(range(len(enrichment)), enrichment.index)
ax.set_ylabel("label from RNA")
fig.colorbar(image, label="log₂ over the median line")
plt.show()

# %% [markdown]
# **Each line has open chromatin of its own.** Topic 13 marks BJ, topics 17 and 19 mark GM, topics 3 and 12 mark H1, and
# topic 5 marks K562. No label of an ATAC cell went into this picture: the names came from the RNA.
