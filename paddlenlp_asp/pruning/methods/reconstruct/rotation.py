"""Rotating each attention head's values into a basis in which less is lost to pruning.

The value projection's outputs and the output projection's inputs turn together, so the model computes the
same. That takes about a third off the error of both layers.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from ....masks import Pattern
from ....masks.arrays import Array
from ....masks.weights import unchecked_mask
from ....runtime.layers import hooked
from ....runtime.outputs import first_output
from ....runtime.tensors import as_tensor
from ...attention import Attention, attentions_in
from ...calibration.algebra import as_array, library
from ...calibration.context import CalibrationContext, of_first_rank
from ...calibration.tracing import Group

# A small head needs fewer steps. The rate is the angle of the first step.
_MOST_STEPS, _RATE, _MOMENTUM = 60, 0.2, 0.9
# How much the value projection's relative loss counts, beside that of the output projection.
_VALUE_SHARE = 0.7
# The relative squared change of the output that rounding in half precision can explain.
_ROUNDING = 1e-3
_TINY = 1e-30


def rotate_heads(
    context: CalibrationContext,
    pattern: Pattern,
    block: nn.Layer,
    hessians: list[tuple[Group, Array]],
    run_block: Callable[[], Any],
) -> None:
    """Rotate the weights that `context` has in use, and the output projections' `hessians` in place."""
    found = {id(one.layer): (one, group, hessian) for group, hessian in hessians for one in group}
    for attention in attentions_in(block):
        if id(attention.value) not in found or id(attention.output) not in found:
            continue
        value, _, of_value = found[id(attention.value)]
        output, readers, of_output = found[id(attention.output)]
        values, outputs, size = context.matrix(value).T, context.matrix(output), attention.head_size
        if len(readers) > 1 or values.shape[0] % size or outputs.shape[0] % values.shape[0]:
            continue
        xp, bias = library(values), attention.value.bias
        biases = values[:, 0] * 0 if bias is None else as_array(context.full(bias))
        weighted = values * xp.diag(of_value) ** 0.5
        rotations = _search(weighted, outputs, of_output, biases.reshape([-1, 1, size, 1]), pattern)
        rotations = as_array(of_first_rank(as_tensor(rotations)))
        shards = {
            id(value.weight): context.shard(value, _rotated(values, rotations).T),
            id(output.weight): context.shard(output, _rotated(outputs, rotations)),
        }
        if _use_if_equivalent(context, shards, attention, run_block):
            context.has_rotated = True
            of_output[:] = _rotated(_rotated(of_output, rotations).T, rotations)


def _use_if_equivalent(
    context: CalibrationContext,
    shards: dict[int, paddle.Tensor],
    attention: Attention,
    run: Callable[[], Any],
) -> bool:
    """A gate, a norm or an adapter between the two projections would make the rotation wrong."""
    original, results = {key: context.in_use[key] for key in shards}, []
    with hooked([attention.output], lambda *call: results.append(as_array(first_output(call[-1])))):
        run()
        context.in_use |= {key: shard.astype(original[key].dtype) for key, shard in shards.items()}
        run()
    if len(results) == 2 and ((results[0] - results[1]) ** 2).sum() <= _ROUNDING * (results[0] ** 2).sum():
        return True
    context.in_use |= original
    return False


def _search(values: Array, outputs: Array, hessian: Array, biases: Array, pattern: Pattern) -> Array:
    """Return rotations `[value heads, 1, size, size]` that lower the sum of the pruned weights' Wanda scores.

    The rows of both weights are the heads' channels. Each rotation leaves its head's bias where it is.
    """
    xp, (heads, _, size, _) = library(values), biases.shape
    blocks = xp.stack([hessian[at : at + size, at : at + size] for at in range(0, hessian.shape[0], size)])
    blocks, identity = blocks.reshape([heads, -1, size, size]), xp.eye(size, dtype=values.dtype)
    beside_bias = identity - biases * _transposed(biases) / (_by_head(biases * biases) + _TINY)
    rotations, velocity = identity + 0 * beside_bias, 0 * beside_bias
    for step in range(steps := min(size, _MOST_STEPS)):
        turned = rotations @ blocks @ _transposed(rotations)
        energies = abs((turned * identity).sum(3)[..., None])
        rows, lost = _rows_and_pruned(outputs, rotations, energies, pattern, 0)
        lost_by_row = (lost * lost).sum(3)[..., None]
        gradient = ((lost * energies) @ _transposed(rows) + lost_by_row * turned).sum(1)[:, None]
        gradient = gradient / (_by_head(lost_by_row * energies) + _TINY)
        rows, lost = _rows_and_pruned(values, rotations, 1, pattern, 1)
        gradient = gradient + _VALUE_SHARE * (lost @ _transposed(rows)) / (_by_head(lost * lost) + _TINY)
        velocity = _MOMENTUM * velocity + beside_bias @ (gradient - _transposed(gradient)) @ beside_bias
        rate = _RATE * (1 - step / steps) * (size / (_by_head(velocity * velocity) + _TINY)) ** 0.5
        # The Cayley transform turns a skew-symmetric step into a rotation.
        half = velocity * (rate / 2)
        rotations = xp.linalg.solve(identity + half, identity - half) @ rotations
    return rotations


def _rows_and_pruned(
    weight: Array, rotations: Array, energies: Any, pattern: Pattern, axis: int
) -> tuple[Array, Array]:
    """Return the rotated weight by head, and the part of it that pruning along `axis` would remove."""
    rows = rotations @ _split(weight, rotations)
    keep = unchecked_mask((rows * energies**0.5).reshape(weight.shape), pattern, axis)
    return rows, rows * (~keep).astype(rows.dtype).reshape(rows.shape)


def _rotated(matrix: Array, rotations: Array) -> Array:
    return (rotations @ _split(matrix, rotations)).reshape(matrix.shape)


def _split(matrix: Array, rotations: Array) -> Array:
    """Split the rows by value head, and then by the query heads that share it."""
    return matrix.reshape([rotations.shape[0], -1, rotations.shape[-1], matrix.shape[1]])


def _by_head(values: Array) -> Array:
    return values.sum((1, 2, 3)).reshape([-1, 1, 1, 1])


def _transposed(matrices: Array) -> Array:
    return matrices.transpose([0, 1, 3, 2])
