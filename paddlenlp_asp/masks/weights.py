"""Masks of full weights, computed one tile at a time so that memory stays bounded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ..errors import ASPError
from .algorithms import Importance, choose
from .arrays import Array, NumpyOps, PaddleOps, is_tensor, operands, widen
from .pattern import Pattern


def create_mask(weight: Array, pattern: str = "2:4", mask_algo: str = "mask_1d") -> Array:
    """Return a boolean mask that keeps (True) the N largest magnitudes of every M.

    Groups run along the reduction axis: axis 0 of a Linear weight `[in, out]`, axis 1 of a convolution
    weight `[out, in, ...]`. The lower index wins a tie. A NumPy array gives an array, and a Paddle
    tensor gives a tensor on the same device. A uint16 array is read as bfloat16, as Paddle writes it.
    """
    values = _as_array(weight)
    mask = magnitude_mask(values, Pattern.parse(pattern, mask_algo), _reduction_axis(values))
    if is_tensor(weight) and weight.is_dist():
        from paddle.distributed.auto_parallel.api import dtensor_from_local

        return dtensor_from_local(mask, weight.process_mesh, weight.placements)
    return mask


def check_sparsity(weight: Array, pattern: str = "2:4", mask_algo: str = "mask_1d") -> bool:
    """Return whether every group of M has at most N non-zero values, along both axes for 2-D masks.

    A weight whose size M does not divide cannot have the pattern, and gives False.
    """
    weight = _as_array(weight)
    return has_pattern(weight, Pattern.parse(pattern, mask_algo), _reduction_axis(weight))


def magnitude_mask(weight: Array, pattern: Pattern, axis: int, spread: bool = False) -> Array:
    def magnitudes(values: Array, ops: NumpyOps) -> Array:
        scores = abs(values)
        if not ops.finite(scores):
            raise ASPError("The weight holds NaN or infinite values.")
        return scores

    return _mask(weight, pattern, axis, magnitudes, spread)


def unchecked_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return `magnitude_mask` without its check for NaN, which would make the host wait for a GPU."""
    return _mask(weight, pattern, axis, lambda values, _: abs(values), spread=True)


def recovered_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return the mask of a weight that has the pattern already.

    Every non-zero value is kept. Where that leaves room, -0.0 goes before 0.0: it is how a checkpoint
    tells a kept weight that happens to be zero from a pruned one.
    """

    def presence(values: Array, ops: NumpyOps) -> Array:
        nonzero = ops.nonzero(values)
        return (ops.counter(nonzero) + ops.counter(nonzero | ops.negative(values))).astype("float32")

    # Only the greedy walk is sure to keep all of a block that has fewer than N in some row.
    walk = replace(pattern, algo="mask_2d_greedy") if pattern.transposable else pattern
    return _mask(weight, walk, axis, presence, spread=True)


def pruning_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return the mask that a sparse weight has already, or else the one that magnitude pruning gives.

    Ties among zeros are spread over the inputs. Otherwise a layer that starts as zeros would keep the same
    inputs for every output, and never see the others.
    """
    if has_pattern(weight, pattern, axis):
        return recovered_mask(weight, pattern, axis)
    return magnitude_mask(weight, pattern, axis, spread=True)


def has_pattern(weight: Array, pattern: Pattern, axis: int) -> bool:
    if pattern.shape_problem(weight.shape, axis):
        return False
    source, ops = operands(weight)
    for index in _tiles(source.shape, pattern.m, ops.tile_size):
        nonzero = ops.nonzero(_matrix(source[index], axis, ops))
        rows, columns = nonzero.shape
        groupings = [[rows // pattern.m, pattern.m, columns]]
        if pattern.transposable:
            groupings.append([-1, pattern.m, 1])
        if any(bool((ops.count(nonzero.reshape(shape), 1) > pattern.n).any()) for shape in groupings):
            return False
    return True


def first_bad_group(weight: np.ndarray, pattern: Pattern, axis: int) -> tuple[Any, ...]:
    """Return the index of a group with too many non-zero values, in a weight that lacks the pattern."""
    for along in (axis, 1 - axis) if pattern.transposable else (axis,):
        for start in range(0, weight.shape[along], pattern.m):
            group = slice(start, start + pattern.m)
            crowded = np.count_nonzero(widen(weight[(slice(None),) * along + (group,)]), along) > pattern.n
            if crowded.any():
                rest = [int(at) for at in np.unravel_index(crowded.argmax(), crowded.shape)]
                return (*rest[:along], group, *rest[along:])
    raise ValueError("The weight has the pattern.")


def is_finite(weight: Array) -> bool:
    return all(ops.finite(abs(values)) for values, ops in _chunks(weight))


def count_nonzero(weight: Array) -> Array:
    """Count the non-zero values. On a GPU the result is a tensor, so callers can add up before they wait."""
    return sum(ops.total(ops.nonzero(values)) for values, ops in _chunks(weight))


def _as_array(weight: Array) -> Array:
    """Return `weight` as an array or a tensor. A distributed tensor gives this rank's shard."""
    if not is_tensor(weight):
        return np.asarray(weight)
    if not weight.is_dist():
        return weight
    from paddle.distributed import get_rank
    from paddle.distributed.auto_parallel.api import dtensor_to_local

    if get_rank() not in weight.process_mesh.process_ids:
        raise ASPError("This rank holds no shard of the distributed tensor.")
    return dtensor_to_local(weight, weight.process_mesh, weight.placements)


def _reduction_axis(weight: Array) -> int:
    return 1 if weight.ndim > 2 else 0


def _mask(weight: Array, pattern: Pattern, axis: int, score: Importance, spread: bool) -> Array:
    if reason := pattern.shape_problem(weight.shape, axis):
        raise ASPError(f"A weight of shape {list(weight.shape)} cannot be {pattern}: {reason}.")
    source, ops = operands(weight)
    mask = ops.empty_mask(source)

    def fill(index: tuple[Any, ...]) -> None:
        tile = source[index]
        kept = choose(_matrix(tile, axis, ops), score, pattern, ops, spread)
        mask[index] = ops.permute(kept, [1, 0]) if axis else kept.reshape(tile.shape)

    ops.for_each(fill, list(_tiles(source.shape, pattern.m, ops.tile_size)))
    if is_tensor(weight) and not is_tensor(mask):
        return PaddleOps(weight.place).constant(mask)
    return mask


def _matrix(tile: Array, axis: int, ops: NumpyOps) -> Array:
    """Return a tile as `[inputs, outputs]` in full precision."""
    values = ops.widen(tile)
    return ops.permute(values, [1, 0]) if axis else values.reshape([values.shape[0], -1])


def _tiles(shape: Sequence[int], m: int, size: int) -> Iterator[tuple[Any, ...]]:
    """Yield the indices of tiles of about `size` values that cut no group, for each kernel position."""
    if 0 in shape:
        return
    width = min(shape[1], max(size // m // m, 1) * m) if len(shape) > 1 else 1
    steps = (max(size // width // m, 1) * m, width)
    spans = [
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(shape, steps, strict=False)
    ]
    yield from product(*spans, *(range(length) for length in shape[2:]))


def _chunks(weight: Array) -> Iterator[tuple[Array, NumpyOps]]:
    source, ops = operands(weight)
    flat = source.reshape([-1])
    for start in range(0, flat.shape[0], ops.tile_size):
        yield ops.widen(flat[start : start + ops.tile_size]), ops
