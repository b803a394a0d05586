"""`reconstruct` on a chain of blocks: ADMM for each layer, then a fit of each block to the dense model."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import paddle
from paddle import nn

from ...masks import Pattern
from ...upstream.layers import has_gradient_when_evaluating
from ...upstream.tensors import moved_to, size_of
from ..selection import Candidate
from .admm import Spectrum, admm
from .bench import Bench
from .fitting import FittedWeight, fit_block
from .sensitivity import Metric, as_leaf, block_gradients, measuring
from .statistics import Statistics
from .structure import Call, Group, advance

# Of the batches, every fourth also goes backwards through the whole model.
_BACKWARD_EVERY = 4
# Fewer do if their gradients would take more of a rank's host memory. For Llama 3 8B this is 16,384 tokens.
_GRADIENT_BYTES = 4 << 30


def reconstruct_chain(
    bench: Bench,
    chain: list[nn.Layer],
    groups: list[list[Group]],
    hidden: list[paddle.Tensor],
    calls: list[Call],
    pattern: Pattern,
) -> Iterator[list[Candidate]]:
    """Prune `groups`, which has a list for each block, and yield each block's weights when they are done."""
    random = np.random.default_rng(0)
    all_bytes = len(chain) * sum(size_of(states) * states.element_size() for states in hidden)
    every = max(math.ceil(all_bytes / _GRADIENT_BYTES), _BACKWARD_EVERY)
    gradients = {at: block_gradients(bench, chain, calls[at], random) for at in range(0, len(calls), every)}
    dense = list(hidden)
    for block, inside in zip(chain, groups, strict=False):
        with bench.holding(block):
            statistics = Statistics(bench, inside, diagonal=False)
            upstream = {at: found.pop(0) for at, found in gradients.items() if found}
            at_output, metrics = _dense_pass(bench, block, statistics, dense, calls, upstream)
            weights = _one_shot(bench, statistics, metrics, pattern)
            if weights and has_gradient_when_evaluating(block):
                fit_block(
                    bench, block, weights, list(zip(calls, hidden, dense, strict=True)), at_output.matrix()
                )
            for one in weights:
                bench.commit(one.candidate, one.piece)
            if block is not chain[len(groups) - 1]:
                advance(bench, block, hidden, calls)
        yield [one.candidate for one in weights]


def _dense_pass(
    bench: Bench,
    block: nn.Layer,
    statistics: Statistics,
    dense: list[paddle.Tensor],
    calls: list[Call],
    gradients: dict[int, paddle.Tensor],
) -> tuple[Metric, dict[str, Metric]]:
    """Move `dense` through the block. Return the metric at its output, and those at its layers' outputs."""
    at_output, metrics = Metric(), defaultdict[str, Metric](Metric)
    # The metric of a wider output has too few samples to help.
    narrow = [
        one
        for group in statistics.groups
        for one in group
        if bench.split.whole_shape(one.weight)[1 - one.axis] <= dense[0].shape[-1]
    ]
    for at, call in enumerate(calls):
        with statistics.watching(call.batch):
            if at not in gradients:
                dense[at] = call.run(bench, block, dense[at])
                continue
            with paddle.enable_grad(), measuring(bench, metrics, narrow, call.batch):
                output = call.run(bench, block, as_leaf(dense[at]))
        gradient = moved_to(gradients[at], output.place)
        output.backward(gradient)
        at_output.add(gradient, call.batch)
        dense[at] = output.detach()
    return at_output, metrics


def _one_shot(
    bench: Bench, statistics: Statistics, metrics: dict[str, Metric], pattern: Pattern
) -> list[FittedWeight]:
    weights = []
    for group, gram in statistics.take():
        spectrum = Spectrum.of(gram)
        for one in group:
            matrix, metric = bench.matrix(one), metrics.pop(one.name, Metric()).matrix()
            pruned = admm(
                matrix, spectrum, None if metric is None else Spectrum.of(metric, damping=0), pattern
            )
            weights.append(
                FittedWeight(one, bench.piece(one, pruned), float((matrix * matrix).mean()) ** 0.5)
            )
    return weights
