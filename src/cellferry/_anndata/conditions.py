"""Which cells are controls, which had each treatment, and which come from one patient."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from .._log import warn
from ..ot._types import Array
from ..steps._response.cohort import FEWEST_CELLS
from .cells import Cells, Keys, as_keys, listed


@dataclass(frozen=True)
class Conditions:
    """A column of conditions, read as text. Cells with NaN have none, and are left out."""

    key: str
    labels: pd.Categorical
    control: str
    treatments: list[str]

    @classmethod
    def of(cls, cells: Cells, key: str, control: Any, treated: Any) -> Self:
        """`treated` is one condition or several, or None for all but the control."""
        labels = labels_of(cells, key)
        names = sorted(labels.categories)
        control = _named(control, names, "control", key)
        wanted = [name for name in names if name != control] if treated is None else as_keys(treated)
        treatments = list(dict.fromkeys(_named(value, names, "treated", key) for value in wanted))
        if not treatments or control in treatments:
            raise ValueError(f"treated must name conditions other than {control!r}; obs[{key!r}] has {listed(names)}.")
        for name in (control, *treatments):
            if (count := np.count_nonzero(labels == name)) < FEWEST_CELLS:
                raise ValueError(f"The condition {name!r} has {count} cells, and needs at least {FEWEST_CELLS}.")
        return cls(key, labels, control, treatments)

    def pairs(self, cells: Cells, treatment: str, sample_key: Keys) -> list[tuple[Array, Array]]:
        """Each patient's control rows and treated rows. Patients who lack either count together as one."""
        sides = [np.flatnonzero(self.labels == name) for name in (self.control, treatment)]
        if sample_key is None:
            return [(sides[0], sides[1])]
        codes, names = cells.groups(sample_key)
        paired = np.minimum(*(np.bincount(codes[rows], minlength=len(names)) for rows in sides)) >= FEWEST_CELLS
        pairs = [[rows[codes[rows] == patient] for rows in sides] for patient in np.flatnonzero(paired)]
        rest = [rows[~paired[codes[rows]]] for rows in sides]
        if not pairs:
            warn(
                f"No value of {listed(as_keys(sample_key))} has {FEWEST_CELLS} cells of both {self.control!r} and "
                f"{treatment!r}, so all cells are pooled, and differences between patients count as a response."
            )
        if min(map(len, rest)) >= FEWEST_CELLS:
            pairs.append(rest)
        return [(control, treated) for control, treated in pairs]


def labels_of(cells: Cells, key: str) -> pd.Categorical:
    """A column of obs, as text."""
    return pd.Categorical.from_codes(*cells.column(key))


def among(labels: pd.Categorical, conditions: Any) -> Array:
    """A mask of the cells that have one of these conditions."""
    forms = {form for name in conditions for form in _spellings(name)}
    return np.array([*(name in forms for name in labels.categories), False])[labels.codes]


def _spellings(value: Any) -> list[str]:
    """A condition as text, in each form that it may have: a dose of 0 in one object may be 0.0 in another."""
    try:
        number = float(str(value))
    except ValueError:
        return [str(value)]
    return [str(value), str(number), str(number).removesuffix(".0")]


def _named(value: Any, names: list[str], role: str, key: str) -> str:
    if not (found := [name for name in _spellings(value) if name in names]):
        raise KeyError(f"{role}={value!r} is not a condition in obs[{key!r}]. Pass one of {listed(names)}.")
    return found[0]
