"""`reconstruct` on a chain of blocks: ADMM for each layer, then a fit of each block to the dense model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import paddle
from paddle import nn

from ....masks import Pattern
from ....masks.arrays import Array
from ....patches.layers import has_gradient_when_evaluating
from ....patches.tensors import moved_to, size_of
from ...calibration.context import CalibrationContext
from ...calibration.hessian import HessianAccumulator
from ...calibration.tracing import Call, Group, advance
from ...selection import Candidate
from ..base import Method
from .admm import Spectrum, admm
from .fisher import FisherAccumulator, as_leaf, block_gradients, measuring
from .fitting import FittedWeight, fit_block

# Of the batches, every fourth also goes backwards through the full model.
_BACKWARD_EVERY = 4
# Fewer do if their gradients would take more of a rank's host memory. For Llama 3 8B this is 16,384 tokens.
_GRADIENT_BYTES = 4 << 30


class Reconstruct(Method):
    # The fit takes one step for each batch, and needs a few dozen steps.
    min_batches = 32
    sequence_parallel = False

    def solver(self, hessian: Array) -> Callable[[Array], Array]:
        return partial(admm, hessian=Spectrum.of(hessian), fisher=None, pattern=self.pattern)

    def prune_chain(
        self, chain: list[nn.Layer], groups: list[list[Group]], hidden: list[paddle.Tensor], calls: list[Call]
    ) -> Iterator[list[Candidate]]:
        context, random, dense = self.context, np.random.default_rng(0), list(hidden)
        all_bytes = len(chain) * sum(size_of(states) * states.element_size() for states in hidden)
        backward = range(0, len(calls), max(math.ceil(all_bytes / _GRADIENT_BYTES), _BACKWARD_EVERY))
        gradients = {index: block_gradients(context, chain, calls[index], random) for index in backward}
        for block, inside in zip(chain, groups, strict=False):
            with context.holding(block):
                hessians = HessianAccumulator(context, inside, diagonal=False)
                upstream = {index: found.pop(0) for index, found in gradients.items() if found}
                at_output, fishers = _dense_pass(context, block, hessians, dense, calls, upstream)
                weights = _one_shot(context, hessians, fishers, self.pattern)
                if weights and has_gradient_when_evaluating(block):
                    examples = zip(calls, hidden, dense, strict=True)
                    fit_block(context, block, weights, list(examples), at_output.matrix())
                for weight in weights:
                    context.commit(weight.candidate, weight.shard)
                if block is not chain[len(groups) - 1]:
                    advance(context, block, hidden, calls)
            yield [weight.candidate for weight in weights]


def _dense_pass(
    context: CalibrationContext,
    block: nn.Layer,
    hessians: HessianAccumulator,
    dense: list[paddle.Tensor],
    calls: list[Call],
    gradients: dict[int, paddle.Tensor],
) -> tuple[FisherAccumulator, dict[str, FisherAccumulator]]:
    """Move `dense` through the block, and return the Fisher sums at its output and at its layers' outputs."""
    at_output, fishers = FisherAccumulator(), defaultdict[str, FisherAccumulator](FisherAccumulator)
    # The Fisher matrix of a wider output has too few samples to help.
    candidates, width = itertools.chain(*hessians.groups), dense[0].shape[-1]
    narrow = [c for c in candidates if context.split.full_shape(c.weight)[1 - c.axis] <= width]
    for at, call in enumerate(calls):
        with hessians.watching(call.batch):
            if at not in gradients:
                dense[at] = call.run(context, block, dense[at])
                continue
            with paddle.enable_grad(), measuring(context, fishers, narrow, call.batch):
                output = call.run(context, block, as_leaf(dense[at]))
        gradient = moved_to(gradients[at], output.place)
        output.backward(gradient)
        at_output.add(gradient, call.batch)
        dense[at] = output.detach()
    return at_output, fishers


def _one_shot(
    context: CalibrationContext,
    hessians: HessianAccumulator,
    fishers: dict[str, FisherAccumulator],
    pattern: Pattern,
) -> list[FittedWeight]:
    weights = []
    for group, hessian in hessians.take():
        spectrum = Spectrum.of(hessian)
        for candidate in group:
            matrix = context.matrix(candidate)
            fisher = fishers.pop(candidate.name, FisherAccumulator()).matrix()
            pruned = admm(matrix, spectrum, None if fisher is None else Spectrum.of(fisher, 0), pattern)
            scale = float((matrix * matrix).mean()) ** 0.5
            weights.append(FittedWeight(candidate, context.shard(candidate, pruned), scale))
    return weights
