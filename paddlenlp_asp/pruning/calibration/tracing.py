"""What forward passes show: which blocks feed each other, and which layers read the same input."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import paddle
from paddle import nn

from ...runtime.layers import hooked
from ...runtime.outputs import first_input, first_output
from ..selection import Candidate
from .batches import CalibrationBatch
from .context import CalibrationContext

Group = list[Candidate]
"""Layers with the same input."""


_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Call:
    """The arguments that each block of a chain gets for one batch, besides the hidden states."""

    by_block: dict[int, _Arguments]
    batch: CalibrationBatch

    def run(self, context: CalibrationContext, block: nn.Layer, hidden: paddle.Tensor) -> paddle.Tensor:
        args, kwargs = self.by_block[id(block)]
        return first_output(context.call(block, (hidden, *args), kwargs))


class Chain:
    """A list of blocks, which is a chain as long as each runs once, on the output of the one before."""

    def __init__(self, blocks: list[nn.Layer]) -> None:
        self.blocks = blocks
        self.is_linked = True
        self.has_same_arguments = True
        self.running: nn.Layer | None = None
        self._called: list[nn.Layer] = []
        self._last: tuple[Any, _Arguments] | None = None

    def enter(self, block: nn.Layer, *_: Any) -> None:
        self.running = block

    def leave(self, block: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        hidden, others = first_output(output), (args[1:], kwargs)
        self.is_linked &= bool(args) and _is_float(args[0]) and _is_float(hidden) and 0 not in hidden.shape
        if self.is_linked and self._last:
            self.is_linked = args[0] is self._last[0]
            self.has_same_arguments &= _equal(others, self._last[1], by_value=False)
        self._called.append(block)
        self.running, self._last = None, (hidden, others)

    def end_batch(self) -> None:
        self.is_linked &= list(map(id, self._called)) == list(map(id, self.blocks))
        self._called, self._last = [], None


@dataclass(frozen=True)
class Trace:
    chains: list[tuple[Chain, list[list[Group]]]]
    """Each chain, with the groups that run in each of its blocks and nowhere else."""
    loose: list[Group]
    """The other groups, in the order of their first use."""


def trace(context: CalibrationContext, batches: list[CalibrationBatch], linears: list[Candidate]) -> Trace:
    """Run the model, and return what holds on every batch."""
    layers = context.model.sublayers(include_self=True)
    chains = [Chain(list(layer.children())) for layer in layers if _is_list(layer)]
    reads: dict[int, list[int]] = defaultdict(list)
    places: dict[int, set[int]] = {}
    serial, last = count(), (None, -1)

    def note_input(layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        nonlocal last
        if (tensor := first_input(args, kwargs)) is not last[0]:
            last = tensor, next(serial)
        reads[id(layer)].append(last[1])
        running = {id(chain.running) for chain in chains}
        places[id(layer)] = places.get(id(layer), running) & running

    with ExitStack() as stack:
        stack.enter_context(hooked([linear.layer for linear in linears], note_input))
        for chain in chains:
            stack.enter_context(hooked(chain.blocks, chain.enter, before=True))
            stack.enter_context(hooked(chain.blocks, chain.leave))
        # Paddle's and PaddleNLP's own layers call their blocks in the same way for any batch.
        is_known = all(
            type(layer).__module__.startswith(("paddle.", "paddlenlp.", "paddlenlp_asp.")) for layer in layers
        )
        for batch in batches[:1] if is_known else batches:
            context.run(batch)
            for chain in chains:
                chain.end_batch()

    groups: dict[tuple[int, ...], Group] = defaultdict(list)
    for linear in sorted(linears, key=lambda linear: reads[id(linear.layer)] or [next(serial)]):
        # A layer that did not run, such as an expert, may yet run on another batch.
        groups[tuple(reads[id(linear.layer)] or [next(serial)])].append(linear)
    loose = list(groups.values())
    found = [(chain, [_take(loose, block, places) for block in chain.blocks]) for chain in _outermost(chains)]
    return Trace(found, loose)


def _outermost(chains: list[Chain]) -> list[Chain]:
    found, inside = [], set[int]()
    for chain in chains:
        if chain.is_linked and id(chain.blocks[0]) not in inside:
            found.append(chain)
            inside.update(id(layer) for block in chain.blocks for layer in block.sublayers(True))
    return found


def _take(groups: list[Group], block: nn.Layer, places: dict[int, set[int]]) -> list[Group]:
    """Remove from `groups` those that belong to `block` and never run outside it, and return them."""
    own = {id(layer) for layer in block.sublayers(True) if id(block) in places.get(id(layer), [id(block)])}
    within = [all(id(candidate.layer) in own for candidate in group) for group in groups]
    taken = [group for group, inside in zip(groups, within, strict=True) if inside]
    groups[:] = [group for group, inside in zip(groups, within, strict=True) if not inside]
    return taken


def enter_chain(
    context: CalibrationContext, chain: Chain, batches: list[CalibrationBatch]
) -> tuple[list[paddle.Tensor], list[Call]]:
    """Return the first block's hidden states and every block's other arguments, for each batch."""
    watched = chain.blocks[:1] if chain.has_same_arguments else chain.blocks
    hidden: list[paddle.Tensor] = []
    calls: list[Call] = []

    def note(block: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if block is watched[0]:
            hidden.append(args[0])
        others = args[1:], kwargs
        # Equal attention masks would otherwise take more memory than the hidden states.
        earlier = calls[-2].by_block[id(block)] if len(calls) > 1 else None
        calls[-1].by_block[id(block)] = shared = earlier if earlier and _equal(others, earlier) else others
        if block is watched[-1]:
            calls[-1].by_block.update({id(later): shared for later in chain.blocks[len(watched) :]})
            raise _Reached

    with hooked(watched, note, before=True):
        for batch in batches:
            calls.append(Call({}, batch))
            with suppress(_Reached):
                context.run(batch)
    return hidden, calls


def advance(
    context: CalibrationContext, block: nn.Layer, hidden: list[paddle.Tensor], calls: list[Call]
) -> None:
    """Replace each input of `block` with its output, one at a time so that they are never held twice."""
    for at, call in enumerate(calls):
        hidden[at] = call.run(context, block, hidden[at])


class _Reached(Exception):
    """Ends a forward pass at a block."""


def _is_list(layer: nn.Layer) -> bool:
    return isinstance(layer, (nn.LayerList, nn.Sequential)) and len(layer) > 0


def _is_float(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_floating_point()


def _equal(first: Any, second: Any, by_value: bool = True) -> bool:
    """Compare nested arguments. Without `by_value`, tensors must be the same objects."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(first[k], second[k], by_value) for k in first)
    if isinstance(first, (tuple, list)):
        return len(first) == len(second) and all(map(_equal, first, second, repeat(by_value)))
    if isinstance(first, paddle.Tensor):
        alike = by_value and first.shape == second.shape and first.dtype == second.dtype
        return alike and bool(paddle.equal_all(first.astype("float32"), second.astype("float32")))
    return isinstance(first, (int, float, str)) and first == second
