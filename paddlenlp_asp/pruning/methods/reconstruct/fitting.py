"""Training the kept weights of one block to give the dense model's output of that block."""

import paddle
from paddle import nn

from ....masks.arrays import Array
from ....patches.tensors import as_tensor
from ...calibration.algebra import as_array, cast_like, library
from ...calibration.batches import Batch
from ...calibration.context import CalibrationContext
from ...calibration.tracing import Call
from ...selection import Candidate
from .fisher import as_leaf

_PASSES = 2
# Against the root mean square of a weight, which differs tenfold between models.
_RATE = 0.007
_WARMUP_STEPS = 4
_BETAS = 0.9, 0.99


class FittedWeight:
    """This rank's piece of a pruned weight, in float32, with its Adam state."""

    def __init__(self, candidate: Candidate, shard: paddle.Tensor, scale: float) -> None:
        self.candidate = candidate
        self.shard = shard
        values = as_array(shard)
        self._rates = cast_like(abs(values) > 0, values) * (_RATE * scale)
        self._mean, self._square = values * 0, values * 0

    def update(self, gradient: Array, step: int, share: float) -> None:
        """`step` counts from 1, and `share` is of the peak rate."""
        (first, second), xp = _BETAS, library(gradient)
        self._mean += (1 - first) * (gradient - self._mean)
        self._square += (1 - second) * (gradient * gradient - self._square)
        size = share * (1 - second**step) ** 0.5 / (1 - first**step)
        change = self._mean / (xp.sqrt(self._square) + 1e-20) * self._rates
        self.shard = as_tensor(as_array(self.shard) - change * size)


def fit_block(
    context: CalibrationContext,
    block: nn.Layer,
    weights: list[FittedWeight],
    examples: list[tuple[Call, paddle.Tensor, paddle.Tensor]],
    fisher: Array | None,
) -> None:
    """`examples` has for each batch the block's call, its input in the pruned model, and the dense output."""
    steps = _PASSES * len(examples)
    for step in range(1, steps + 1):
        call, hidden, target = examples[(step - 1) % len(examples)]
        leaves = [as_leaf(one.shard.astype(one.candidate.weight.dtype)) for one in weights]
        context.in_use |= {id(one.candidate.weight): leaf for one, leaf in zip(weights, leaves, strict=True)}
        with paddle.enable_grad():
            output = call.run(context, block, hidden)
            if not output.stop_gradient:
                output.backward(_error_gradient(output, target, fisher, call.batch))
        share = min(step / _WARMUP_STEPS, 1) * (1 - (step - 1) / steps)
        for one, leaf in zip(weights, leaves, strict=True):
            # None for an expert that no token chose. Half precision may overflow.
            if leaf.grad is not None and library(gradient := as_array(leaf.grad)).isfinite(gradient).all():
                one.update(gradient, step, share)


@paddle.no_grad()
def _error_gradient(
    output: paddle.Tensor, target: paddle.Tensor, fisher: Array | None, batch: Batch
) -> paddle.Tensor:
    """Of the squared error under `fisher`.

    A token with a long output counts by its relative error, which is what the next normalisation passes on.
    The first token of a Llama is a hundred times as long as the others, and would be all that is fitted.
    """
    wanted = as_array(target).reshape([-1, target.shape[-1]])
    error, xp = as_array(output).reshape(wanted.shape) - wanted, library(wanted)
    real = batch.real_rows(wanted.shape[0])
    lengths = (wanted * wanted).sum(1)[:, None]
    usual = xp.median(lengths if real is None else lengths[as_array(real) > 0]) + 1e-30
    counts = usual / xp.maximum(lengths, usual) / wanted.shape[0] ** 0.5
    gradient = (error if fisher is None else error @ fisher) * (
        counts if real is None else counts * as_array(real)
    )
    return as_tensor(cast_like(gradient, wanted)).reshape(output.shape).astype(output.dtype)
