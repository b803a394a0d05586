"""What forward passes show: which blocks feed each other, and which layers read the same input."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn

from ...runtime.layers import hooked
from ...runtime.outputs import first_input, first_output, is_float_tensor
from ..selection import Candidate
from .batches import CalibrationBatch, Inputs
from .context import CalibrationContext

Group = list[Candidate]
"""The weights of layers with the same input."""
_Arguments = tuple[tuple[object, ...], Inputs]
"""The positional and keyword arguments of a block, besides the hidden states."""


@dataclass
class Chain:
    """A list of blocks, which is a chain as long as each runs once, on the output of the one before."""

    blocks: list[nn.Layer]
    groups: list[list[Group]] = field(default_factory=list)
    """For each block, up to the last that has any, the groups that run in it and nowhere else."""
    is_linked: bool = True
    has_same_arguments: bool = True
    running: nn.Layer | None = None
    _called: list[nn.Layer] = field(default_factory=list)
    _last_output: paddle.Tensor | None = None
    _last_arguments: _Arguments | None = None

    def enter(self, block: nn.Layer, *_: object) -> None:
        """The hook before each block."""
        self.running = block

    def leave(self, block: nn.Layer, args: tuple[object, ...], kwargs: Inputs, output: object) -> None:
        """The hook after each block."""
        hidden = first_output(output)
        arguments = args[1:], kwargs
        self.is_linked &= (
            bool(args) and is_float_tensor(args[0]) and is_float_tensor(hidden) and 0 not in hidden.shape
        )
        if self.is_linked and self._called:
            self.is_linked = args[0] is self._last_output
            self.has_same_arguments &= _equal(arguments, self._last_arguments, by_value=False)
        self.running = None
        self._called.append(block)
        self._last_output = hidden
        self._last_arguments = arguments

    def end_batch(self) -> None:
        """Check that each block has run once, in order, and let go of the batch's tensors."""
        self.is_linked &= self._called == self.blocks
        self._called = []
        self._last_output = None
        self._last_arguments = None


@dataclass
class BlockInput:
    """One batch on its way through a chain: its hidden states, and each block's other arguments."""

    context: CalibrationContext
    batch: CalibrationBatch
    hidden: paddle.Tensor
    arguments: dict[nn.Layer, _Arguments]

    def run(self, block: nn.Layer) -> paddle.Tensor:
        """Return the hidden states that `block` gives."""
        args, kwargs = self.arguments[block]
        return first_output(self.context.call(block, (self.hidden, *args), kwargs))

    def advance(self, block: nn.Layer) -> None:
        """Replace the hidden states with the output of `block`, so that the two are never both kept."""
        self.hidden = self.run(block)


def trace(
    context: CalibrationContext, batches: list[CalibrationBatch], linears: list[Candidate]
) -> tuple[list[Chain], list[Group]]:
    """Run the model, and find what holds on every batch.

    Returns the outermost chains with their groups, and the other groups in the order of their first use.
    """
    layers = context.model.sublayers(include_self=True)
    chains = [
        Chain(list(layer.children()))
        for layer in layers
        if isinstance(layer, (nn.LayerList, nn.Sequential)) and layer
    ]
    # Inputs are numbered as they come. These are the numbers of those that each layer has read.
    reads: dict[nn.Layer, tuple[int, ...]] = defaultdict(tuple)
    # For each layer, the blocks that were running at every one of its calls.
    enclosing: dict[nn.Layer, set[nn.Layer]] = {}
    last_input = None
    input_number = 0

    def note_input(layer: nn.Layer, args: tuple[object, ...], kwargs: Inputs, _output: object) -> None:
        nonlocal last_input, input_number
        tensor = first_input(args, kwargs)
        if tensor is not last_input:
            last_input = tensor
            input_number += 1
        reads[layer] += (input_number,)
        running = {chain.running for chain in chains}
        enclosing[layer] = enclosing.get(layer, running) & running

    # Paddle's and PaddleNLP's own layers call their blocks in the same way for any batch.
    if all(
        type(layer).__module__.startswith(("paddle.", "paddlenlp.", "paddlenlp_asp.")) for layer in layers
    ):
        batches = batches[:1]
    with ExitStack() as stack:
        stack.enter_context(hooked([linear.layer for linear in linears], note_input))
        for chain in chains:
            stack.enter_context(hooked(chain.blocks, chain.enter, before=True))
            stack.enter_context(hooked(chain.blocks, chain.leave))
        for batch in batches:
            context.run(batch)
            for chain in chains:
                chain.end_batch()

    by_reads = defaultdict(list)
    unused = []
    for linear in linears:
        if linear.layer in reads:
            by_reads[reads[linear.layer]].append(linear)
        else:
            # A layer that did not run, such as an expert, may yet run on another batch.
            unused.append([linear])
    groups = [by_reads[numbers] for numbers in sorted(by_reads)] + unused
    return _assign_to_blocks(groups, chains, enclosing)


def _assign_to_blocks(
    groups: list[Group], chains: list[Chain], enclosing: dict[nn.Layer, set[nn.Layer]]
) -> tuple[list[Chain], list[Group]]:
    """Give each group to the block that holds its layers, if they never run outside that block."""
    outermost = []
    nested: set[nn.Layer] = set()
    for chain in chains:
        if not chain.is_linked or chain.blocks[0] in nested:
            continue
        for block in chain.blocks:
            layers = block.sublayers(include_self=True)
            nested.update(layers)
            own = {layer for layer in layers if layer not in enclosing or block in enclosing[layer]}
            inside = [group for group in groups if all(candidate.layer in own for candidate in group)]
            groups = [group for group in groups if group not in inside]
            chain.groups.append(inside)
        if any(chain.groups):
            outermost.append(chain)
            while not chain.groups[-1]:
                chain.groups.pop()
    return outermost, groups


def enter_chain(
    context: CalibrationContext, chain: Chain, batches: list[CalibrationBatch]
) -> list[BlockInput]:
    """Run the model as far as it takes to learn what the blocks of `chain` get for each batch."""
    watched = chain.blocks[:1] if chain.has_same_arguments else chain.blocks
    inputs: list[BlockInput] = []

    def note_arguments(block: nn.Layer, args: tuple[object, ...], kwargs: Inputs) -> None:
        if block is watched[0]:
            inputs.append(BlockInput(context, batch, args[0], {}))
        arguments = args[1:], kwargs
        # Equal attention masks would otherwise take more memory than the hidden states.
        if len(inputs) > 1 and _equal(arguments, inputs[-2].arguments[block]):
            arguments = inputs[-2].arguments[block]
        inputs[-1].arguments[block] = arguments
        if block is watched[-1]:
            inputs[-1].arguments |= dict.fromkeys(chain.blocks[len(watched) :], arguments)
            raise _StopForward

    with hooked(watched, note_arguments, before=True):
        for batch in batches:
            with suppress(_StopForward):
                context.run(batch)
    return inputs


class _StopForward(Exception):
    """Ends a forward pass at a block."""


def _equal(first: Any, second: Any, by_value: bool = True) -> bool:
    """Compare nested arguments. Without `by_value`, tensors must be the same objects."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return _equal(list(first.items()), list(second.items()), by_value)
    if isinstance(first, (tuple, list)):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_equal(*pair, by_value) for pair in pairs)
    if isinstance(first, paddle.Tensor):
        is_comparable = by_value and first.shape == second.shape and first.dtype == second.dtype
        return is_comparable and bool(paddle.equal_all(first.astype("float32"), second.astype("float32")))
    return isinstance(first, (int, float, str)) and first == second
