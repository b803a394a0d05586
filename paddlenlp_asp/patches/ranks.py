"""Passing small Python values and errors between ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import paddle
from paddle import distributed

from ..errors import ASPError

Value = TypeVar("Value")


def all_gather_objects(value: Value, group: Any = None) -> list[Value]:
    """Each rank's `value`, in the order of `group`, or of all ranks. Every one of them must ask."""
    if distributed.get_world_size() == 1:
        return [value]
    gathered: list[Value] = []
    distributed.all_gather_object(gathered, value, group)
    return gathered


@contextmanager
def fail_together(group: Any = None) -> Iterator[None]:
    """If the block raises on one rank it raises on all, and none is left waiting. It ends in a barrier."""
    try:
        yield
    except Exception as error:
        kind = next(
            (kind for kind in (ASPError, OSError, MemoryError) if isinstance(error, kind)), RuntimeError
        )
        _failures((kind, f"On rank {distributed.get_rank()}: {error}"), group)
        raise
    for theirs, message in _failures(None, group):
        raise theirs(message)


def _failures(own: tuple[type[Exception], str] | None, group: Any) -> list[tuple[type[Exception], str]]:
    if distributed.get_world_size() == 1:
        return []
    count = paddle.full([1], own is not None, "int32")
    distributed.all_reduce(count, group=group)
    return list(filter(None, all_gather_objects(own, group))) if count.item() else []
