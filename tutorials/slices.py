# %% [markdown]
# # Four slices of one tumour
#
# Ståhl et al. (2016) cut a breast tumour into slices, and laid each on its own array of spots. Each landed at another
# angle, and has only about 250 spots with few reads. Aligned, they show what runs through the tissue and what is noise.

# %%
import matplotlib.pyplot as plt
import scanpy as sc

import cellferry as cf

adata = cf.datasets.breast_slices()
adata.obs["slice"].value_counts(sort=False)

# %% [markdown]
# ## Align
#
# We hide two genes from the alignment, to check it with them afterwards: *ERBB2* (HER2), of the cancer cells, and the
# collagen *COL1A1*, of the stroma.

# %%
genes = ["ERBB2", "COL1A1"]
others = ~adata.var_names.isin(genes)
cf.tl.align_slices(adata, "slice", mask_var=others)
cf.pl.slices(adata)
adata.uns["slices"]["pairs"].round(2)

# %% [markdown]
# The outlines now coincide. Slice 3 lay about 140° from slice 2. `error` is each pose's standard error, as a share of
# the slice's radius; at this size, 0.05 is about a third of the distance between two spots. No pair is `doubtful`.
#
# ## Check with the hidden genes

# %%
logged = adata.copy()
sc.pp.normalize_total(logged, target_sum=1e4)
sc.pp.log1p(logged)


def draw(ax, spots, key, gene, size):
    values = sc.get.obs_df(spots, [gene])[gene]
    dots = ax.scatter(*spots.obsm[key].T, c=values, s=size, linewidths=0, vmax=values.quantile(0.99))
    ax.set(aspect="equal", xticks=[], yticks=[])
    ax.invert_yaxis()
    return dots


fig, axes = plt.subplots(2, 4, figsize=(9, 4.4), layout="constrained")
for name, column in zip("1234", axes.T, strict=True):
    for ax, key in zip(column, ["spatial", "spatial_aligned"], strict=True):
        draw(ax, logged[logged.obs["slice"] == name], key, "COL1A1", 40)
    column[0].set_title(f"COL1A1, slice {name}")
axes[0, 0].set_ylabel("as measured")
axes[1, 0].set_ylabel("aligned")
plt.show()

# %% [markdown]
# The patch that is rich in collagen (yellow) points different ways on the arrays, and one way after the alignment.
#
# ## One slice from four
#
# The consensus has the spots of slice 1, each averaged with its partners on all slices.

# %%
consensus = cf.tl.consensus_slice(adata, mask_var=others)

fig, axes = plt.subplots(2, 2, figsize=(7.5, 5.6), layout="constrained")
for gene, row in zip(genes, axes, strict=True):
    for ax, (title, spots) in zip(
        row, {"slice 1": logged[consensus.obs_names], "consensus": consensus}.items(), strict=True
    ):
        fig.colorbar(draw(ax, spots, "spatial", gene, 85), shrink=0.7, label="log1p of counts per 10,000")
        ax.set_title(f"{gene}, {title}")
plt.show()

# %% [markdown]
# **This tumour has two separate foci of high *ERBB2*, and its collagen peaks in neither.** The foci lie at the left
# and the right edge, and *COL1A1* is highest in the corner at the top. In one slice, many spots have no read of *ERBB2*
# and the foci are hard to see; in the consensus they are plain.
