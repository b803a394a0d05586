"""The Fisher information, which says how much each error changes the model's output. It is estimated."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel

from ....masks.arrays import Array
from ....masks.weights import is_finite
from ....patches.layers import has_gradient_when_evaluating, hooked
from ....patches.outputs import first_output, predictions
from ....patches.tensors import as_tensor, host_copy
from ...calibration.algebra import as_array, identity_like, library
from ...calibration.batches import Batch
from ...calibration.context import CalibrationContext
from ...calibration.hessian import real_rows
from ...calibration.tracing import Call
from ...logits import row_chunks
from ...selection import Candidate

_LEAST_SHRINKAGE = 0.2


class FisherAccumulator:
    """The second moment of the gradients at one place in the model."""

    def __init__(self) -> None:
        self._sum: Array = 0
        self._rows = 0

    def add(self, gradient: paddle.Tensor, batch: Batch) -> None:
        rows = as_array(real_rows(gradient, batch))
        lengths = (rows * rows).sum(1)[:, None]
        # A few tokens have gradients so large that they would dominate the estimate.
        rows = rows / (lengths + 1e-30) ** 0.25
        self._sum = self._sum + rows.T @ rows
        self._rows += int((lengths > 0).sum())

    def matrix(self) -> Array | None:
        """Return the estimate with a mean diagonal of one. With few rows it shrinks towards its diagonal."""
        if not self._rows or not is_finite(self._sum):
            return None
        xp = library(self._sum)
        moment = self._sum / xp.diag(self._sum).mean()
        shrinkage = min(max(moment.shape[0] / self._rows, _LEAST_SHRINKAGE), 1.0)
        return (1 - shrinkage) * moment + shrinkage * identity_like(moment) * (0.9 * xp.diag(moment) + 0.1)


def block_gradients(
    context: CalibrationContext, chain: list[nn.Layer], call: Call, random: np.random.Generator
) -> list[paddle.Tensor] | None:
    """Return one batch's random gradient at each block's output, on the host, or None if there is none.

    It goes back one block at a time, so that no more than one block's activations are held.
    """
    if not has_gradient_when_evaluating(context.model):
        return None
    inputs: list[paddle.Tensor] = []

    def cut(block: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        inputs.append(args[0])
        if block is not chain[-1]:
            return None
        inputs.append(as_leaf(first_output(output)))
        return type(output)((inputs[-1], *output[1:])) if isinstance(output, (tuple, list)) else inputs[-1]

    with paddle.enable_grad():
        with hooked(chain, cut):
            found = predictions(context.run(call.batch))
        # Use all at once: Paddle crashes if only some of an operation's outputs get a gradient.
        outputs = [output for output in found if not output.stop_gradient]
        if not outputs:
            return None
        directions = [_random_direction(context, output, call.batch, random) for output in outputs]
        paddle.autograd.backward(outputs, directions)
        gradients = [inputs.pop().grad]
        for block in reversed(chain[1:]):
            hidden = as_leaf(inputs.pop())
            with context.holding(block):
                call.run(context, block, hidden).backward(gradients[-1])
            gradients[-1:] = host_copy(gradients[-1]), hidden.grad
    return [host_copy(gradient) for gradient in reversed(gradients)]


@contextmanager
def measuring(
    context: CalibrationContext, fishers: dict[str, FisherAccumulator], linears: list[Candidate], batch: Batch
) -> Iterator[None]:
    """Add the gradient at each layer's output to `fishers`, in a backward pass through what runs inside."""
    by_layer = {id(linear.layers[0]): linear for linear in linears}

    def add(linear: Candidate, gradient: paddle.Tensor) -> None:
        fishers[linear.name].add(context.split.full_output(linear.layers[0], gradient), batch)

    def watch(layer: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any], output: paddle.Tensor) -> None:
        if not output.stop_gradient:
            output.register_hook(partial(add, by_layer[id(layer)]))

    with hooked([linear.layers[0] for linear in linears], watch):
        yield


def as_leaf(tensor: paddle.Tensor) -> paddle.Tensor:
    leaf = tensor.detach()
    leaf.stop_gradient = False
    return leaf


@paddle.no_grad()
def _random_direction(
    context: CalibrationContext, output: paddle.Tensor, batch: Batch, random: np.random.Generator
) -> paddle.Tensor:
    """Draw a gradient whose covariance is the curvature of the KL divergence, or of the squared error."""
    layers = context.model.sublayers(include_self=True)
    has_head = any(isinstance(layer, PretrainedModel) and layer.base_model is not layer for layer in layers)
    split = context.split.of_logits(context.model, output)
    values = output.detach().reshape([-1, output.shape[-1] if output.ndim else 1])
    direction, real = paddle.empty(values.shape, values.dtype), batch.real_rows(values.shape[0])
    for rows in row_chunks(*values.shape):
        chunk = as_tensor(_signs_like(as_array(split.gathered(values[rows], -1)), has_head, random))
        chunk = chunk if real is None else chunk * real[rows]
        direction[rows] = split.local_shard(chunk, -1).astype(direction.dtype)
    return direction.reshape(output.shape)


def _signs_like(rows: Array, are_logits: bool, random: np.random.Generator) -> Array:
    """Draw random signs. For logits, shape them by the softmax's Fisher matrix."""
    signs = as_array(paddle.to_tensor(random.integers(0, 2, rows.shape, np.int8) * 2 - 1))
    if not are_logits or rows.shape[1] == 1:
        return signs
    xp = library(rows)
    roots = xp.exp((rows - xp.amax(rows, 1)[:, None]) / 2)
    roots = roots / ((roots * roots).sum(1) ** 0.5)[:, None]
    return roots * (signs - roots * (roots * signs).sum(1)[:, None])
