# %% [markdown]
# # What tells patients apart?
#
# Here are kidney biopsies of IgA nephropathy. Each is a cloud of glomeruli, the kidney's filters, described by
# 14 measures of shape; a cloud of cells works the same way. Each biopsy is labelled with its band of kidney function
# (eGFR), where "<30" is the worst. We keep those with at least 15 glomeruli, and put half of them aside.

# %%
import matplotlib.pyplot as plt

import cellferry as cf

adata = cf.datasets.kidney()
adata = adata[adata.obs.groupby("sample", observed=True)["sample"].transform("size") >= 15]
biopsies = adata.obs.drop_duplicates("sample").set_index("sample")["condition"]
chosen = adata.obs["sample"].isin(biopsies.groupby(biopsies, observed=True).sample(frac=0.5, random_state=0).index)
cohort, new = adata[chosen].copy(), adata[~chosen].copy()
biopsies.value_counts()

# %% [markdown]
# ## Is there anything to learn?
#
# A learned metric separates its own training samples even when their labels are random. So we first score it on
# held-out biopsies, beside two metrics that learn nothing. Chance is an accuracy of one third.

# %%
result = cf.metrics.held_out_patients(cohort, "sample", "condition", n_repeats=1, max_cells=30)
print(result)

# %% [markdown]
# The learned metric votes best, though far from perfectly, and clusters no better than standardised measures do.
# Where a patient has several samples, `patient_key` keeps them together.
#
# ## Learn, and place new patients

# %%
cf.tl.learn_ground_metric(cohort, "sample", "condition")
cf.tl.apply_ground_metric(new, cohort)

fig, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, (title, use_rep) in zip(axes, {"measures as they are": "X", "learned metric": "X_ggml"}.items(), strict=True):
    distances = cf.tl.sample_distances(new, "sample", use_rep=use_rep, max_cells=50)
    cf.pl.samples(distances, new, color="condition", size=25, ax=ax, show=False)
    ax.set_title(title)
plt.show()

# %% [markdown]
# These biopsies took no part in learning. As they are, the main axis says little of kidney function. Under the learned
# metric it runs from the best band to the worst, as a gradient with much overlap.
#
# ## Which measures does it read?

# %%
cf.pl.metric_genes(cohort)

# %% [markdown]
# A weight is no test, so we look at the heaviest measures in the biopsies that were put aside.

# %%
heaviest = cf.tl.rank_metric_genes(cohort).index[:4]
means = new[:, heaviest].to_df().groupby([new.obs["condition"], new.obs["sample"]], observed=True).mean()

fig, axes = plt.subplots(1, 4, figsize=(11, 3.2), layout="constrained")
bands = new.obs["condition"].cat.categories
for ax, measure in zip(axes, heaviest, strict=True):
    ax.boxplot([means.loc[band, measure] for band in bands], showfliers=False)
    ax.set(title=measure.removeprefix("glom_"), xlabel="eGFR", xticklabels=bands)
axes[0].set_ylabel("mean of a biopsy")
plt.show()

# %% [markdown]
# **As kidney function falls, glomeruli are less round, and the tuft of capillaries fills less of its capsule.** Both
# trends hold, band by band, in biopsies that the metric never saw.
