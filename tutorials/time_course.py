# %% [markdown]
# # Where does a neuron come from?
#
# Sequencing destroys a cell, so a time course never shows the same one twice. Here we join eight times of the
# *C. elegans* embryo by expression alone, trace one sensory neuron, ADL, back to its ancestors, and ask which genes
# mark them. The worm's lineage is known, so the answer can be checked.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import cellferry as cf

adata = cf.datasets.worm_embryo()
adata.var_names = adata.var["symbol"].to_numpy()
adata.var_names_make_unique()
pd.crosstab(adata.obs["cell_type"], adata.obs["time"])

# %% [markdown]
# ## Couple the times
#
# The input is raw counts. Each pair of times gets its own PCA and its own plan, and the labels play no part. A ribbon
# is the flow between two labels.

# %%
cf.tl.temporal_coupling(adata, "time")
cf.pl.sankey(adata, "cell_type", min_share=0.1)

# %% [markdown]
# The neurons mostly keep their type. Not every ribbon is true: no cells are labelled as precursors of AWB or AWC, yet
# every later cell gets ancestors, so these two borrow them from other lineages.
#
# ## Does the coupling know anything?
#
# Each inner time is hidden in turn, and rebuilt from its neighbours. An error below 1 means that coupled pairs of cells
# rebuild it better than random pairs do.

# %%
cf.metrics.held_out_time(adata, "time").round(2)

# %% [markdown]
# ## The ancestors of ADL
#
# We take the ADL neurons at 510 minutes, and pull them back through every plan. At 270 minutes, their true ancestors
# are the cells labelled "ADL_parent".

# %%
cells = adata.obs.assign(weight=cf.tl.ancestors(adata, "ADL", "cell_type", time=510)).query("time == 270")
by_type = cells.groupby("cell_type", observed=True)["weight"]
shares = pd.DataFrame({"all cells": by_type.size() / len(cells), "ancestors of ADL": by_type.sum()})
shares.plot.barh(color=["0.7", "C0"], xlabel="share at 270 minutes", ylabel="", figsize=(6, 3))
plt.tight_layout()
plt.show()

# %% [markdown]
# Over nine tenths of the weight falls on them, and little on the neuroblasts of ASG and AWA, which are about as many.
#
# ## Genes that foretell the fate
#
# Among the cells at 270 minutes, which genes go with the chance of becoming ADL?

# %%
drivers = cf.tl.driver_genes(adata, "ADL", "cell_type", time=510, source=270)
drivers.head()

# %%
cf.pl.gene_trends(adata, ["ADL", "AWA", "ASG"], "cell_type", time=510, genes=drivers.index[:2])

# %% [markdown]
# **The ADL lineage is marked by *hlh-4* before the neuron is born.** It is the first of 10,000 genes. At 270 minutes,
# when all but one of the lineage's cells are still parents, it is already high among the ancestors of ADL, and it stays
# low along the paths to AWA and ASG.
