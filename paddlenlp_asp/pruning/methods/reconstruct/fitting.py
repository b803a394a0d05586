"""Training the kept weights of one block to give the dense model's output of that block."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice

import numpy as np
import paddle
from paddle import Tensor, nn

from ....masks.weights import is_finite
from ....parallel.sharing import summed
from ....runtime.ranks import from_first_rank
from ...calibration.algebra import as_rows, column_sums, mean_or_one, row_weights
from ...calibration.batches import BATCH_TOKENS
from ...calibration.context import CalibrationContext, naming_model_errors
from ...calibration.tracing import BlockInput
from ...selection import Candidate
from .admm import admm
from .spectrum import Spectrum

FEWEST_STEPS = 32
"""The steps that the user's data makes, if it can be split that finely."""
# The peak rate, relative to a weight's size. Beyond `_RATE_STEPS` steps, it falls with their square root.
_RATE = 0.03
_RATE_STEPS = 80
# How much of its mean square RMSProp keeps at each step. With so few steps, momentum does not help.
_MEMORY = 0.7
# More passes gain little for their time.
_PASSES = 1.2
_TINY = 1e-30


@dataclass(frozen=True)
class BlockExample:
    """For one batch, the block's input in the pruned model and its output in the dense one."""

    input: BlockInput
    target: Tensor

    @property
    def rows(self) -> int:
        return math.prod(self.target.shape[:-1])

    @cached_property
    def token_weights(self) -> Tensor:
        """A column with each token's weight in the loss.

        A long output counts by its relative error, which is what the next normalisation passes on.
        """
        return row_weights(as_rows(self.target), real=self.input.batch.real_rows(self.rows))

    def error_of(self, output: Tensor) -> Tensor:
        """Return `output` minus the target, with a row for each token."""
        return as_rows(output) - as_rows(self.target)


class FittedWeight:
    """A weight that is pruned by ADMM and then trained: this rank's `columns` in float32, with RMSProp."""

    def __init__(
        self, context: CalibrationContext, candidate: Candidate, hessian: Tensor, spectrum: Spectrum
    ) -> None:
        self.context = context
        self.candidate = candidate
        dense = context.own_columns(context.matrix(candidate))
        self.columns = admm(dense, hessian, spectrum, context.sparse.pattern)
        self.leveller = spectrum.leveller()
        # A step changes each output in proportion to its size, and no more through a strong input.
        output_sizes = (column_sums(dense.square()) / len(dense)).sqrt()
        input_sizes = (spectrum.scales / spectrum.scales.median()).clip(min=1)
        self._step_sizes = (self.columns.abs() > 0).astype("float32") * output_sizes / input_sizes
        self._square = paddle.zeros_like(self.columns)

    def matrix(self) -> Tensor:
        """Return the columns of all ranks."""
        return self.context.all_columns(self.candidate, self.columns)

    def put_in_block(self) -> None:
        """Have the block compute with the columns, through a new tensor that collects its gradient."""
        self.context.use(self.candidate, self.matrix())
        self.context.in_use[self.candidate.weight].stop_gradient = False

    def update(self, step: int, rate: float) -> None:
        """Take one step along the gradient that all ranks have collected. `step` counts from 1."""
        context = self.context
        used = context.in_use[self.candidate.weight]
        # An expert that no token chose has no gradient.
        gradient = paddle.zeros_like(used) if used.grad is None else used.grad
        gradient = context.own_columns(summed(context.matrix(self.candidate, gradient)))
        # RMSProp would step with all weights at once along the few directions that dominate the inputs.
        # That limits the rate, and by another amount in each model.
        gradient = self.leveller.levelled(gradient)
        # Half precision may overflow.
        if not is_finite(gradient.sum()):
            return
        # In place, because on a CPU a temporary costs as much as the arithmetic.
        self._square.scale_(_MEMORY, _TINY).add_(gradient.square())
        rate *= ((1 - _MEMORY**step) / (1 - _MEMORY)) ** 0.5
        change = self._square.rsqrt().multiply_(gradient).multiply_(self._step_sizes)
        self.columns = change.scale_(-rate).add_(self.columns)


def fit_block(block: nn.Layer, weights: list[FittedWeight], examples: list[BlockExample]) -> None:
    """Train `weights` on this replica's `examples`. If that makes the block worse, undo it."""
    _, replicas = weights[0].context.split.replica_and_count()
    # All ranks follow one plan, so that a step takes each of them about as long.
    plan = from_first_rank(_plan(examples, replicas))
    steps = [[examples[index % len(examples)] for index in step] for step in plan]
    start = {weight: weight.columns for weight in weights}
    channel_weights = _channel_weights(examples)

    def loss() -> float:
        total = 0
        for example in steps[-1]:
            error = example.error_of(example.input.run(block))
            total += (error * error * example.token_weights * channel_weights).sum()
        return float(summed(total))

    for weight in weights:
        weight.put_in_block()
    first_loss = loss()
    peak_rate = _RATE * min(_RATE_STEPS / len(steps), 1) ** 0.5
    for step, step_examples in enumerate(steps, 1):
        _backward(block, step_examples, channel_weights)
        # The rate holds for half of the steps, and then falls to zero.
        rate = peak_rate * min(2 * (1 - (step - 1) / len(steps)), 1)
        for weight in weights:
            weight.update(step, rate)
            weight.put_in_block()
    # That may happen on very little data. A NaN counts as worse.
    if not loss() <= first_loss:
        for weight in weights:
            weight.columns = start[weight]


def _backward(block: nn.Layer, examples: list[BlockExample], channel_weights: Tensor) -> None:
    """Add up the gradients of the weighted squared error of `examples`."""
    scale = sum(example.rows for example in examples) ** -0.5
    for example in examples:
        with paddle.enable_grad():
            output = example.input.run(block)
        if not output.stop_gradient:
            gradient = example.error_of(output) * (example.token_weights * scale) * channel_weights
            with naming_model_errors():
                output.backward(gradient.reshape(output.shape).astype(output.dtype))


def _plan(examples: list[BlockExample], replicas: int) -> list[list[int]]:
    """Return each step's indices: the examples shuffled, then some again, with small batches put together."""
    own_rows = replicas * sum(example.rows for example in examples if not example.input.batch.is_varied)
    fewest_rows = min(own_rows / FEWEST_STEPS, BATCH_TOKENS) / 2
    order = np.random.default_rng(0).permutation(len(examples))
    steps = []
    together = []
    for index in np.resize(order, round(_PASSES * len(order))):
        together.append(index)
        if sum(examples[at].rows for at in together) >= fewest_rows:
            steps.append(together)
            together = []
    # Many replicas have few examples each, and pass over them again to have enough steps.
    count = max(len(steps), min(replicas * len(steps), FEWEST_STEPS))
    return list(islice(cycle(steps or [together]), count or 1))


def _channel_weights(examples: list[BlockExample]) -> Tensor:
    """Return the inverse of each output channel's variance, so that a few large channels do not rule."""
    count: Tensor = 0
    total: Tensor = 0
    squares: Tensor = 0
    for example in examples:
        rows = as_rows(example.target)
        # Padding and very long rows do not count.
        counted = (example.token_weights > 0.25).astype("float32").flatten()
        count += counted.sum()
        total += counted @ rows
        squares += counted @ rows.square()
    count = summed(count)
    variances = abs(summed(squares) / count - (summed(total) / count) ** 2)
    inverses = 1 / (variances + 0.01 * mean_or_one(variances))
    return inverses / inverses.mean()
