# %% [markdown]
# # Putting an embryo back together
#
# The Berkeley Drosophila Transcription Network Project measured 84 genes at 3,039 positions of a fly embryo. We take
# the positions away from half of its cells, as dissociation would. The other half is the tissue, and keeps only 20
# genes, as a small in situ panel would. Both answers are known, so every step can be checked.

# %%
import matplotlib.pyplot as plt
import numpy as np

import cellferry as cf

embryo = cf.datasets.drosophila_embryo()
embryo.obsm["spatial"] = embryo.obsm["spatial"] * [1, -1]  # plots draw the second axis downward; this puts dorsal up

rng = np.random.default_rng(0)
hidden = ["eve", "ftz", "sna"]
panel = rng.choice(embryo.var_names.difference(hidden), 20, replace=False)
dissociated = rng.random(embryo.n_obs) < 0.5

cells, tissue = embryo[dissociated].copy(), embryo[~dissociated].copy()
truth = cells.obsm.pop("spatial")

# %% [markdown]
# ## Map the cells
#
# `genes` limits the mapping to the panel. The tissue's other genes are there only to check the result.

# %%
cf.tl.spatial_map(cells, tissue, genes=panel)

positions, length = cells.obsm["X_spatial"], np.ptp(truth[:, 0])
errors = np.linalg.norm(positions - truth, axis=1)
print(f"median error: {np.median(errors) / length:.1%} of the embryo's length")

fig, axes = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")
for axis, name in enumerate(["anterior to posterior", "dorsal to ventral"]):
    dots = axes[axis].scatter(truth[:, axis], positions[:, axis], s=5, c=cells.obs["mapping_spread"])
    axes[axis].set(title=name, xlabel="true position (µm)", ylabel="mapped position (µm)")
fig.colorbar(dots, label="mapping_spread (µm)")
plt.show()

# %% [markdown]
# Both axes are recovered, the long one more exactly. The colour is the mapping's own estimate of each cell's error.
#
# ## Genes that the panel lacks
#
# Each spot gets the mean of the cells mapped to it. The mapping saw none of these three genes in the tissue.

# %%
cf.pl.imputed_genes(cells, tissue, hidden)

# %% [markdown]
# ## Where are the stripes of *eve* and *ftz*?
#
# We follow the two imputed genes along the flank, from head to tail.

# %%
imputed = cf.tl.impute_genes(cells, tissue, ["eve", "ftz"]).to_df()
along, across = tissue.obsm["spatial"].T
flank = np.abs(across - np.median(across)) < 0.2 * np.ptp(across)
percent = np.round(100 * (along - along.min()) / np.ptp(along))

fig, ax = plt.subplots(figsize=(8, 3), layout="constrained")
for gene, color in (("eve", "C0"), ("ftz", "C1")):
    for source, table, style in (("imputed", imputed, "-"), ("measured", tissue.to_df(), ":")):
        ax.plot(table[gene][flank].groupby(percent[flank]).mean(), style, color=color, label=f"{gene}, {source}")
ax.set(xlabel="% of the length, from the head", ylabel="expression")
fig.legend(loc="outside right center")
plt.show()

# %% [markdown]
# ***eve* and *ftz* each form seven stripes, and the two alternate.** These pair-rule genes divide the trunk into its
# future segments. Their stripes come from cells that had no position, by way of 20 other genes, and they lie where the
# measured ones do.
