"""A basis of the network simplex, and one pivot on it.

Nodes are the n rows and then the columns, all of positive weight. A basis is a tree, given by each node's `parent`
and the `flow` between the two; the root is a column, and its own parent. It stays feasible when the costs change,
so it is also the warm start. An arc with no flow always has its row as the child, which rules out cycling.
An arc's gain is potential[row] - potential[column] - cost, which is 0 in the tree.
"""

from typing import Any

import numpy as np
from numba import njit

from ._types import Array

compiled = njit(cache=True, nogil=True, error_model="numpy")
inlined = njit(inline="always")
_ROUNDING = 1e-13  # of the largest potential
_ORDER, _PLACE, _SIZE, _SPARE = range(4)
_ONE = np.uint64(1)


@inlined
def ship(row: int, column: int, left: Array, parent: Array, flow: Array, rows_open: int, columns_open: int) -> bool:
    """Move all that can go between two open nodes, and hang the one that is done on the other. True if the row."""
    row_is_done = columns_open == 1 or (rows_open > 1 and left[row] < left[column])
    done, other = (row, column) if row_is_done else (column, row)
    parent[done], flow[done] = other, left[done]
    left[other] = max(left[other] - left[done], 0.0)
    return row_is_done


@compiled
def list_in_preorder(parent: Array) -> Array:
    """The tree's index: its nodes in preorder, in which every subtree is one run, and their places and sizes."""
    total, count = len(parent), 0
    index = np.empty((4, total), np.uint32)
    for node in range(total):
        index[_SIZE, node], index[_PLACE, node] = 1, 0
    for node in range(total):  # for now, the children that a node waits for
        index[_PLACE, parent[node]] += 1
    for first in range(total):
        node = first
        while index[_PLACE, node] == 0:
            index[_SPARE, count], index[_PLACE, node], count = node, total, count + 1
            index[_SIZE, parent[node]] += index[_SIZE, node]
            node = parent[node]
            index[_PLACE, node] -= 1
    root = parent[index[_SPARE, count - 1]]
    index[_PLACE, root], index[_ORDER, root] = 0, 1  # for now, where a node's next child goes
    for k in range(count - 1, -1, -1):
        node = index[_SPARE, k]
        place = index[_ORDER, parent[node]]
        index[_PLACE, node], index[_ORDER, node] = place, place + 1
        index[_ORDER, parent[node]] += index[_SIZE, node]
    for node in range(total):
        index[_ORDER, index[_PLACE, node]] = node
    return index


@compiled
def refresh(n: int, parent: Array, price: Array, potential: Array, index: Array) -> float:
    """Potentials from the tree's prices, free of the rounding that pivots pile up; and the gain that counts as 0."""
    potential[index[_ORDER, 0]] = largest = 0.0
    for place in range(1, len(parent)):
        node = index[_ORDER, place]
        potential[node] = potential[parent[node]] + (price[node] if node < n else -price[node])
        largest = max(largest, abs(potential[node]))
    return _ROUNDING * largest


@inlined
def unsigned(start: int, stop: int) -> Any:
    """Unsigned, so that indexing needs no test for negative numbers."""
    return range(np.uint64(start), np.uint64(stop))


@compiled
def pivot(
    n: int, row: Any, column: Any, cost: float, parent: Array, flow: Array, price: Array, potential: Array, index: Array
) -> None:
    """Add an arc, push flow round the cycle that it closes, and drop the last arc to run dry."""
    i, j, from_row, from_column, row_side, column_side = row, column, np.inf, np.inf, row, column
    while i != j:
        if index[_SIZE, i] < index[_SIZE, j]:
            if i < n and flow[i] < from_row:
                from_row, row_side = flow[i], i
            i = parent[i]
        else:
            if j >= n and flow[j] <= from_column:
                from_column, column_side = flow[j], j
            j = parent[j]
    apex, moved, shift = i, min(from_row, from_column), cost - potential[row] + potential[column]
    if from_row < from_column:
        top, inner, outer, push = row_side, row, column, moved
    else:
        top, inner, outer, push, shift = column_side, column, row, -moved, -shift

    # The subtree under `top` goes under `outer`, as its first or last child: whichever is nearer in the preorder.
    start, count = np.int64(index[_PLACE, top]), np.int64(index[_SIZE, top])
    target = np.int64(index[_PLACE, outer]) + 1
    if target + index[_SIZE, outer] - 1 <= start:
        target += index[_SIZE, outer] - 1
    node = parent[top]
    while node != apex:
        flow[node] += -push if node < n else push
        index[_SIZE, node] -= count
        node = parent[node]
    node = outer
    while node != apex:
        flow[node] += push if node < n else -push
        index[_SIZE, node] += count
        node = parent[node]

    # The path from `inner` to `top` turns upside down. Each node on it brings what is left of its subtree.
    node, above, taken = inner, outer, np.int64(0)
    hole = np.int64(index[_PLACE, inner])
    while True:
        place, size, filled = np.int64(index[_PLACE, node]), np.int64(index[_SIZE, node]), np.uint64(taken)
        for k in unsigned(place, hole):
            index[_SPARE, filled], filled = index[_ORDER, k], filled + _ONE
        for k in unsigned(hole + taken, place + size):
            index[_SPARE, filled], filled = index[_ORDER, k], filled + _ONE
        index[_SIZE, node], hole, taken = count - taken, place, size
        flow[node], moved = moved, flow[node] + (-push if node < n else push)
        price[node], cost = cost, price[node]
        following, parent[node] = parent[node], above
        if node == top:
            break
        above, node = node, following

    width = np.uint64(count)
    if target > start:
        target -= count
        for k in unsigned(start, target):
            node = index[_ORDER, k] = index[_ORDER, k + width]
            index[_PLACE, node] = k
    else:
        last = np.uint64(start + count - 1)
        for k in unsigned(0, start - target):
            node = index[_ORDER, last - k] = index[_ORDER, last - k - width]
            index[_PLACE, node] = last - k
    first = np.uint64(target)
    for k in range(width):
        node = index[_ORDER, first + k] = index[_SPARE, k]
        index[_PLACE, node] = first + k
        potential[node] += shift
