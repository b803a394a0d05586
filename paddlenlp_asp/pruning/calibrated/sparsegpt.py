"""SparseGPT (Frantar and Alistarh, 2023): prune input by input, and let the later inputs make up for it."""

from ...masks import Pattern
from ...masks.arrays import Array
from ...masks.weights import magnitude_mask
from .algebra import copy_of, identity_like, kept, library, typical

_DAMPING = 0.01
# Inputs whose corrections reach the rest of the weight in one matrix product.
_PANEL = 64


def inverse_factor(gram: Array) -> Array:
    """The upper triangular U for which `U.T @ U` is the inverse of the damped `gram`."""
    xp = library(gram)
    damped = gram / typical(xp.diag(gram)) + _DAMPING * identity_like(gram)
    # Factoring in reverse order gives the inverse of U, which spares inverting the matrix itself first.
    return xp.linalg.inv(xp.flip(xp.linalg.cholesky(xp.flip(damped, (0, 1))), (0, 1)))


def sparsegpt(weight: Array, factor: Array, pattern: Pattern) -> Array:
    """`weight` is `[inputs, outputs]`, and `factor` the `inverse_factor` of its inputs' Gram matrix."""
    xp, m = library(weight), pattern.m
    weight, pivots, inputs = copy_of(weight), xp.diag(factor), weight.shape[0]
    panel = max(_PANEL // m, 1) * m
    for start in range(0, inputs, panel):
        stop, errors = min(start + panel, inputs), []
        for row in range(start, stop):
            if row % m == 0:
                keep = magnitude_mask(weight[row : row + m] / pivots[row : row + m, None], pattern, 0)
            remaining = kept(weight[row], keep[row % m])
            errors.append((weight[row] - remaining) / pivots[row])
            weight[row] = remaining
            if row + 1 < stop:
                weight[row + 1 : stop] -= factor[row, row + 1 : stop, None] * errors[-1]
        if stop < inputs:
            weight[stop:] -= factor[start:stop, stop:].T @ xp.stack(errors)
    return weight
