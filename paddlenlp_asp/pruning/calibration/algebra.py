"""Matrix operations that run in NumPy on the host and in Paddle on a device, whichever is faster there."""

from typing import Any

import numpy as np
import paddle

from ...masks.arrays import Array, is_tensor, operands


def as_array(tensor: paddle.Tensor) -> Array:
    """Return a tensor's values in float32, in the form that is fastest. It may share the tensor's memory."""
    return operands(tensor.detach().astype("float32").contiguous())[0]


def library(array: Array) -> Any:
    """Return the module whose functions take `array`. Both spell alike all that the solvers use."""
    return paddle if is_tensor(array) else np


def copy_of(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy()


def identity_like(matrix: Array) -> Array:
    return library(matrix).eye(matrix.shape[0], dtype=matrix.dtype)


def inverse_of_upper(matrix: Array) -> Array:
    """Invert an upper triangular matrix.

    On a GPU, `paddle.linalg.inv` is cuBLAS's batched routine, which is meant for small matrices.
    """
    if is_tensor(matrix):
        return paddle.linalg.triangular_solve(matrix, identity_like(matrix), upper=True)
    return np.linalg.inv(matrix)


def typical(energies: Array) -> float:
    """Return the mean of a diagonal, or 1 if every input was always zero."""
    return float(energies.mean()) or 1.0


def row_weights(rows: Array, limit: float = 1, real: Array | None = None) -> Array:
    """Return a column of 1 for each row, or less for one whose squared length is over `limit` medians.

    The first token of a Llama is a hundred times as long as the others, and would be all that counts. A row
    for which the column `real` is 0 gets 0.
    """
    lengths, xp = (rows * rows).sum(1)[:, None], library(rows)
    usual = limit * xp.median(lengths if real is None else lengths[real > 0]) + 1e-30
    weights = (usual / xp.maximum(lengths, usual)).astype(rows.dtype)
    return weights if real is None else weights * real


def kept(values: Array, keep: Array) -> Array:
    """Set the pruned values to 0.0. A plain product would leave -0.0, which stands for a kept zero."""
    return values * keep.astype(values.dtype) + 0.0
