"""Merging the shards of a tensor on one rank's host, within a budget of device memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import distributed

from ...masks.arrays import host_dtype, to_host
from ...runtime.ranks import fail_together
from ...runtime.tensors import flat_view, on_current_device, size_of
from .tensor_parallel import Action, concatenation_of

_FEWEST_CHUNKS = 8
_SMALL_CHUNK = 1 << 14


@dataclass(frozen=True)
class FlatShard:
    """The global `rank` holds `size` elements from `begin` of the flattened tensor-parallel `tp_shard`."""

    rank: int
    tp_shard: int
    begin: int
    size: int


def merge_tensor(
    local: paddle.Tensor, action: Action, group: Any, dst: int, budget: int
) -> np.ndarray | None:
    """Return the array that `action` makes of all ranks' tensors on rank `dst`, and None on the others."""
    shards = [FlatShard(rank, tp_shard, 0, size_of(local)) for tp_shard, rank in enumerate(group.ranks)]
    return merge_shards(local, local.shape, shards, action, group.ranks[dst], [group], budget)


def merge_shards(
    own: paddle.Tensor | None,
    shape: Sequence[int],
    shards: list[FlatShard],
    action: Action | None,
    dst: int,
    groups: list[Any],
    budget: int,
) -> np.ndarray | None:
    """Join `shards` into tensors of `shape`, and those by `action`, on the host of the global rank `dst`.

    All ranks of the grid that `groups` span must call it, and all but `dst` get None. `own` is this rank's
    shard, if it has one, and `dst` must have one. A device stages at most `budget` bytes.
    """
    source = None if own is None else flat_view(own.detach().contiguous())
    merged = None
    with fail_together(*groups):
        if distributed.get_rank() == dst:
            merged = _Merged(source, shape, shards[-1].tp_shard + 1, action)
    if source is not None:
        chunk_size = _chunk_size(shards, budget // source.element_size())
        _stream(source, shards, merged, dst, groups[0] if len(groups) == 1 else None, chunk_size)
    with fail_together(*groups):
        return None if merged is None else merged.result()


class _Merged:
    """The destination's buffer. It is `[rows, tp_shards, width]`, for shards of `[rows, width]`.

    For a concatenation, that is the merged tensor itself. Any other action runs on the stacked shards.
    """

    def __init__(self, like: Any, shape: Sequence[int], tp_shards: int, action: Action | None) -> None:
        layout = (1, tuple(shape)) if action is None else _concatenated(action, shape, tp_shards)
        self._action = None if layout else action
        rows, merged_shape = layout or (1, (tp_shards, *shape))
        self._array = _host_buffer(merged_shape, like)
        self._by_tp_shard = self._array.reshape(rows, tp_shards, math.prod(shape) // rows)

    def write(self, tp_shard: int, begin: int, values: np.ndarray) -> None:
        """Put flat `values` at `begin` of a shard: the end of a row, full rows, then the start of one."""
        target = self._by_tp_shard[:, tp_shard]
        width = target.shape[1]
        while values.size:
            row, column = divmod(begin, width)
            columns = min(width - column, values.size)
            rows = values.size // width if columns == width else 1
            count = rows * columns
            target[row : row + rows, column : column + columns] = values[:count].reshape(rows, columns)
            begin, values = begin + count, values[count:]

    def result(self) -> np.ndarray:
        return to_host(self._action(list(self._array))) if self._action else self._array


def _concatenated(action: Action, shape: Sequence[int], tp_shards: int) -> tuple[int, tuple[int, ...]] | None:
    """If `action` only concatenates, return the rows in which the shards alternate and the merged shape."""
    concatenation = concatenation_of(action)
    if not concatenation or not math.prod(shape) or not shape:
        return None
    axis, fused = concatenation
    axis %= len(shape)
    if shape[axis] % fused:
        return None
    merged_shape = tuple(size * tp_shards if at == axis else size for at, size in enumerate(shape))
    return math.prod(shape[:axis]) * fused, merged_shape


def _chunk_size(shards: list[FlatShard], budget: int) -> int:
    """Return a number of elements within `budget`. For small models, it is also a fraction of the tensor."""
    fraction = max(max(shard.size for shard in shards) // _FEWEST_CHUNKS, _SMALL_CHUNK)
    return max(min(budget // len(shards), fraction), 1)


def _stream(
    source: paddle.Tensor,
    shards: list[FlatShard],
    merged: _Merged | None,
    dst: int,
    group: Any,
    chunk_size: int,
) -> None:
    """Move each shard to `dst` chunk by chunk. A sender stages nothing, unless its shard is offloaded."""
    rank = distributed.get_rank()
    if merged is not None:
        received = [shard.size for shard in shards if shard.rank != rank]
        staging = paddle.empty([min(chunk_size, max(received, default=0))], source.dtype)
    for shard in shards:
        for offset in range(0, shard.size, chunk_size):
            count = min(chunk_size, shard.size - offset)
            if merged is None:
                if shard.rank == rank:
                    distributed.send(on_current_device(flat_view(source, offset, count)), dst, group)
                continue
            if shard.rank == rank:
                chunk = flat_view(source, offset, count)
            else:
                chunk = flat_view(staging, 0, count)
                distributed.recv(chunk, shard.rank, group)
            merged.write(shard.tp_shard, shard.begin + offset, to_host(chunk))


def _host_buffer(shape: tuple[int, ...], like: paddle.Tensor) -> np.ndarray:
    try:
        return np.empty(shape, host_dtype(like))
    except MemoryError:
        size = math.prod(shape) * like.element_size() / 2**20
        raise MemoryError(f"The host does not have {size:,.1f} MB free to merge a tensor.") from None
