# %% [markdown]
# # When batches hold different cells
#
# Batches rarely have the same composition. Here is the extreme case, from 10x Genomics: one batch of Jurkat cells, a
# T cell leukaemia line, one of 293T cells, a line from embryonic kidney, and one with half of each. The right answer is
# known: two groups, each of two batches.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import cellferry as cf

adata = cf.datasets.cell_lines()
pd.crosstab(adata.obs["batch"], adata.obs["cell_type"])

# %% [markdown]
# ## The textbook method
#
# Exact, balanced transport couples each batch to a reference, and moves each cell to the mean of its matches. Balanced
# means that every cell of the reference must receive its share, whether or not the batch has anything like it.

# %%
cf.tl.transport_correct(adata, "batch", matching="exact", reference="half", key_added="textbook")
cf.pl.integration(adata, "textbook", color=["batch", "cell_type"], basis="pca")

# %% [markdown]
# The batches now mix evenly, and the result is wrong: both clusters hold both lines.
#
# ## The default
#
# By default the batches meet at shared hubs, and a batch need not send anything to a hub where it has no cells.

# %%
cf.tl.transport_correct(adata, "batch")
cf.pl.integration(adata, color=["batch", "cell_type"], basis="pca")

# %% [markdown]
# Each pure batch has joined its own half of the mixture. Ranked by mixing (`batch_lisi`) alone, the textbook method
# would win. The other scores show what that cost, and `neighbors_kept` does so without any labels.

# %%
results = {"textbook": "textbook", "default": "transport"}
scores = {name: cf.metrics.before_after(adata, key, label_key="cell_type")["after"] for name, key in results.items()}
pd.DataFrame(scores).round(2)

# %% [markdown]
# ## Which line is each batch?
#
# We hide the labels of the pure batches, and ask each result which cells of the mixture they landed among.

# %%
adata.obs["known"] = adata.obs["cell_type"].where(adata.obs["batch"] == "half")
pure = adata.obs["batch"] != "half"

fig, axes = plt.subplots(1, 2, figsize=(7, 3.2), sharey=True, layout="constrained")
for ax, (name, key) in zip(axes, results.items(), strict=True):
    cf.tl.transfer_labels(adata, "known", use_rep=f"X_{key}")
    cells = adata.obs[pure]
    shares = pd.crosstab(cells["batch"], cells["transferred"], normalize="index")
    shares = shares.reindex(columns=["jurkat", "t293", "unknown"], fill_value=0)
    shares.plot.bar(ax=ax, stacked=True, color=["C0", "C1", "0.7"], rot=0, legend=False, title=name)
    ax.set(xlabel="pure batch", ylabel="share of its cells")
fig.legend(*ax.get_legend_handles_labels(), title="lands among", loc="outside right center")
plt.show()

# %% [markdown]
# **Jurkat and 293T are distinct cells, and each pure culture is one of the mixture's two populations.** The default
# finds that with no label in the correction. The textbook method turns about half of each pure culture into the
# other line.
