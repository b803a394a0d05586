"""Training the kept weights of one block to give the dense model's output of that block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn

from ....masks.arrays import Array
from ....patches.tensors import as_tensor
from ...calibration.algebra import as_array, library
from ...calibration.batches import BATCH_TOKENS
from ...calibration.context import CalibrationContext
from ...calibration.tracing import Call
from ...selection import Candidate

FEWEST_STEPS = 32
"""The steps in a pass, if the data can be split that finely."""
_PASSES = 2
# The peak rate is this multiple of the best size for the first step, which differs tenfold between blocks.
_RATE = 3.0
# It falls with the square root of a greater number of steps.
_RATE_STEPS = 64
# The trial step, and the largest that it may lead to. Steps are relative to a weight's root mean square.
_TRIAL_STEP, _LARGEST_STEP = 0.004, 0.02
_WARMUP_STEPS = 4
# With so few steps, more momentum overshoots.
_BETAS = 0.4, 0.99


@dataclass(frozen=True)
class Example:
    """One batch's call, with the block's input in the pruned model and its output in the dense one."""

    call: Call
    hidden: paddle.Tensor
    target: paddle.Tensor

    @property
    def rows(self) -> int:
        return math.prod(self.target.shape[:-1])


class FittedWeight:
    """This rank's shard of a pruned weight, in float32, with its Adam state."""

    def __init__(self, candidate: Candidate, shard: paddle.Tensor, scale: float) -> None:
        self.candidate = candidate
        self.shard = shard
        self._sizes = (abs(as_array(shard)) > 0).astype("float32") * scale
        self._mean, self._square = self._sizes * 0, self._sizes * 0

    def after_trial_step(self, gradient: Array | None) -> paddle.Tensor:
        if gradient is None:
            return self.shard
        return as_tensor(as_array(self.shard) - library(gradient).sign(gradient) * self._sizes * _TRIAL_STEP)

    def update(self, gradient: Array, step: int, rate: float) -> None:
        """Take one Adam step. `step` counts from 1, and `rate` is relative to the weight's scale."""
        (first, second), xp = _BETAS, library(gradient)
        self._mean += (1 - first) * (gradient - self._mean)
        self._square += (1 - second) * (gradient * gradient - self._square)
        size = rate * (1 - second**step) ** 0.5 / (1 - first**step)
        change = self._mean / (xp.sqrt(self._square) + 1e-20) * self._sizes
        self.shard = as_tensor(as_array(self.shard) - change * size)


def fit_block(
    context: CalibrationContext, block: nn.Layer, weights: list[FittedWeight], examples: list[Example]
) -> None:
    steps = list(_steps(examples))
    peak = (
        _RATE * _best_first_step(context, block, weights, steps[0]) * min(_RATE_STEPS / len(steps), 1) ** 0.5
    )
    for step, together in enumerate(steps, 1):
        rate = peak * min(step / _WARMUP_STEPS, 1) * (1 - (step - 1) / len(steps))
        for weight, gradient in zip(weights, _gradients(context, block, weights, together), strict=True):
            if gradient is not None:
                weight.update(gradient, step, rate)


def _best_first_step(
    context: CalibrationContext, block: nn.Layer, weights: list[FittedWeight], examples: list[Example]
) -> float:
    """Return the rate at which Adam's first step lowers the error most, by a line search from one trial.

    The output is nearly linear in so small a step, so the error is a parabola.
    """
    gradients = _gradients(context, block, weights, examples)
    before = [_as_rows(example.call.run(context, block, example.hidden)) for example in examples]
    _use(context, weights, list(map(FittedWeight.after_trial_step, weights, gradients)))
    slope = curvature = 0.0
    for example, output in zip(examples, before, strict=True):
        change = _as_rows(example.call.run(context, block, example.hidden)) - output
        weighted = change * _token_weights(example)
        slope += float((weighted * (output - _as_rows(example.target))).sum())
        curvature += float((weighted * change).sum())
    return min(-_TRIAL_STEP * slope / curvature, _LARGEST_STEP) if slope < 0 < curvature else 0.0


def _gradients(
    context: CalibrationContext, block: nn.Layer, weights: list[FittedWeight], examples: list[Example]
) -> list[Array | None]:
    """Return each weight's gradient of the squared error. An expert that no token chose has none."""
    leaves = _use(context, weights, [weight.shard for weight in weights])
    scale = sum(example.rows for example in examples) ** -0.5
    for example in examples:
        with paddle.enable_grad():
            output = example.call.run(context, block, example.hidden)
        if not output.stop_gradient:
            error = (_as_rows(output) - _as_rows(example.target)) * _token_weights(example) * scale
            output.backward(as_tensor(error).reshape(output.shape).astype(output.dtype))
    found = [None if leaf.grad is None else as_array(leaf.grad) for leaf in leaves]
    # Half precision may overflow.
    return [one if one is not None and library(one).isfinite(one).all() else None for one in found]


def _use(
    context: CalibrationContext, weights: list[FittedWeight], values: list[paddle.Tensor]
) -> list[paddle.Tensor]:
    """Have the block compute with `values`, and return the tensors that will get their gradients."""
    keys = [id(weight.candidate.weight) for weight in weights]
    for key, value in zip(keys, values, strict=True):
        context.in_use[key] = value.astype(context.in_use[key].dtype).detach()
        context.in_use[key].stop_gradient = False
    return [context.in_use[key] for key in keys]


def _steps(examples: list[Example]) -> Iterator[list[Example]]:
    """Yield the examples in a shuffled order, with small batches put together."""
    enough = min(sum(example.rows for example in examples) / FEWEST_STEPS, BATCH_TOKENS) / 2
    random, together = np.random.default_rng(0), []
    for index in np.concatenate([random.permutation(len(examples)) for _ in range(_PASSES)]):
        together.append(examples[index])
        if sum(example.rows for example in together) >= enough:
            yield together
            together = []


def _token_weights(example: Example) -> Array:
    """Return how much each token's error counts, as a column.

    A token with a long output counts by its relative error, which is what the next normalisation passes on.
    The first token of a Llama is a hundred times as long as the others, and would be all that is fitted.
    """
    wanted, real = _as_rows(example.target), example.call.batch.real_rows(example.rows)
    lengths, xp = (wanted * wanted).sum(1)[:, None], library(wanted)
    usual = xp.median(lengths if real is None else lengths[as_array(real) > 0]) + 1e-30
    counts = (usual / xp.maximum(lengths, usual)).astype(wanted.dtype)
    return counts if real is None else counts * as_array(real)


def _as_rows(states: paddle.Tensor) -> Array:
    return as_array(states).reshape([-1, states.shape[-1]])
