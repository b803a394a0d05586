"""Sends and receives, as a pipeline needs them.

Gloo tags each message with a count of the group's operations, which only two ranks can keep in step, so each
pair of ranks talks in a group of its own. Its sends block, so a batch runs in an order that all ranks share.
"""

from collections.abc import Callable
from operator import itemgetter

import paddle
from paddle.base.core import ProcessGroupGloo as Gloo

from ..runtime.patching import patch
from .collectives import Done, chunk_of
from .subgroups import pair_with

_batches: dict[Gloo, list[tuple[tuple[int, int], Callable[[], None]]]] = {}
"""The transfers that wait in each group's open batch, each with its sender and receiver."""


def install() -> None:
    """Add the sends, the receives and their batches to gloo's process groups."""
    _install_transfer("send")
    _install_transfer("recv")
    patch(Gloo, "_start_coalescing", _start_batch)
    patch(Gloo, "_end_coalescing", _run_batch)


def _install_transfer(name: str) -> None:
    original = getattr(Gloo, name)

    def full(group: Gloo, tensor: paddle.Tensor, peer: int, sync_op: bool = True) -> Done:
        if name == "send":
            tensor = tensor.contiguous()
            route = group.rank(), peer
        else:
            route = peer, group.rank()

        def transfer() -> None:
            original(pair_with(group, peer), tensor, int(peer > group.rank()), True)

        if group in _batches:
            _batches[group].append((route, transfer))
        else:
            transfer()
        return Done()

    def chunked(
        group: Gloo, tensor: paddle.Tensor, peer: int, count: int, index: int, sync_op: bool = True
    ) -> Done:
        return full(group, chunk_of(tensor.contiguous(), count, index), peer)

    for suffix in ("", "_on_calc_stream"):
        patch(Gloo, f"{name}{suffix}", full)
        patch(Gloo, f"{name}_partial{suffix}", chunked)


def _start_batch(group: Gloo) -> None:
    _batches[group] = []


def _run_batch(group: Gloo, tasks: object = None) -> None:
    for _, transfer in sorted(_batches.pop(group), key=itemgetter(0)):
        transfer()
