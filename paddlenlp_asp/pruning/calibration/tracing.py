"""What one forward pass shows: which blocks feed each other, and which layers read the same input."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import paddle
from paddle import nn

from ...patches.layers import hooked
from ...patches.outputs import first_input, first_output
from ..selection import Candidate
from .batches import Batch
from .context import CalibrationContext

Group = list[Candidate]
"""Layers with the same input."""


@dataclass(frozen=True)
class Call:
    """The arguments that a block gets for one batch, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch: Batch

    def run(self, context: CalibrationContext, block: nn.Layer, hidden: paddle.Tensor) -> paddle.Tensor:
        return first_output(context.call(block, (hidden, *self.args), self.kwargs))


def trace(
    context: CalibrationContext, batch: Batch, linears: list[Candidate]
) -> tuple[list[list[nn.Layer]], list[Group]]:
    """Return the chains of blocks and the groups of `linears`, both in the order of their first use."""
    lists = [list(layer.children()) for layer in context.model.sublayers(True) if _is_list(layer)]
    watchers = [_ChainWatcher(blocks) for blocks in lists]
    reads: dict[int, list[int]] = defaultdict(list)
    serial, last = count(), (None, -1)

    def note_input(layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        nonlocal last
        if (tensor := first_input(args, kwargs)) is not last[0]:
            last = tensor, next(serial)
        reads[id(layer)].append(last[1])

    with ExitStack() as stack:
        stack.enter_context(hooked([linear.layers[0] for linear in linears], note_input))
        for watcher in watchers:
            stack.enter_context(hooked(watcher.blocks, watcher.note))
        context.run(batch)

    groups: dict[tuple[int, ...], Group] = defaultdict(list)
    for linear in sorted(linears, key=lambda linear: reads[id(linear.layers[0])] or [next(serial)]):
        # A layer that did not run, such as an expert, may yet run on another batch.
        groups[tuple(reads[id(linear.layers[0])] or [next(serial)])].append(linear)
    chains: list[list[nn.Layer]] = []
    for watcher in watchers:
        inside = {id(layer) for chain in chains for block in chain for layer in block.sublayers(True)}
        if watcher.is_chain and id(watcher.blocks[0]) not in inside:
            chains.append(watcher.blocks)
    return chains, list(groups.values())


def enter_chain(
    context: CalibrationContext, chain: list[nn.Layer], batches: list[Batch]
) -> tuple[list[paddle.Tensor], list[Call]]:
    """Return the hidden states and the other arguments that the first block gets, for each batch."""
    hidden: list[paddle.Tensor] = []
    calls: list[Call] = []

    def stop(_: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Equal attention masks would otherwise take more memory than the hidden states.
        repeats = calls and _equal((args[1:], kwargs), (calls[-1].args, calls[-1].kwargs))
        calls.append(Call(*((calls[-1].args, calls[-1].kwargs) if repeats else (args[1:], kwargs)), batch))
        hidden.append(args[0])
        raise _Reached

    handle = chain[0].register_forward_pre_hook(stop, with_kwargs=True)
    try:
        for batch in batches:
            with suppress(_Reached):
                context.run(batch)
    finally:
        handle.remove()
    return hidden, calls


def advance(
    context: CalibrationContext, block: nn.Layer, hidden: list[paddle.Tensor], calls: list[Call]
) -> None:
    """Replace each input of `block` with its output, one at a time so that they are never held twice."""
    for at, call in enumerate(calls):
        hidden[at] = call.run(context, block, hidden[at])


class _Reached(Exception):
    """Ends a forward pass at the first block."""


def _is_list(layer: nn.Layer) -> bool:
    return isinstance(layer, (nn.LayerList, nn.Sequential)) and len(layer) > 0


class _ChainWatcher:
    """Checks that each block runs once, on the output of the one before and the same other arguments."""

    def __init__(self, blocks: list[nn.Layer]) -> None:
        self.blocks = blocks
        self._called: list[nn.Layer] = []
        self._linked = True
        self._last: tuple[Any, Any] | None = None

    @property
    def is_chain(self) -> bool:
        return self._linked and list(map(id, self._called)) == list(map(id, self.blocks))

    def note(self, block: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        hidden, others = first_output(output), (args[1:], kwargs)
        self._linked &= bool(args) and _is_float(args[0]) and _is_float(hidden)
        if self._linked and self._last:
            self._linked = args[0] is self._last[0] and _equal(others, self._last[1])
        self._called.append(block)
        self._last = hidden, others


def _is_float(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_floating_point()


def _equal(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and _equal(list(first.values()), [second[key] for key in first])
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, paddle.Tensor):
        alike = first.shape == second.shape and first.dtype == second.dtype
        return alike and bool(paddle.equal_all(first.astype("float32"), second.astype("float32")))
    return isinstance(first, (int, float, str)) and first == second
