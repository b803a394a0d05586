"""Rotating each attention head's values into a basis in which less is lost to pruning.

The value projection's outputs and the output projection's inputs turn together, so the model computes the
same. That takes about a third off the error of both layers.

Rotations have the shape `[value heads, 1, size, size]`. The second axis broadcasts over the query heads that
share a value head.
"""

import paddle
from paddle import Tensor, nn

from ....masks import Pattern
from ....masks.weights import unchecked_mask
from ....parallel.sharing import joined, own_share
from ....runtime.layers import hooked
from ....runtime.outputs import first_output
from ....runtime.ranks import all_gather_objects
from ....runtime.tensors import overwrite
from ...attention import attentions_in
from ...calibration.algebra import as_rows
from ...calibration.context import CalibrationContext
from ...calibration.tracing import BlockInput, Group

# A small head needs fewer steps.
_MOST_STEPS = 60
# The angle of the first step.
_RATE = 0.2
_MOMENTUM = 0.9
# How much the value projection's relative loss counts, beside that of the output projection.
_VALUE_SHARE = 0.7
# The relative squared change of the output that rounding in half precision can explain.
_ROUNDING = 1e-3
_TINY = 1e-30


def rotate_heads(
    context: CalibrationContext, block: nn.Layer, hessians: list[tuple[Group, Tensor]], trial: BlockInput
) -> None:
    """Rotate the weights that `context` has in use, and the output projections' `hessians` in place.

    A rotation is undone unless the attention gives the same output for `trial`. A gate, a norm or an adapter
    between the two projections would make it wrong.
    """
    by_layer = {}
    for group, hessian in hessians:
        for candidate in group:
            by_layer[candidate.layer] = candidate, group, hessian
    for attention in attentions_in(block):
        if attention.value not in by_layer or attention.output not in by_layer:
            continue
        value, _, value_hessian = by_layer[attention.value]
        output, output_group, output_hessian = by_layer[attention.output]
        # The rows of both are the heads' channels.
        values = context.matrix(value).T
        outputs = context.matrix(output)
        has_whole_heads = len(values) % attention.head_size == 0 and len(outputs) % len(values) == 0
        # The rotation changes the output projection's input, which no other layer may read.
        if len(output_group) > 1 or not has_whole_heads:
            continue
        # The layer's attribute would give the value that it computes with, and not the parameter.
        bias = dict(attention.value.named_parameters()).get("bias")
        biases = paddle.zeros_like(values[:, 0]) if bias is None else context.full(bias)
        biases = biases.reshape([-1, 1, attention.head_size, 1])
        weighted_values = values * value_hessian.diag().sqrt()
        rotations = _search(weighted_values, outputs, output_hessian, biases, context.sparse.pattern)

        unrotated = dict(context.in_use)
        before = _outputs_of(attention.output, block, trial)
        context.use(value, _rotated(values, rotations).T)
        context.use(output, _rotated(outputs, rotations))
        after = _outputs_of(attention.output, block, trial)
        if all(all_gather_objects(_is_unchanged(before, after))):
            context.sparse.rotated = True
            overwrite(output_hessian, _rotated(_rotated(output_hessian, rotations).T, rotations))
        else:
            context.in_use = unrotated


def _is_unchanged(before: list[Tensor], after: list[Tensor]) -> bool:
    """Return whether a layer has run once, and its output differs by no more than rounding."""
    if len(before) != 1:
        return False
    return bool((before[0] - after[0]).square().sum() <= _ROUNDING * before[0].square().sum())


def _outputs_of(layer: nn.Layer, block: nn.Layer, trial: BlockInput) -> list[Tensor]:
    """Run `block`, and return the output of each call of its `layer`."""
    outputs = []

    def note_output(*call: Tensor) -> None:
        outputs.append(as_rows(first_output(call[-1])))

    with hooked([layer], note_output):
        trial.run(block)
    return outputs


def _search(values: Tensor, outputs: Tensor, hessian: Tensor, biases: Tensor, pattern: Pattern) -> Tensor:
    """Return rotations that lower the sum of the pruned weights' Wanda scores, by gradient descent.

    `hessian` is the output projection's. Each rotation leaves its head's bias where it is. Each rank
    searches for a share of the heads.
    """
    heads, _, size, _ = biases.shape
    head_hessians = paddle.stack(
        [hessian[at : at + size, at : at + size] for at in range(0, len(hessian), size)]
    )
    head_hessians = own_share(head_hessians.reshape([heads, -1, size, size]), 0)
    values = own_share(values, 0, size)
    outputs = own_share(outputs, 0, len(outputs) // heads)
    biases = own_share(biases, 0)
    identity = paddle.eye(size, dtype=values.dtype)
    # This projects on the directions that are orthogonal to the bias.
    projection = identity - biases * _transposed(biases) / _head_totals(biases * biases)
    velocity = 0 * projection
    rotations = identity + velocity
    steps = min(size, _MOST_STEPS)
    for step in range(steps):
        turned = rotations @ head_hessians @ _transposed(rotations)
        energies = turned.diagonal(0, 2, 3).abs()[..., None]

        # The gradient of the output projection's relative loss.
        rows, lost = _rows_and_pruned(outputs, rotations, energies.sqrt(), pattern, axis=0)
        products = lost.matmul(rows, transpose_y=True)
        lost_by_row = products.diagonal(0, 2, 3)[..., None]
        gradient = (products * energies + turned * lost_by_row).sum(1, keepdim=True)
        gradient /= _head_totals(lost_by_row * energies)
        # And that of the value projection's.
        rows, lost = _rows_and_pruned(values, rotations, 1, pattern, axis=1)
        gradient += _VALUE_SHARE * lost.matmul(rows, transpose_y=True) / _head_totals(lost.square())

        velocity = _MOMENTUM * velocity + projection @ (gradient - _transposed(gradient)) @ projection
        rate = _RATE * (1 - step / steps) * (size / _head_totals(velocity * velocity)) ** 0.5
        # The Cayley transform turns a skew-symmetric step into a rotation.
        half = velocity * (rate / 2)
        rotations = paddle.linalg.solve(identity + half, identity - half) @ rotations
    return joined(rotations, 0, heads)


def _rows_and_pruned(
    weight: Tensor, rotations: Tensor, norms: Tensor | int, pattern: Pattern, axis: int
) -> tuple[Tensor, Tensor]:
    """Return the rotated weight by head, and the part of it that pruning along `axis` would remove."""
    rows = _rotated_by_head(weight, rotations)
    keep = unchecked_mask((rows * norms).reshape(weight.shape), pattern, axis)
    return rows, rows * (~keep).astype(rows.dtype).reshape(rows.shape)


def _rotated(matrix: Tensor, rotations: Tensor) -> Tensor:
    return _rotated_by_head(matrix, rotations).reshape(matrix.shape)


def _rotated_by_head(matrix: Tensor, rotations: Tensor) -> Tensor:
    """Split the rows by value head and then by the query heads that share it, and rotate each part."""
    return rotations @ matrix.reshape([len(rotations), -1, rotations.shape[-1], matrix.shape[1]])


def _head_totals(values: Tensor) -> Tensor:
    """Return the sum for each value head, as a divisor that is never zero."""
    return values.flatten(1).sum(1).reshape([-1, 1, 1, 1]) + _TINY


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.transpose([0, 1, 3, 2])
