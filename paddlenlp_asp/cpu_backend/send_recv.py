"""Sends and receives, as a pipeline needs them.

Gloo tags each message with a count of the group's operations, which only two ranks can keep in step, so each
pair of ranks talks in a group of its own. Its sends block, so a batch runs in an order that all ranks share.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle

from ..runtime.patching import patch
from .collectives import Done, Gloo, chunk_of
from .subgroups import pair_with

_batches: dict[Any, list[tuple[tuple[int, int], Callable[[], None]]]] = {}


def install() -> None:
    for name in ("send", "recv"):
        full, chunked = _operations(getattr(Gloo, name), sending=name == "send")
        for suffix in ("", "_on_calc_stream"):
            patch(Gloo, f"{name}{suffix}", full)
            patch(Gloo, f"{name}_partial{suffix}", chunked)
    patch(Gloo, "_start_coalescing", _start_batch)
    patch(Gloo, "_end_coalescing", _run_batch)


def _operations(original: Callable[..., Any], sending: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def transfer(group: Any, tensor: paddle.Tensor, peer: int) -> None:
        original(pair_with(group, peer), tensor, int(peer > group.rank()), True)

    def full(group: Any, tensor: paddle.Tensor, peer: int, sync_op: bool = True) -> Done:
        work = partial(transfer, group, tensor.contiguous() if sending else tensor, peer)
        if group in _batches:
            _batches[group].append(((group.rank(), peer) if sending else (peer, group.rank()), work))
        else:
            work()
        return Done()

    def chunked(group: Any, tensor: Any, peer: int, count: int, index: int, sync_op: bool = True) -> Done:
        return full(group, chunk_of(tensor.contiguous(), count, index), peer)

    return full, chunked


def _start_batch(group: Any) -> None:
    _batches[group] = []


def _run_batch(group: Any, tasks: Any = None) -> None:
    for _, work in sorted(_batches.pop(group), key=lambda entry: entry[0]):
        work()
