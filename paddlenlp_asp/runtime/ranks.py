"""Passing small Python values and errors between ranks."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import paddle
from paddle import distributed
from paddle.base import core
from paddle.distributed.communication.group import Group

from ..errors import ASPError
from ..masks.arrays import is_tensor, to_host

Value = TypeVar("Value")
_PASSED_ON = (ASPError, OSError, MemoryError)
_waits = itertools.count()


def rank_and_count() -> tuple[int, int]:
    """Return this rank and the number of ranks. Until they have joined a group, each is on its own."""
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def all_gather_objects(value: Value, group: Group | None = None) -> list[Value]:
    """Return each rank's `value`, in the order of `group` or of all ranks. It is collective."""
    if rank_and_count()[1] == 1:
        return [value]
    gathered: list[Value] = []
    distributed.all_gather_object(gathered, value, group)
    return gathered


def from_first_rank(value: Value) -> Value:
    """Return the first rank's `value`. It is collective."""
    values = [value]
    if rank_and_count()[1] > 1:
        distributed.broadcast_object_list(values, 0)
    return values[0]


def wait_for_first_rank(value: Value) -> Value:
    """Return the first rank's `value`, however late that rank comes. A collective would give up on it."""
    rank, ranks = rank_and_count()
    key = f"paddlenlp_asp/{next(_waits)}"
    while ranks > 1 and not core.create_or_get_global_tcp_store().add(key, int(rank == 0)):
        time.sleep(0.1)
    return from_first_rank(value)


def count_over_ranks(*counts: int | paddle.Tensor) -> list[int]:
    """Add up integers or integer tensors over all ranks, with one collective and one copy to the host."""
    if distributed.get_world_size() == 1:
        return list(map(int, counts))
    tensors = [count if is_tensor(count) else paddle.full([], int(count), "int64") for count in counts]
    totals = paddle.stack([tensor.astype("int64") for tensor in tensors])
    distributed.all_reduce(totals)
    return to_host(totals).tolist()


@contextmanager
def fail_together(group: Group | None = None, *others: Group | None) -> Iterator[None]:
    """Raise on all ranks if the block raises on one, so that none is left waiting. It ends in a barrier.

    With several groups, the error spreads along the last one, and from each of its ranks along the others.
    """
    inner = fail_together(*others) if others else nullcontext()
    try:
        with inner:
            yield
    except Exception as error:
        kind = next((kind for kind in _PASSED_ON if isinstance(error, kind)), RuntimeError)
        _first_failure(kind(f"On rank {distributed.get_rank()}: {error}"), group)
        raise
    failure = _first_failure(None, group)
    if failure:
        raise failure


def _first_failure(own: Exception | None, group: Group | None) -> Exception | None:
    """Return the error of the first rank that has one. Where none has, it costs one all-reduce."""
    # Paddle gives a group of one rank the size -1.
    if distributed.get_world_size(group) < 2 or not distributed.is_initialized():
        return None
    count = paddle.full([1], own is not None, "int32")
    distributed.all_reduce(count, group=group)
    if not count.item():
        return None
    return next(filter(None, all_gather_objects(own, group)))
