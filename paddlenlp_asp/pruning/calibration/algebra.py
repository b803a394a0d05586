"""Matrices where they are quickest to work on: in NumPy on the host, in Paddle on a device."""

from typing import Any

import numpy as np
import paddle

from ...masks.arrays import Array, is_tensor, operands


def as_array(tensor: paddle.Tensor) -> Array:
    """In float32. It may share the tensor's memory."""
    return operands(tensor.detach().astype("float32").contiguous())[0]


def library(array: Array) -> Any:
    """The module whose functions take `array`. The two spell alike all that is used here."""
    return paddle if is_tensor(array) else np


def copy_of(array: Array) -> Array:
    return array.clone() if is_tensor(array) else array.copy()


def cast_like(array: Array, other: Array) -> Array:
    return array.astype(other.dtype)


def identity_like(matrix: Array) -> Array:
    return library(matrix).eye(matrix.shape[0], dtype=matrix.dtype)


def in_float64(matrix: Array) -> Array:
    """For a factorisation. NumPy would widen a float32 matrix by itself, but Paddle does not."""
    return matrix.astype("float64")


def inverse_of_upper(matrix: Array) -> Array:
    """The inverse of an upper triangular matrix.

    On a GPU, `paddle.linalg.inv` is cuBLAS's batched routine, which is meant for small matrices.
    """
    if is_tensor(matrix):
        return paddle.linalg.triangular_solve(matrix, identity_like(matrix), upper=True)
    return np.linalg.inv(matrix)


def typical(energies: Array) -> float:
    """The mean of a diagonal, or 1 if no input was ever other than zero."""
    return float(energies.mean()) or 1.0


def kept(values: Array, keep: Array) -> Array:
    """With 0.0 for the pruned. A product would leave -0.0, which stands for a kept zero."""
    return values * cast_like(keep, values) + 0.0
