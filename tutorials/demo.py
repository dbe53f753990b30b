"""Aligns interferon-stimulated blood cells with their controls, then scores and draws the result."""

import matplotlib.pyplot as plt

import cellferry as cf

adata = cf.datasets.kang()
cf.tl.transport_correct(adata, "condition")

print("Scores from 0 to 1, higher is better. batch_lisi is the mixing of the two conditions.")
print(cf.metrics.before_after(adata, label_key="cell_type").round(2))

print("Drawing demo.png (UMAP takes a while to compile)")
cf.pl.integration(adata, label_key="cell_type", show=False)
plt.savefig("demo.png", dpi=150)
