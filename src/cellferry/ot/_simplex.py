"""The network simplex for transport, on a matrix of finite costs or on listed arcs. `_tree` describes the arrays."""

from typing import Any

import numpy as np

from ._tree import compiled, inlined, list_in_preorder, pivot, refresh, ship, unsigned
from ._types import Array

DENSE_SIDE = 3000
"""Past this many rows or columns, a start from an entropic plan saves more pivots than it costs."""
_WORK_IN_A_CALL = 2**28  # pivots × nodes; a fraction of a second
_INDEX_BITS = 2**24 - 1
_POOL = 4  # arcs that are remembered for each node
_POOL_ABOVE = 256  # columns; shorter rows are as quick to scan again
_COARSEST = 100


@compiled
def pivots_in_a_call(nodes: int) -> int:
    """Compiled code is deaf to Ctrl-C, so it hands back an unfinished tree after so many pivots."""
    return 1 + _WORK_IN_A_CALL // nodes


@inlined
def _tagged(gain: float, place: Any) -> Any:
    """Positive floats sort as their bits do. With the place in the last bits, one vectorised max finds both."""
    return np.float64(gain).view(np.int64) & ~_INDEX_BITS | place


@compiled
def _best_column(costs: Array, own: float, others: Array) -> int:
    """The column of a row's largest positive gain, or -1."""
    best = 0
    for j in range(len(costs)):
        best = max(best, _tagged(own - others[j] - costs[j], j))
    return best & _INDEX_BITS if best > _INDEX_BITS else -1


@compiled
def plant_on_arcs(n: int, rows: Array, columns: Array, weights: Array, parent: Array, flow: Array) -> None:
    """A first tree: fill these arcs in turn, and then the open columns from the open rows."""
    left, rows_open, columns_open, column = weights.copy(), n, len(weights) - n, n
    for node in range(len(weights)):
        parent[node], flow[node] = node, 0.0
    for k in range(len(rows)):
        if parent[rows[k]] == rows[k] and parent[columns[k]] == columns[k]:
            done = ship(rows[k], columns[k], left, parent, flow, rows_open, columns_open)
            rows_open, columns_open = rows_open - done, columns_open - (not done)
    for row in range(n):
        while parent[row] == row:
            while parent[column] != column:
                column += 1
            done = ship(row, column, left, parent, flow, rows_open, columns_open)
            rows_open, columns_open = rows_open - done, columns_open - (not done)


@compiled
def _plant_greedily(costs: Array, guess: Array, left: Array, parent: Array, flow: Array) -> None:
    """A first tree: each row fills its best open columns, by a guess at their potentials. Uses up both inputs."""
    n, m = costs.shape
    columns_open, own = m, 1e-30
    for j in range(m):
        parent[n + j], flow[n + j], own = n + j, 0.0, max(own, abs(guess[j]))
    for i in range(n):
        while True:
            j = _best_column(costs[i], own, guess)
            if j < 0:
                own *= 4
            elif ship(i, n + j, left, parent, flow, n - i, columns_open):
                break
            else:
                guess[j], columns_open = np.inf, columns_open - 1


@compiled
def _pivot_on_arcs(
    n: int, arcs: tuple[Array, Array, Array], tree: tuple[Array, Array, Array, Array, Array], slack: float, limit: int
) -> int:
    """Pivot on the best arc of each block, until none gains or `limit` is reached. Counts the pivots."""
    (rows, columns, costs), (parent, flow, price, potential, index) = arcs, tree
    count, block = len(costs), int(2 * np.sqrt(len(costs)))
    pivots = idle = start = 0
    while idle < count and pivots < limit:
        stop, best = min(start + block, count), 0
        for k in unsigned(start, stop):
            gain = potential[rows[k]] - potential[columns[k]] - costs[k] - slack
            best = max(best, _tagged(gain, np.int64(k) - start))
        idle += stop - start
        if best > _INDEX_BITS:
            arc = start + (best & _INDEX_BITS)
            pivot(n, rows[arc], columns[arc], costs[arc], parent, flow, price, potential, index)
            pivots, idle = pivots + 1, 0
        start = stop if stop < count else 0
    return pivots


def improve_on_arcs(
    n: int, arcs: tuple[Array, Array, Array], parent: Array, flow: Array, price: Array, potential: Array, limit: int
) -> bool:
    """Make a tree, whose own arcs cost `price`, optimal among these rows, columns and costs. False if out of pivots."""
    index = list_in_preorder(parent)
    while limit > 0:
        slack = refresh(n, parent, price, potential, index)
        most = min(limit, len(parent), pivots_in_a_call(len(parent)))
        pivots = _pivot_on_arcs(n, arcs, (parent, flow, price, potential, index), slack, most)
        if not pivots:
            return True
        limit -= pivots
    return False


@compiled
def improve(costs: Array, parent: Array, flow: Array, potential: Array, limit: int) -> bool:
    """Make a tree optimal. False if out of pivots."""
    n, m = costs.shape
    index, price, room = list_in_preorder(parent), np.empty(n + m), _POOL * (n + m)
    for node in range(n + m):
        price[node] = costs[node, parent[node] - n] if node < n else costs[parent[node] % n, node - n]
    rows, columns, pooled, count = np.empty(room, np.uint32), np.empty(room, np.uint32), np.empty(room), 0
    others = potential[n:]
    while True:
        slack, before = refresh(n, parent, price, potential, index), count
        for i in range(n):
            j = _best_column(costs[i], potential[i] - slack, others)
            if j >= 0:
                if limit <= 0:
                    return False
                k, count, limit = count % room, count + 1, limit - 1
                rows[k], columns[k], pooled[k] = i, n + j, costs[i, j]
                pivot(n, rows[k], columns[k], pooled[k], parent, flow, price, potential, index)
        if count == before:
            return True
        if m > _POOL_ABOVE:  # an arc that gained once is likely to again
            k = min(count, room)
            arcs, tree = (rows[:k], columns[:k], pooled[:k]), (parent, flow, price, potential, index)
            limit -= _pivot_on_arcs(n, arcs, tree, slack, min(limit, (n + m) // 2))


@compiled
def plant(costs: Array, weights: Array, parent: Array, flow: Array, potential: Array) -> None:
    """A good first tree. The potentials are guessed from the solution for every fourth point, and so on down."""
    n, m = costs.shape
    guess, step = np.zeros(m), 1
    while min(n, m) >= 4 * step * _COARSEST:
        step *= 4
    for i in range(0, n, step):
        for j in range(m):
            guess[j] -= costs[i, j] * (step / n)
    while step > 1:
        rows, columns = (n + step - 1) // step, (m + step - 1) // step
        part, left, few, sent, taken = np.empty((rows, columns)), np.empty(rows + columns), np.empty(columns), 0.0, 0.0
        for j in range(columns):
            few[j], taken = guess[j * step], taken + weights[n + j * step]
        for i in range(rows):
            sent += weights[i * step]
            for j in range(columns):
                part[i, j] = costs[i * step, j * step]
        for k in range(rows + columns):
            left[k] = weights[k * step] / sent if k < rows else weights[n + (k - rows) * step] / taken
        _plant_greedily(part, few, left, parent[: len(left)], flow[: len(left)])
        improve(part, parent[: len(left)], flow[: len(left)], potential[: len(left)], pivots_in_a_call(len(left)))
        for i in range(rows):
            own = potential[i]
            for j in range(m):
                guess[j] = max(guess[j] if i else -np.inf, own - costs[i * step, j])
        step //= 4
    _plant_greedily(costs, guess, weights.copy(), parent, flow)
