"""Matrix operations that run in NumPy on the host and in Paddle on a device, whichever is faster there."""

from types import ModuleType

import numpy as np
import paddle

from ...masks.arrays import Array, is_tensor, operands


def as_array(tensor: paddle.Tensor) -> Array:
    """Return a tensor's values in float32, in the form that is fastest. It may share the tensor's memory."""
    return operands(tensor.detach().astype("float32").contiguous())[0]


def as_rows(states: paddle.Tensor) -> Array:
    """Return `as_array(states)` with a row for each token."""
    return as_array(states).reshape([-1, states.shape[-1]])


def library(array: Array) -> ModuleType:
    """Return the module whose functions take `array`. Both spell alike all that the solvers use."""
    return paddle if is_tensor(array) else np


def copy_of(array: Array) -> Array:
    """Return a copy that shares no memory with `array`."""
    return array.clone() if is_tensor(array) else array.copy()


def identity_like(matrix: Array) -> Array:
    """Return the identity matrix of the same size, dtype and library."""
    return library(matrix).eye(len(matrix), dtype=matrix.dtype)


def inverse_of_upper(matrix: Array) -> Array:
    """Invert an upper triangular matrix.

    On a GPU, `paddle.linalg.inv` is cuBLAS's batched routine, which is meant for small matrices.
    """
    if is_tensor(matrix):
        return paddle.linalg.triangular_solve(matrix, identity_like(matrix), upper=True)
    return np.linalg.inv(matrix)


def mean_or_one(squares: Array) -> float:
    """Return the mean of `squares` as a divisor: it is 1 if they are all zero."""
    return float(squares.mean()) or 1.0


def row_weights(rows: Array, limit: float = 1, real: Array | None = None) -> Array:
    """Return a column with a weight for each row: 1, or less if its squared length is over `limit` medians.

    The first token of a Llama is a hundred times as long as the others, and would be all that counts. A row
    for which the column `real` is 0 gets 0.
    """
    xp = library(rows)
    lengths = (rows * rows).sum(1)[:, None]
    real_lengths = lengths if real is None else lengths[real > 0]
    longest = limit * xp.median(real_lengths) + 1e-30
    weights = (longest / xp.maximum(lengths, longest)).astype(rows.dtype)
    return weights if real is None else weights * real


def masked(values: Array, keep: Array) -> Array:
    """Return `values` with 0.0 where pruned. A plain product would leave -0.0, which means a kept zero."""
    return values * keep.astype(values.dtype) + 0.0
