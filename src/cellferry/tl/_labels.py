"""Label transfer."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.cells import UNKNOWN, Cells, copy_of, lookup
from .._anndata.results import Slots, require_writable, write
from .._anndata.space import Representation
from .._log import info
from ..ot import Coupling, SparseCoupling
from ..ot._checks import require_count
from ..ot._types import Array, Device
from ..steps._label_transfer import through_coupling, through_embedding

_LEAST_MATCHED = 0.2


def transfer_labels(
    adata: AnnData,
    label_key: str,
    *,
    labeled: AnnData | None = None,
    use_rep: str | None = None,
    coupling: Coupling | str | None = None,
    n_neighbors: int = 15,
    min_probability: float = 0.5,
    key_added: str | None = None,
    device: Device = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Give cells the labels of the cells that they match. One with no good match is "unknown".

    Parameters
    ----------
    adata
        The cells to label.
    label_key
        The column of `obs` with the known labels. Cells with NaN there, or "unknown", have none.
    labeled
        The AnnData with that column. By default `adata` itself, whose labelled cells keep their labels.
    use_rep
        The key of a joint embedding in `obsm`; "X_transport" unless `coupling` is given.
    coupling
        In place of an embedding: a `Coupling` of `adata`'s cells to `labeled`'s or, within one AnnData,
        the key of a result such as "mnn".
    n_neighbors
        How many labelled cells vote, in an embedding.
    min_probability
        A cell whose likeliest label falls short of this is "unknown" too.
    key_added
        Replaces "transferred" in the keys below.
    device, copy
        As in `transport_correct`.

    Returns
    -------
    None, or the copy. It writes:

    `obs["transferred"]`
        The labels, as text.
    `obs["transferred_probability"]`
        That of the likeliest label, or 0 for a cell with no good match.
    `obsm["transferred_probabilities"]`
        Cells × labels, each row summing to 1, with columns named in `uns["transferred"]["labels"]`.
    """
    require_count(n_neighbors, "n_neighbors")
    if not 0 <= min_probability <= 1:
        raise ValueError(f"min_probability must be from 0 to 1, not {min_probability}.")
    if use_rep is not None and coupling is not None:
        raise TypeError("Pass either use_rep or coupling.")
    slots, labeled = Slots.of("transferred" if key_added is None else key_added), None if labeled is adata else labeled
    if labeled is None and slots.name == label_key:
        raise ValueError(f"The result would overwrite obs[{label_key!r}]. Pass another key_added.")
    adata = copy_of(adata) if copy else adata
    cells = Cells.of(adata)
    require_writable(cells, slots, "transfer_labels")
    labels, names = known_labels(adata if labeled is None else labeled, label_key)
    asked = labels < 0 if labeled is None else np.ones(len(cells), bool)
    if not asked.any():
        raise ValueError(f"Every cell already has a label in obs[{label_key!r}]. Set those to be labelled to NaN.")

    params = {"label_key": label_key, "min_probability": min_probability}
    if coupling is None:
        params |= {"use_rep": (use_rep := use_rep or "X_transport"), "n_neighbors": n_neighbors}
        both = cells if labeled is None else Cells.of([adata, labeled])
        _, points = Representation(use_rep).fit(both, np.zeros(len(both), int))
        query, known = points[: len(cells)][asked], points[-len(labels) :][labels >= 0]
        guessed, is_matched = through_embedding(query, known, labels[labels >= 0], n_neighbors, device)
    else:
        guessed, is_matched = _coupled(adata, coupling, labeled, labels, asked)

    probabilities, confidence = np.zeros((len(cells), len(names)), np.float32), np.ones(len(cells), np.float32)
    probabilities[asked], confidence[asked] = guessed, guessed.max(1) * is_matched
    probabilities[~asked, labels[: len(cells)][~asked] if labeled is None else 0] = 1
    sure = (confidence >= min_probability) & (confidence > 0)
    result = pd.Categorical.from_codes(np.where(sure, probabilities.argmax(1), len(names)), [*names, UNKNOWN])
    info(f"labelled {np.count_nonzero(sure & asked)} cells; {np.count_nonzero(~sure)} are {UNKNOWN}")
    write(
        cells,
        slots,
        "transfer_labels",
        {"params": params, "labels": np.array(names, object)},
        obs={slots.name: result, f"{slots.name}_probability": confidence},
        obsm={f"{slots.name}_probabilities": probabilities},
    )
    return adata if copy else None


def known_labels(adata: AnnData, key: str) -> tuple[Array, list[str]]:
    """Codes, with -1 for none, and names in an order that the cells' order cannot change."""
    codes, found = Cells.of(adata).column(key)
    order = getattr(adata.obs[key].dtype, "categories", sorted(found))
    names = [name for name in map(str, order) if name in found and name.lower() != UNKNOWN]
    if not names:
        raise ValueError(f"No cell has a label in obs[{key!r}].")
    return np.append(pd.Index(names).get_indexer(found), -1)[codes], names


def _coupled(
    adata: AnnData, coupling: Coupling | str, labeled: AnnData | None, labels: Array, asked: Array
) -> tuple[Array, Array]:
    if isinstance(coupling, str):
        if labeled is not None:
            raise TypeError("A stored coupling relates the cells of one AnnData. With labeled=, pass a Coupling.")
        slots = Slots.of(coupling)
        graph, matched = slots.graph(adata), np.asarray(lookup(adata.obs, slots.matched, "obs"))
        # A stored coupling lists few partners, so any labelled one counts.
        partners = SparseCoupling((graph + graph.T).tocsr()[asked][:, labels >= 0])
        return through_coupling(partners, labels[labels >= 0])[0], (partners.marginals[0] > 0) & (
            matched[asked] >= _LEAST_MATCHED
        )
    if not isinstance(coupling, Coupling):
        raise TypeError("coupling must be a Coupling or the key of a result. Wrap a matrix in ot.SparseCoupling.")
    if coupling.shape != (adata.n_obs, len(labels)):
        raise ValueError(f"The coupling has shape {coupling.shape}, but must be {adata.n_obs} × {len(labels)} cells.")
    guessed, is_matched = through_coupling(coupling, labels)
    return guessed[asked], is_matched[asked]
