"""Merging a tensor-parallel tensor on one rank's host, within a budget of device memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import distributed

from ..masks.arrays import host_dtype, to_host
from ..upstream.merge_paths import concatenation_of
from ..upstream.ranks import fail_together
from ..upstream.tensors import flat_view, size_of

Action = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class _Plan:
    """Each rank's tensor is `[rows, width]`, and the merged one `[rows, ranks, width]`, read as `shape`."""

    rows: int
    width: int
    shape: tuple[int, ...]


def merge_tensor(
    tensor: paddle.Tensor, action: Action, group: Any, dst: int, budget: int
) -> np.ndarray | None:
    """What `action` makes of all ranks' tensors, on rank `dst` of `group`; None on the others.

    Senders stage nothing. The destination stages at most `budget` bytes, for all senders together.
    """
    source = flat_view(tensor.detach().contiguous())
    plan = _streaming_plan(action, tensor.shape, group.nranks)
    stacked = _Plan(1, size_of(tensor), (group.nranks, *tensor.shape))
    most = max(budget // group.nranks // tensor.element_size(), 1)
    merged = _stream(source, plan or stacked, group, dst, most)
    if plan:
        return merged
    # Any other layout: the pieces reach the host the same way, and the action joins them there.
    with fail_together(group):
        return None if merged is None else to_host(action(list(merged)))


def _streaming_plan(action: Action, shape: list[int], ranks: int) -> _Plan | None:
    concatenation = concatenation_of(action)
    if not concatenation or not math.prod(shape) or not shape:
        return None
    axis, fused = concatenation
    axis %= len(shape)
    if shape[axis] % fused:
        return None
    rows = math.prod(shape[:axis]) * fused
    merged = tuple(size * ranks if at == axis else size for at, size in enumerate(shape))
    return _Plan(rows, math.prod(shape) // rows, merged)


def _stream(source: paddle.Tensor, plan: _Plan, group: Any, dst: int, most: int) -> np.ndarray | None:
    with fail_together(group):
        if group.rank == dst:
            merged = _host_buffer(plan.shape, source)
            staging = paddle.empty([min(most, size_of(source))], source.dtype)
    for rows, columns in _chunks(plan, most):
        count = (rows.stop - rows.start) * (columns.stop - columns.start)
        own = flat_view(source, rows.start * plan.width + columns.start, count)
        if group.rank != dst:
            distributed.send(own, group.ranks[dst], group)
            continue
        for rank in range(group.nranks):
            chunk = own if rank == dst else flat_view(staging, 0, count)
            if rank != dst:
                distributed.recv(chunk, group.ranks[rank], group)
            place = merged.reshape(plan.rows, group.nranks, plan.width)[rows, rank, columns]
            place[...] = to_host(chunk).reshape(place.shape)
    return merged if group.rank == dst else None


def _host_buffer(shape: tuple[int, ...], like: paddle.Tensor) -> np.ndarray:
    try:
        return np.empty(shape, host_dtype(like))
    except MemoryError:
        size = math.prod(shape) * like.element_size() / 2**20
        raise MemoryError(
            f"The host has no {size:,.0f} MB free to merge a tensor of {list(shape)}."
        ) from None


def _chunks(plan: _Plan, most: int) -> Iterator[tuple[slice, slice]]:
    """Runs of at most `most` elements that are contiguous in a rank's tensor: whole rows, or part of one."""
    step = max(most // max(plan.width, 1), 1)
    for row in range(0, plan.rows, step):
        for column in range(0, plan.width, most):
            yield slice(row, min(row + step, plan.rows)), slice(column, min(column + most, plan.width))
