"""Masks of full weights, computed one tile at a time so that memory stays bounded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from ..errors import ASPError
from .algorithms import Importance, choose
from .arrays import Array, Index, NumpyOps, PaddleOps, is_tensor, operands, widen
from .pattern import Pattern


def create_mask(weight: Array, pattern: str = "2:4", mask_algo: str = "mask_1d") -> Array:
    """Return a boolean mask that keeps the N largest magnitudes of every M.

    Groups run along the reduction axis: axis 0 of a Linear weight `[in, out]`, axis 1 of a convolution
    weight `[out, in, ...]`. The lower index wins a tie.

    Args:
        weight: A NumPy array or a Paddle tensor. A uint16 array is read as bfloat16, as Paddle writes it.
        pattern: N and M, such as "2:4".
        mask_algo: "mask_1d", or for a mask that is N:M along both axes, "mask_2d_greedy" or "mask_2d_best".

    Returns:
        A mask of the weight's shape that is True for each kept value. It is an array for an array, and for a
        tensor it is a tensor on the same device, with the same placements.

    Raises:
        ASPError: If the weight's shape cannot have the pattern, or it holds NaN or infinite values.
    """
    values = _local_values(weight)
    mask = magnitude_mask(values, Pattern.parse(pattern, mask_algo), _reduction_axis(values))
    if is_tensor(weight) and weight.is_dist():
        from paddle.distributed.auto_parallel.api import dtensor_from_local

        return dtensor_from_local(mask, weight.process_mesh, weight.placements)
    return mask


def check_sparsity(weight: Array, pattern: str = "2:4", mask_algo: str = "mask_1d") -> bool:
    """Return whether a weight has an N:M pattern.

    Args:
        weight: A NumPy array or a Paddle tensor, as for `create_mask`. Of a distributed tensor, this rank's
            shard is checked.
        pattern: N and M, such as "2:4".
        mask_algo: "mask_1d" checks the reduction axis. "mask_2d_greedy" and "mask_2d_best" check both axes.

    Returns:
        Whether every group of M has at most N non-zero values. It is False if M does not divide the size.
    """
    values = _local_values(weight)
    return has_pattern(values, Pattern.parse(pattern, mask_algo), _reduction_axis(values))


def magnitude_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return the mask of the largest magnitudes along `axis`. Raise if a value is NaN or infinite."""
    return _mask(weight, pattern, axis, _checked_magnitudes, spread=False)


def unchecked_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return the mask of the largest magnitudes, with ties among zeros spread as in `pruning_mask`.

    It does not check for NaN, which would make the host wait for a GPU.
    """
    return _mask(weight, pattern, axis, lambda values, _: abs(values))


def recovered_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return the mask of a weight that has the pattern already.

    Every non-zero value is kept. Where that leaves room, -0.0 goes before 0.0: it is how a checkpoint
    tells a kept weight that happens to be zero from a pruned one.
    """
    if pattern.transposable:
        # Only the greedy walk is sure to keep all of a block that has fewer than N in some row.
        pattern = replace(pattern, algo="mask_2d_greedy")
    return _mask(weight, pattern, axis, _presence)


def pruning_mask(weight: Array, pattern: Pattern, axis: int) -> Array:
    """Return the mask that a sparse weight has already, or else the one that magnitude pruning gives.

    Ties among zeros are spread over the inputs. Otherwise a layer that starts as zeros would keep the same
    inputs for every output, and never see the others.
    """
    if has_pattern(weight, pattern, axis):
        return recovered_mask(weight, pattern, axis)
    return _mask(weight, pattern, axis, _checked_magnitudes)


def has_pattern(weight: Array, pattern: Pattern, axis: int) -> bool:
    """Return whether no group has more than N non-zero values, given the weight's reduction axis."""
    if pattern.shape_problem(weight.shape, axis):
        return False
    source, ops = operands(weight)
    for index in _tiles(source.shape, pattern.m, ops.tile_size):
        nonzero = ops.nonzero(_matrix(source[index], axis, ops))
        # In each of these shapes, the groups run along axis 1.
        shapes = [[-1, pattern.m, nonzero.shape[1]]]
        if pattern.transposable:
            shapes.append([-1, pattern.m, 1])
        for shape in shapes:
            if (ops.count(nonzero.reshape(shape), 1) > pattern.n).any():
                return False
    return True


def first_bad_group(weight: np.ndarray, pattern: Pattern, axis: int) -> Index:
    """Return the index of a group with too many non-zero values, in a weight that lacks the pattern."""
    # The second axis is reached only under a transposable pattern.
    for along in (axis, 1 - axis):
        for start in range(0, weight.shape[along], pattern.m):
            group = slice(start, start + pattern.m)
            counts = np.count_nonzero(widen(np.moveaxis(weight, along, 0)[group]), 0)
            crowded = np.argwhere(counts > pattern.n)
            if len(crowded):
                index = crowded[0].tolist()
                index.insert(along, group)
                return tuple(index)
    raise ValueError("The weight has the pattern.")


def is_finite(weight: Array) -> bool:
    """Return whether no value is NaN or infinite."""
    return all(ops.xp.isfinite(values).all() for values, ops in _chunks(weight))


def count_nonzero(weight: Array) -> Array:
    """Count the non-zero values. On a GPU the result is a tensor, so callers can add up before they wait."""
    return sum(ops.total(ops.nonzero(values)) for values, ops in _chunks(weight))


def _local_values(weight: Array) -> Array:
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


def _checked_magnitudes(values: Array, ops: NumpyOps) -> Array:
    magnitudes = abs(values)
    if not ops.xp.isfinite(magnitudes).all():
        raise ASPError("The weight holds NaN or infinite values.")
    return magnitudes


def _presence(values: Array, ops: NumpyOps) -> Array:
    """Score 2 for a non-zero value, 1 for -0.0 and 0 for 0.0."""
    nonzero = ops.nonzero(values)
    return (ops.counter(nonzero) + ops.counter(nonzero | ops.negative(values))).astype("float32")


def _mask(weight: Array, pattern: Pattern, axis: int, score: Importance, spread: bool = True) -> Array:
    """Apply `choose` to each tile of a weight."""
    problem = pattern.shape_problem(weight.shape, axis)
    if problem:
        raise ASPError(f"A weight of shape {list(weight.shape)} cannot be {pattern}: {problem}.")
    source, ops = operands(weight)
    mask = ops.xp.zeros_like(source, dtype="bool")

    def fill(index: Index) -> None:
        tile = source[index]
        keep = choose(_matrix(tile, axis, ops), score, pattern, ops, spread)
        if axis:
            mask[index] = ops.permute(keep, [1, 0])
        else:
            mask[index] = keep.reshape(tile.shape)

    ops.for_each(fill, _tiles(source.shape, pattern.m, ops.tile_size))
    if is_tensor(weight) and not is_tensor(mask):
        return PaddleOps(weight.place).constant(mask)
    return mask


def _matrix(tile: Array, axis: int, ops: NumpyOps) -> Array:
    """Return a tile as `[inputs, outputs]` in full precision."""
    values = ops.widen(tile)
    if axis:
        return ops.permute(values, [1, 0])
    return values.reshape([len(values), -1])


def _tiles(shape: Sequence[int], m: int, size: int) -> list[Index]:
    """Return the indices of tiles of about `size` values that cut no group, for each kernel position."""
    if 0 in shape:
        return []
    width = 1
    if len(shape) > 1:
        width = min(shape[1], max(size // m // m, 1) * m)
    height = max(size // width // m, 1) * m
    spans = []
    for length, step in zip(shape, (height, width), strict=False):
        spans.append([slice(start, start + step) for start in range(0, length, step)])
    return list(product(*spans, *map(range, shape[2:])))


def _chunks(weight: Array) -> Iterator[tuple[Array, NumpyOps]]:
    """Yield the values in flat runs of a tile's size, in full precision, with the operations for them."""
    source, ops = operands(weight)
    flat = source.reshape([-1])
    for start in range(0, len(flat), ops.tile_size):
        yield ops.widen(flat[start : start + ops.tile_size]), ops
