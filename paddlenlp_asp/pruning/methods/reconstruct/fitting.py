"""Training the kept weights of one block to give the dense model's output of that block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ....masks.arrays import Array
from ....masks.weights import is_finite
from ....parallel.split import ModelSplit
from ....runtime.tensors import as_tensor
from ...calibration.algebra import as_array, library, row_weights, typical
from ...calibration.batches import BATCH_TOKENS
from ...calibration.context import CalibrationContext, naming_model_errors
from ...calibration.tracing import Call
from ...selection import Candidate
from .spectrum import Spectrum

FEWEST_STEPS = 32
"""The steps in a pass, if the data can be split that finely."""
# The peak rate, relative to a weight's root mean square. It falls with the square root of more steps.
_RATE, _RATE_STEPS = 0.02, 80
_WARMUP_STEPS = 4
# With so few steps, more momentum overshoots.
_BETAS = 0.4, 0.99


@dataclass(frozen=True)
class BlockExample:
    """One batch's call, with the block's input in the pruned model and its output in the dense one."""

    call: Call
    hidden: paddle.Tensor
    target: paddle.Tensor

    @property
    def rows(self) -> int:
        return math.prod(self.target.shape[:-1])

    def token_weights(self) -> Array:
        """Have a long output count by its relative error, which is what the next normalisation passes on."""
        real = self.call.batch.real_rows(self.rows)
        return row_weights(_as_rows(self.target), real=None if real is None else as_array(real))


class FittedWeight:
    """This rank's shard of a pruned weight, in float32, with its Adam state."""

    def __init__(self, candidate: Candidate, shard: paddle.Tensor, scale: float, inputs: Spectrum) -> None:
        self.candidate = candidate
        self.shard = shard
        self._inputs = inputs
        self._sizes = (abs(as_array(shard)) > 0).astype("float32") * scale
        self._mean, self._square = self._sizes * 0, self._sizes * 0

    def levelled(self, gradient: paddle.Tensor, split: ModelSplit) -> Array:
        """Take out of the gradient most of the few directions that dominate the layer's inputs.

        Adam would step along those with all weights at once, which limits the rate, and by another amount in
        each model.
        """
        axis = self.candidate.axis
        cut = axis if split.split_axis(self.candidate.weight) == axis else None
        full = as_array(split.gathered(gradient, cut))
        result = self._inputs.levelled(full.T).T if axis else self._inputs.levelled(full)
        return result if cut is None else as_array(split.local_shard(as_tensor(result), cut))

    def update(self, gradient: Array, step: int, rate: float) -> None:
        """Take one Adam step, and use `gradient` up. `step` counts from 1, and `rate` is relative."""
        (first, second), xp = _BETAS, library(gradient)
        # In place, because on a CPU a temporary costs as much as the arithmetic.
        self._mean *= first
        self._mean += gradient
        gradient *= gradient
        self._square *= second
        self._square += gradient
        change = xp.sqrt(self._square)
        change += 1e-20
        change = self._mean / change
        change *= self._sizes
        change *= -rate * (1 - first) / (1 - first**step) * ((1 - second**step) / (1 - second)) ** 0.5
        change += as_array(self.shard)
        self.shard = as_tensor(change)


def fit_block(
    context: CalibrationContext, block: nn.Layer, weights: list[FittedWeight], examples: list[BlockExample]
) -> None:
    """Train `weights`. If that makes the block worse, as it may on very little data, undo it."""
    steps, start = list(_steps(examples)), [weight.shard for weight in weights]
    channels = _channel_weights(examples)
    before = _error(context, block, weights, steps[-1], channels)
    peak = _RATE * min(_RATE_STEPS / len(steps), 1) ** 0.5
    for step, together in enumerate(steps, 1):
        rate = peak * min(step / _WARMUP_STEPS, 1) * (1 - (step - 1) / len(steps))
        for weight, gradient in zip(
            weights, _gradients(context, block, weights, together, channels), strict=True
        ):
            # An expert that no token chose has no gradient, and half precision may overflow.
            if gradient is not None and is_finite(levelled := weight.levelled(gradient, context.split)):
                weight.update(levelled, step, rate)
    if not _error(context, block, weights, steps[-1], channels) <= before:
        for weight, shard in zip(weights, start, strict=True):
            weight.shard = shard


def _error(
    context: CalibrationContext,
    block: nn.Layer,
    weights: list[FittedWeight],
    examples: list[BlockExample],
    channels: Array,
) -> float:
    _use(context, weights)
    total = 0.0
    for example in examples:
        error = _as_rows(example.call.run(context, block, example.hidden)) - _as_rows(example.target)
        total += float((error * error * example.token_weights() * channels).sum())
    return total


def _gradients(
    context: CalibrationContext,
    block: nn.Layer,
    weights: list[FittedWeight],
    examples: list[BlockExample],
    channels: Array,
) -> list[paddle.Tensor | None]:
    """Return each weight's gradient of the weighted squared error."""
    leaves = _use(context, weights)
    scale = sum(example.rows for example in examples) ** -0.5
    for example in examples:
        with paddle.enable_grad():
            output = example.call.run(context, block, example.hidden)
        if not output.stop_gradient:
            error = (
                (_as_rows(output) - _as_rows(example.target)) * (example.token_weights() * scale) * channels
            )
            with naming_model_errors():
                output.backward(as_tensor(error).reshape(output.shape).astype(output.dtype))
    return [leaf.grad for leaf in leaves]


def _use(context: CalibrationContext, weights: list[FittedWeight]) -> list[paddle.Tensor]:
    """Have the block compute with `weights`, and return the tensors that will get their gradients."""
    keys = [id(weight.candidate.weight) for weight in weights]
    for key, weight in zip(keys, weights, strict=True):
        context.in_use[key] = weight.shard.astype(context.in_use[key].dtype).detach()
        context.in_use[key].stop_gradient = False
    return [context.in_use[key] for key in keys]


def _steps(examples: list[BlockExample]) -> Iterator[list[BlockExample]]:
    """Yield all examples and then the user's own again, shuffled, with small batches put together.

    One pass with half of the varied copies is a third quicker, but raises perplexity by 2% to 8%.
    """
    own = [index for index, example in enumerate(examples) if not example.call.batch.is_varied]
    enough = min(sum(examples[index].rows for index in own) / FEWEST_STEPS, BATCH_TOKENS) / 2
    random, together = np.random.default_rng(0), []
    for index in [*random.permutation(len(examples)), *random.permutation(own)]:
        together.append(examples[index])
        if sum(example.rows for example in together) >= enough:
            yield together
            together = []


def _channel_weights(examples: list[BlockExample]) -> Array:
    """Return the inverse of each output channel's variance, so that a few large channels do not rule."""
    count: Any = 0
    total: Any = 0
    squares: Any = 0
    for example in examples:
        rows, usual = _as_rows(example.target), (example.token_weights() > 0.25).astype("float32")
        count, total, squares = (
            count + usual.sum(),
            total + (rows * usual).sum(0),
            squares + (rows * rows * usual).sum(0),
        )
    variances = abs(squares / count - (total / count) ** 2)
    inverses = 1 / (variances + 0.01 * typical(variances))
    return inverses / inverses.mean()


def _as_rows(states: paddle.Tensor) -> Array:
    return as_array(states).reshape([-1, states.shape[-1]])
