"""Matchings by name."""

from typing import Any

from ..ot._checks import require_choice
from ..ot._types import Device, Seed
from ..steps import BalancedNeighbors, Gromov, MutualNeighbors, Transport
from ..steps._gromov import GROMOV_PRESETS
from ..steps._matching import MatchingLike
from ..steps._transport import PRESETS

NEIGHBOR_MATCHINGS = {"mnn": MutualNeighbors, "bbknn": BalancedNeighbors}


def named_matching(
    matching: str | MatchingLike, device: Device, rng: Seed, also: tuple[str, ...] = (), **options: Any
) -> MatchingLike:
    """The matching that a name and the options given for it describe; any other is returned as it is."""
    given = {name: value for name, value in options.items() if value is not None}
    kind: Any = None
    if isinstance(matching, str):
        require_choice(matching, (*also, *NEIGHBOR_MATCHINGS, *PRESETS, *GROMOV_PRESETS), "matching")
        kind = NEIGHBOR_MATCHINGS.get(matching, Gromov if matching in GROMOV_PRESETS else Transport)
    refuse_options(matching, [name for name in given if not hasattr(kind, name)])
    if kind is Gromov:
        return Gromov(**GROMOV_PRESETS[str(matching)] | given, rng=rng, device=device)
    return kind(**PRESETS.get(matching, {}) | given, device=device) if isinstance(matching, str) else matching


def refuse_options(matching: Any, names: list[str]) -> None:
    """An option that would have no effect is an error."""
    if names:
        raise ValueError(f"{', '.join(names)} cannot be set with matching={matching!r}.")
