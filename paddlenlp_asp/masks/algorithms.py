"""Choosing the highest scores of a `[inputs, outputs]` matrix.

No sort, top-k or matrix product is used, because their ties and rounding differ between devices.
"""

from collections.abc import Callable
from functools import reduce
from itertools import combinations
from operator import add

import numpy as np

from .arrays import Array, NumpyOps
from .pattern import Pattern

Importance = Callable[[Array, NumpyOps], Array]
"""Returns a score of 0 or more for each value."""

_EXPONENT_BITS = 0x7FF << 52
# What an int64 has left beside 16 mask bits and the carries of 12 entries.
_SCORE_BITS = 42


def choose(values: Array, score: Importance, pattern: Pattern, ops: NumpyOps, spread: bool) -> Array:
    """Return the mask that `pattern.algo` gives when each of `values` is ranked by `score`.

    With `spread`, each output keeps other inputs among those that score zero.
    """
    m = pattern.m
    rows, columns = values.shape
    if not pattern.transposable:
        # Lane i has member i of each group. Scoring lane by lane leaves each one contiguous, which makes the
        # comparisons three times as quick.
        groups = values.reshape([-1, m, columns])
        lanes = [score(groups[:, i], ops) for i in range(m)]
        if spread:
            bonus = _diagonal(pattern, columns, ops).astype(lanes[0].dtype)
            lanes = [lane + bonus[i] for i, lane in enumerate(lanes)]
        keep = ops.xp.stack([rank < pattern.n for rank in _ranks(lanes, ops)], 1)
        return keep.reshape(values.shape)

    # With the M x M blocks on the last axis, every operation runs over long contiguous vectors.
    scores = score(values, ops).reshape([rows // m, m, -1, m])
    blocks = ops.permute(scores, [1, 3, 0, 2]).reshape([m, m, -1])
    if spread:
        blocks = blocks + _diagonal(pattern, m, ops).astype(blocks.dtype).reshape([m, m, 1])
    search = _greedy if pattern.algo == "mask_2d_greedy" else _best
    keep = search(blocks, pattern.n, ops).reshape([m, m, rows // m, -1])
    return ops.permute(keep, [2, 0, 3, 1]).reshape(values.shape)


def _diagonal(pattern: Pattern, columns: int, ops: NumpyOps) -> Array:
    """Return a tiny `[M, columns]` offset that breaks ties between zeros. It is N:M along both axes."""
    offsets = ops.xp.arange(columns).reshape([1, -1]) + ops.xp.arange(pattern.m).reshape([-1, 1])
    return (offsets % pattern.m < pattern.n).astype("float32") * 1e-30


def _ranks(lanes: list[Array], ops: NumpyOps) -> list[Array]:
    """Count for each lane how many of the others beat it. The earlier lane wins a tie."""
    # At the start, each lane counts as beaten by all later ones.
    ranks: list[Array] = list(reversed(range(len(lanes))))
    for earlier, later in combinations(range(len(lanes)), 2):
        wins = ops.counter(lanes[earlier] >= lanes[later])
        ranks[earlier] -= wins
        ranks[later] += wins
    return ranks


def _greedy(blocks: Array, n: int, ops: NumpyOps) -> Array:
    """Take entries from the highest down while their row and column have room.

    An entry that leads both its row and its column among those still open is one that the sequential
    walk would take, so each round takes all such entries at once.
    """
    m = len(blocks)
    column_rank = ops.xp.stack(_ranks(list(blocks), ops), 0)
    row_rank = ops.xp.stack(_ranks([blocks[:, i] for i in range(m)], ops), 1)
    keep = row_rank < 0  # All are False.
    available = ~keep
    # A round takes at least one entry of each unfinished block.
    for _ in range(n * m):
        if ops.known_empty(available):
            break
        penalty = ops.counter(~available) * m
        in_column = column_rank + penalty
        in_row = row_rank + penalty
        leads = (in_column == ops.smallest(in_column, 0)) & (in_row == ops.smallest(in_row, 1))
        keep |= available & leads
        available = ~keep & (ops.count(keep, 0) < n) & (ops.count(keep, 1) < n)
    return keep


def _best(blocks: Array, n: int, ops: NumpyOps) -> Array:
    """Choose the valid block with the highest sum. Among equals, the one that keeps the earliest entries.

    This is dynamic programming over the rows, and a state is how many entries each column has. Each entry
    is an integer with its score in the high bits and one low bit of its own, so a sum is exact, breaks
    ties, and spells out its own mask.
    """
    m = len(blocks)
    own_bits = ops.constant(1 << np.arange(m * m, dtype=np.int64)[::-1].reshape(m, m, 1))
    highest = -ops.smallest(-blocks.reshape([m * m, -1]), 0)[0].astype("float64")
    # Dividing by a power of two rounds nothing. The tiny term stands in for a block of zeros.
    highest += ops.constant(np.array([1e-300]))
    unit = (highest.view("int64") & ops.constant(np.array([_EXPONENT_BITS]))).view("float64")
    totals: dict[tuple[int, ...], Array] = {(0,) * m: 0}
    for row in range(m):
        scores = (blocks[row].astype("float64") / unit * 2.0**_SCORE_BITS).astype("int64")
        keys = scores * (1 << m * m) + own_bits[row]
        previous = totals
        totals = {}
        for columns in combinations(range(m), n):
            gain = reduce(add, (keys[column] for column in columns))
            for counts, total in previous.items():
                state = tuple(count + (column in columns) for column, count in enumerate(counts))
                # No column may have more than N, and the rows that are left must be able to fill each one.
                if max(state) <= n <= min(state) + m - 1 - row:
                    best = gain + total
                    if state in totals:
                        best = ops.xp.maximum(totals[state], best)
                    totals[state] = best
    return (totals[(n,) * m].astype("int32") & own_bits.astype("int32")) > 0
