"""Passing small Python values and errors between ranks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import paddle
from paddle import distributed

from ..errors import ASPError
from ..masks.arrays import is_tensor, to_host

Value = TypeVar("Value")
_PASSED_ON = (ASPError, OSError, MemoryError)


def all_gather_objects(value: Value, group: Any = None) -> list[Value]:
    """Return each rank's `value`, in the order of `group` or of all ranks. It is collective."""
    if distributed.get_world_size() == 1:
        return [value]
    gathered: list[Value] = []
    distributed.all_gather_object(gathered, value, group)
    return gathered


def count_over_ranks(*counts: Any) -> list[int]:
    """Add up integers or integer tensors over all ranks, with one collective and one copy to the host."""
    if distributed.get_world_size() == 1:
        return list(map(int, counts))
    totals = paddle.stack(
        [
            count.astype("int64") if is_tensor(count) else paddle.full([], int(count), "int64")
            for count in counts
        ]
    )
    distributed.all_reduce(totals)
    return to_host(totals).tolist()


def sum_over_ranks(*values: float) -> list[Any]:
    """Return the sum of each value over all ranks. It is collective."""
    return [sum(of_ranks) for of_ranks in zip(*all_gather_objects(values), strict=True)]


@contextmanager
def fail_together(group: Any = None, *others: Any) -> Iterator[None]:
    """Raise on all ranks if the block raises on one, so that none is left waiting. It ends in a barrier.

    With several groups, the error spreads along the last one, and from each of its ranks along the others.
    """
    try:
        with fail_together(*others) if others else nullcontext():
            yield
    except Exception as error:
        kind = next((kind for kind in _PASSED_ON if isinstance(error, kind)), RuntimeError)
        _failures((kind, f"On rank {distributed.get_rank()}: {error}"), group)
        raise
    if failures := _failures(None, group):
        their_kind, message = failures[0]
        raise their_kind(message)


def _failures(own: tuple[type[Exception], str] | None, group: Any) -> list[tuple[type[Exception], str]]:
    if distributed.get_world_size(group) < 2:  # Paddle gives a group of one rank the size -1.
        return []
    count = paddle.full([1], own is not None, "int32")
    distributed.all_reduce(count, group=group)
    return list(filter(None, all_gather_objects(own, group))) if count.item() else []
