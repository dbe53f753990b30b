"""Real data to try things on.

`kang` ships with the package. The others are downloaded on first use, into the folder that the environment variable
`CELLFERRY_DATA` names, or else the user's cache. Each of those names its study and the authors of its labels in
`uns["source"]`.
"""

from ._batches import cell_lines, kang, pbmc
from ._ggml_toy import ggml_toy
from ._modalities import snare_atac, snare_rna
from ._patients import kidney, melanoma
from ._space import breast_slices, drosophila_embryo
from ._time import guo_embryo, weinreb_clones, worm_embryo

__all__ = [
    "breast_slices",
    "cell_lines",
    "drosophila_embryo",
    "ggml_toy",
    "guo_embryo",
    "kang",
    "kidney",
    "melanoma",
    "pbmc",
    "snare_atac",
    "snare_rna",
    "weinreb_clones",
    "worm_embryo",
]
