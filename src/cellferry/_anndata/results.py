"""Where results go in an AnnData, and how they are read back."""

import warnings
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from anndata import AnnData, ImplicitModificationWarning
from scipy import sparse

from .._log import info
from .cells import Cells, listed
from .source import in_memory, is_lazy

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Slots:
    """The keys of one result."""

    name: str

    @classmethod
    def of(cls, key: str) -> Slots:
        """From the user's key, which may be given as it stands in obsm."""
        if not isinstance(key, str) or not key.removeprefix("X_") or "/" in key:
            raise ValueError(f"A result's key must be a name without '/', not {key!r}.")
        return cls(key.removeprefix("X_"))

    @property
    def points(self) -> str:
        """In obsm: the result."""
        return f"X_{self.name}"

    @property
    def start(self) -> str:
        """In obsm: the coordinates before correction."""
        return f"{self.name}_input"

    @property
    def matched(self) -> str:
        """In obs."""
        return f"{self.name}_matched"

    @property
    def coupling(self) -> str:
        """In obsp."""
        return f"{self.name}_coupling"

    @property
    def imputed(self) -> str:
        """In obsm: another modality's features."""
        return f"{self.name}_imputed"

    @property
    def joint(self) -> str:
        """In obsm: an embedding shared with another modality."""
        return f"X_{self.name}_joint"

    @property
    def plan_terms(self) -> str:
        """In obsm: each cell's place, weight and potential in the stored plans."""
        return f"{self.name}_plan_terms"

    @property
    def plan_factors(self) -> str:
        """In obsm: the factors of those plans' costs."""
        return f"{self.name}_plan_factors"

    @property
    def plan_entries(self) -> str:
        """In obsm: the rows of the sparse plans."""
        return f"{self.name}_plan_entries"

    def graph(self, adata: AnnData) -> Any:
        """The stored coupling, as a CSR matrix."""
        if self.coupling not in adata.obsp:
            raise KeyError(
                f"{self.coupling!r} is not in obsp, which has {listed(adata.obsp)}. After a fit to several AnnData "
                "objects, the coupling is in the pipeline's coupling_."
            )
        return sparse.csr_matrix(in_memory(adata.obsp[self.coupling]))

    def record(self, adata: AnnData) -> dict[str, Any]:
        """What was stored in uns."""
        known = [key for key, value in adata.uns.items() if isinstance(value, dict) and "schema_version" in value]
        if self.name not in known:
            raise KeyError(f"There is no cellferry result under {self.name!r}; this AnnData has {listed(known)}.")
        if (version := adata.uns[self.name]["schema_version"]) > SCHEMA_VERSION:
            raise ValueError(
                f"The result {self.name!r} has format {version}, from a newer cellferry. Upgrade to read it."
            )
        return _loaded(adata.uns[self.name])


def _loaded(value: Any) -> Any:
    """A lazily read AnnData holds dask arrays."""
    if isinstance(value, dict):
        return {key: _loaded(item) for key, item in value.items()}
    return value.compute() if is_lazy(value) else value


def require_writable(cells: Cells, slots: Slots, tool: str) -> None:
    """Refuse, before any work, what `write` would fail on or destroy."""
    for earlier in (part.uns.get(slots.name) for part in cells.parts):
        if isinstance(earlier, dict) and earlier.get("tool", tool) != tool:
            raise ValueError(
                f"The key {slots.name!r} holds a result of {earlier['tool']}, which {tool} would destroy. "
                f"Pass another key_added, or delete uns[{slots.name!r}]."
            )
    if any(part.is_view and part.isbacked for part in cells.parts):
        raise ValueError("A view of a backed AnnData cannot take results. Call .to_memory() on it, or pass copy=True.")


def write(cells: Cells, slots: Slots, tool: str, record: dict[str, Any], **entries: dict[str, Any]) -> None:
    """Write a finished result. `entries` gives, for each attribute and key, the value for all cells together.

    Values for layers are lists, with one for each object. obsp needs a single object, and is skipped otherwise.
    """
    if len(cells.parts) > 1:
        entries.pop("obsp", None)
    written = [f"{attribute}[{key!r}]" for attribute, values in entries.items() for key in values]
    for place, (part, rows) in enumerate(zip(cells.parts, cells.slices, strict=True)):
        earlier = part.uns.get(slots.name)
        with warnings.catch_warnings():
            # A view becomes an object of its own, as in scanpy, and its parent is left alone.
            warnings.simplefilter("ignore", ImplicitModificationWarning)
            for attribute, values in entries.items():
                for key, value in values.items():
                    own = value if attribute == "obsp" else value[place] if attribute == "layers" else value[rows]
                    getattr(part, attribute)[key] = own
            part.uns[slots.name] = {
                **deepcopy(record),
                "schema_version": SCHEMA_VERSION,
                "tool": tool,
                "slots": written,
            }
        # What an earlier run wrote under this key would now pass for part of this one.
        stale = set(earlier.get("slots", ()) if isinstance(earlier, dict) else ()) - set(written)
        for attribute in ("layers", "obs", "obsm", "obsp"):
            for key in [key for key in getattr(part, attribute) if f"{attribute}[{key!r}]" in stale]:
                del getattr(part, attribute)[key]
    info(f"added {', '.join(written)} and uns[{slots.name!r}]")
