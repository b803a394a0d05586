"""Merging the shards of one tensor on one rank's host, within a budget of device memory."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import distributed
from paddle.distributed.communication.group import Group
from paddlenlp.transformers.conversion_utils import get_tensor_parallel_merge_func

from ...masks.arrays import Array, host_dtype, to_host
from ...runtime.ranks import fail_together
from ...runtime.tensors import flat_view, on_current_device, size_of, snapshot

Action = Callable[[list[Array]], Array]
"""PaddleNLP's word for a function that makes the full tensor of its tensor-parallel shards."""

_STOCK_ACTION = get_tensor_parallel_merge_func(1, 0).__code__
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
    local: paddle.Tensor, action: Action, group: Group, dst: int, budget: int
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
    groups: list[Group],
    budget: int,
) -> np.ndarray | None:
    """Join `shards` into tensors of `shape`, and those by `action`, on the host of the global rank `dst`.

    All ranks of the grid that `groups` span must call it, and all but `dst` get None. `own` is this rank's
    shard, if it has one, and `dst` must have one. A device stages at most `budget` bytes.
    """
    merged = None
    with fail_together(*groups):
        if distributed.get_rank() == dst:
            merged = _HostBuffer(own, shape, shards[-1].tp_shard + 1, action)
    if own is not None:
        # Across two groups, a rank sends in the group of all ranks.
        group = groups[0] if len(groups) == 1 else None
        _stream(flat_view(own.detach().contiguous()), shards, merged, dst, group, budget)
    with fail_together(*groups):
        return merged.result() if merged else None


def on_tensors(action: Action | None) -> Action | None:
    """Give `action` tensors and not arrays, as unified checkpoints do. It matters for work in bf16."""
    if action is None or _concatenation_of(action):
        return action
    return lambda tp_shards: action(list(map(snapshot, tp_shards)))


def _concatenation_of(action: Action | None) -> tuple[int, int] | None:
    """If `action` only concatenates, return the axis and how many weights are fused along it."""
    options = {}
    if isinstance(action, functools.partial) and not action.args:
        options = action.keywords
        action = action.func
    is_stock = getattr(action, "__code__", None) is _STOCK_ACTION
    if not is_stock or options.get("transpose") or options.get("is_old_qkv"):
        return None
    axis = -1 if options.get("is_column", True) else 0
    if options.get("is_naive_2fuse"):
        return axis, 2
    if options.get("is_naive_3fuse"):
        return axis, 3
    return axis, 1


class _HostBuffer:
    """The destination's buffer. It is `[rows, tp_shards, width]`, for shards of `[rows, width]`.

    If the action only concatenates, the rows are those in which the shards alternate, so the buffer is the
    merged tensor itself. For any other action there is one row, and the action runs on the stacked shards.
    """

    def __init__(
        self, like: paddle.Tensor, shape: Sequence[int], tp_shards: int, action: Action | None
    ) -> None:
        self._shape = list(shape)
        self._action = action
        rows = 1
        concatenation = _concatenation_of(action)
        if concatenation and shape and math.prod(shape):
            axis, fused = concatenation
            if shape[axis] % fused == 0:
                rows = math.prod(shape[:axis]) * fused
                self._shape[axis] *= tp_shards
                self._action = None
        try:
            self._array = np.empty((rows, tp_shards, math.prod(shape) // rows), host_dtype(like))
        except MemoryError:
            size = tp_shards * math.prod(shape) * like.element_size() / 2**20
            raise MemoryError(f"The host does not have {size:,.1f} MB free to merge a tensor.") from None

    def write(self, tp_shard: int, begin: int, values: np.ndarray) -> None:
        """Put flat `values` at `begin` of a shard: the end of a row, full rows, then the start of one."""
        target = self._array[:, tp_shard]
        width = target.shape[1]
        while values.size:
            row, column = divmod(begin, width)
            columns = min(width - column, values.size)
            rows = values.size // width if columns == width else 1
            count = rows * columns
            target[row : row + rows, column : column + columns] = values[:count].reshape(rows, columns)
            begin += count
            values = values[count:]

    def result(self) -> np.ndarray:
        if self._action is None:
            return self._array.reshape(self._shape)
        return to_host(self._action([tp_shard.reshape(self._shape) for tp_shard in self._array[0]]))


def _stream(
    source: paddle.Tensor,
    shards: list[FlatShard],
    merged: _HostBuffer | None,
    dst: int,
    group: Group | None,
    budget: int,
) -> None:
    """Move each shard to `dst` chunk by chunk. A sender stages nothing, unless its shard is offloaded."""
    rank = distributed.get_rank()
    # A chunk is within the budget. For small models, it is also a fraction of the tensor.
    fraction = max(max(shard.size for shard in shards) // _FEWEST_CHUNKS, _SMALL_CHUNK)
    chunk_size = max(min(budget // source.element_size() // len(shards), fraction), 1)
    if merged:
        largest = max((shard.size for shard in shards if shard.rank != rank), default=0)
        staging = paddle.empty([min(chunk_size, largest)], source.dtype)
    for shard in shards:
        for offset in range(0, shard.size, chunk_size):
            count = min(chunk_size, shard.size - offset)
            if shard.rank == rank:
                chunk = flat_view(source, offset, count)
            elif merged:
                chunk = flat_view(staging, 0, count)
                distributed.recv(chunk, shard.rank, group)
            if merged:
                merged.write(shard.tp_shard, shard.begin + offset, to_host(chunk))
            elif shard.rank == rank:
                distributed.send(on_current_device(chunk), dst, group)
