"""What solvers see of a cost at one epsilon, on any device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ._types import Array

GROUP = 32


class Ban(NamedTuple):
    """Forbids the pairs whose codes are equal, or those whose codes differ. A negative code is exempt."""

    rows: Array
    columns: Array
    equal: bool

    def take(self, rows: slice | Array, columns: slice | Array) -> Ban:
        """The same ban among some of the points."""
        return Ban(self.rows[rows], self.columns[columns], self.equal)

    def covers(self, i: Array, j: Array) -> Array:
        """Whether the pairs (i, j), broadcast together, are forbidden."""
        rows, columns = self.rows[i], self.columns[j]
        return (rows >= 0) & (columns >= 0) & ((rows == columns) == self.equal)


class Tiles(NamedTuple):
    """The pairs that a near-linear plan keeps. Points come in groups of at most `GROUP`, and two groups make a tile.

    `weights` is a CSR matrix of row groups × column groups. A tile that it omits is forbidden. One that was drawn
    with probability p stands for 1 / p of its kind, and has that weight.
    """

    rows: Array
    columns: Array
    weights: Any


@dataclass(frozen=True)
class Layout:
    """A cost as a device computes it: C = rows[:, None] + columns + unit * core, infinite where banned.

    By `form`, the core is "product": -left @ right.T; "root": sqrt(|left @ right.T|); or "matrix": left.
    It is of order 1 and has the precision to compute in. `rows` and `columns` stay in float64.
    """

    form: Literal["product", "root", "matrix"]
    left: Array
    right: Array
    unit: float
    rows: Array
    columns: Array
    bans: tuple[Ban, ...] = ()

    def take(self, rows: slice | Array, columns: Array) -> Layout:
        """A factored layout among some of the points."""
        sides = self.left[rows], self.right[columns], self.unit, self.rows[rows], self.columns[columns]
        return Layout(self.form, *sides, tuple(ban.take(rows, columns) for ban in self.bans))


class RowRule(NamedTuple):
    """Sinkhorn's update of the rows: log u = log_a + min(ceiling, -damping * log_rows)."""

    log_a: Array
    damping: float = 1.0
    ceiling: float = np.inf

    def potential(self, log_rows: Array) -> Array:
        """log(u / a); zero for a row with nowhere to go."""
        return np.where(log_rows > -np.inf, np.minimum(self.ceiling, -self.damping * log_rows), 0)


class Kernel(ABC):
    """K = exp(-C / epsilon) as an operator. Arrays in and out are numpy's; logarithms are natural.

    `log_v` scales the columns, and S is K diag(v) with each row scaled to sum to 1 (or 0, if all of it is
    forbidden). With `bounds`, rows bounds[g]:bounds[g + 1] form group g, and the arrays that belong to the
    columns gain a leading axis of groups; `log_v` may go without it.
    """

    dtype: np.dtype

    @abstractmethod
    def sweep(self, log_v: Array, rule: RowRule) -> tuple[Array, Array]:
        """log(K v), then the log column sums of diag(u) K diag(v), with u by `rule`.

        A column under 2**-30 of the heaviest row's mass may have lost terms to underflow; it is -inf.
        """

    @abstractmethod
    def average(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        """S @ values, for values of columns × p."""

    @abstractmethod
    def spread(self, log_v: Array, values: Array, bounds: Array | None = None) -> Array:
        """S.T @ values, for values of rows × p."""

    @abstractmethod
    def shares(self, log_v: Array) -> Array:
        """S itself."""

    @abstractmethod
    def strongest(self, log_v: Array, k: int) -> tuple[Array, Array]:
        """Columns and logarithms of the k largest entries in each row of K diag(v), largest first.

        A row with fewer allowed entries ends in columns of -1 and logarithms of -inf.
        """

    def log_sums(self, log_v: Array, n_rows: int) -> Array:
        """log(K v)."""
        return self.sweep(log_v, RowRule(np.zeros(n_rows)))[0]
