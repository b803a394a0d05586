"""Passing small Python values between ranks."""

from typing import Any, TypeVar

from paddle import distributed

Value = TypeVar("Value")


def from_all_ranks(value: Value, group: Any = None) -> list[Value]:
    """Each rank's `value`, in the order of `group`, or of all ranks. Every one of them must ask."""
    if distributed.get_world_size() == 1:
        return [value]
    gathered: list[Value] = []
    distributed.all_gather_object(gathered, value, group)
    return gathered
