"""Training the kept weights of one block to give the dense model's output of that block."""

import paddle
from paddle import nn

from ....masks.arrays import Array
from ....patches.tensors import as_tensor
from ...calibration.algebra import as_array, library
from ...calibration.batches import Batch
from ...calibration.context import CalibrationContext
from ...calibration.tracing import Call
from ...selection import Candidate
from .fisher import as_leaf

_PASSES = 2
# The rate is relative to the root mean square of a weight, which differs tenfold between models.
_RATE = 0.007
_WARMUP_STEPS = 4
_BETAS = 0.9, 0.99


class FittedWeight:
    """This rank's shard of a pruned weight, in float32, with its Adam state."""

    def __init__(self, candidate: Candidate, shard: paddle.Tensor, scale: float) -> None:
        self.candidate = candidate
        self.shard = shard
        values = as_array(shard)
        self._rates = (abs(values) > 0).astype(values.dtype) * (_RATE * scale)
        self._mean, self._square = values * 0, values * 0

    def update(self, gradient: Array, step: int, rate: float) -> None:
        """Take one Adam step. `step` counts from 1, and `rate` is a fraction of the peak learning rate."""
        (first, second), xp = _BETAS, library(gradient)
        self._mean += (1 - first) * (gradient - self._mean)
        self._square += (1 - second) * (gradient * gradient - self._square)
        size = rate * (1 - second**step) ** 0.5 / (1 - first**step)
        change = self._mean / (xp.sqrt(self._square) + 1e-20) * self._rates
        self.shard = as_tensor(as_array(self.shard) - change * size)


def fit_block(
    context: CalibrationContext,
    block: nn.Layer,
    weights: list[FittedWeight],
    examples: list[tuple[Call, paddle.Tensor, paddle.Tensor]],
    fisher: Array | None,
) -> None:
    """Train `weights` on `examples`, which are a batch's call, pruned-model input and dense output."""
    steps = _PASSES * len(examples)
    for step in range(1, steps + 1):
        call, hidden, target = examples[(step - 1) % len(examples)]
        leaves = [as_leaf(weight.shard.astype(weight.candidate.weight.dtype)) for weight in weights]
        context.in_use.update(zip((id(weight.candidate.weight) for weight in weights), leaves, strict=True))
        with paddle.enable_grad():
            output = call.run(context, block, hidden)
            if not output.stop_gradient:
                output.backward(_gradient(output, target, fisher, call.batch))
        rate = min(step / _WARMUP_STEPS, 1) * (1 - (step - 1) / steps)
        for weight, leaf in zip(weights, leaves, strict=True):
            # An expert that no token chose has no gradient, and half precision may overflow.
            if leaf.grad is not None and library(gradient := as_array(leaf.grad)).isfinite(gradient).all():
                weight.update(gradient, step, rate)


@paddle.no_grad()
def _gradient(output: paddle.Tensor, target: paddle.Tensor, fisher: Array, batch: Batch) -> paddle.Tensor:
    """Return the gradient of the squared error, weighted by `fisher` unless that is None.

    A token with a long output counts by its relative error, which is what the next normalisation passes on.
    The first token of a Llama is a hundred times as long as the others, and would be all that is fitted.
    """
    wanted = as_array(target).reshape([-1, target.shape[-1]])
    error, xp = as_array(output).reshape(wanted.shape) - wanted, library(wanted)
    real = batch.real_rows(wanted.shape[0])
    lengths = (wanted * wanted).sum(1)[:, None]
    usual = xp.median(lengths if real is None else lengths[as_array(real) > 0]) + 1e-30
    counts = usual / xp.maximum(lengths, usual) / wanted.shape[0] ** 0.5
    counts = counts if real is None else counts * as_array(real)
    gradient = (error if fisher is None else error @ fisher) * counts
    return as_tensor(gradient.astype(wanted.dtype)).reshape(output.shape).astype(output.dtype)
