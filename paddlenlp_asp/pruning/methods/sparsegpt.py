"""SparseGPT (Frantar and Alistarh, 2023): prune input by input, and let the later inputs make up for it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...errors import ASPError
from ...masks import Pattern
from ...masks.arrays import Array
from ...masks.weights import is_finite, unchecked_mask
from ..calibration.algebra import copy_of, identity_like, inverse_of_upper, library, masked, mean_or_one
from .base import Method

# Rounding can leave a Hessian indefinite, and then the next damping is tried.
_DAMPINGS = (0.01, 0.1, 1.0)
# Inputs whose corrections reach the rest of the weight in one matrix product.
_PANEL = 64


class SparseGPT(Method):
    """Chooses the mask, and changes the kept weights to make up for the pruned ones."""

    def solver(self, hessian: Array) -> Callable[[Array], Array]:
        return partial(sparsegpt, factor=inverse_factor(hessian), pattern=self.pattern)


def inverse_factor(hessian: Array) -> Array:
    """Return the upper triangular U for which `U.T @ U` is the inverse of the damped `hessian`."""
    xp = library(hessian)
    # Factoring in reverse order gives the inverse of U, which spares inverting the matrix itself first.
    backwards = xp.flip(hessian / mean_or_one(xp.diag(hessian)), (0, 1))
    for damping in _DAMPINGS:
        # A failure is a ValueError in NumPy and on a CPU, and a RuntimeError or NaN on a GPU.
        with suppress(ValueError, RuntimeError):
            lower = xp.linalg.cholesky((backwards + damping * identity_like(hessian)).astype("float64"))
            if is_finite(lower):
                return inverse_of_upper(xp.flip(lower, (0, 1))).astype(hessian.dtype)
    raise ASPError("sparsegpt cannot factorise the Hessian of a layer's inputs. Try another method.")


def sparsegpt(weight: Array, factor: Array, pattern: Pattern) -> Array:
    """Prune a `weight` of shape `[inputs, outputs]`, given the `inverse_factor` of its Hessian."""
    xp = library(weight)
    m = pattern.m
    weight = copy_of(weight)
    pivots = xp.diag(factor)
    inputs = len(weight)
    panel = max(_PANEL // m, 1) * m
    for start in range(0, inputs, panel):
        stop = min(start + panel, inputs)
        errors = []
        for row in range(start, stop):
            if row % m == 0:
                keep = unchecked_mask(weight[row : row + m] / pivots[row : row + m, None], pattern, 0)
            remaining = masked(weight[row], keep[row % m])
            errors.append((weight[row] - remaining) / pivots[row])
            weight[row] = remaining
            if row + 1 < stop:
                weight[row + 1 : stop] -= factor[row, row + 1 : stop, None] * errors[-1]
        if stop < inputs:
            weight[stop:] -= factor[start:stop, stop:].T @ xp.stack(errors)
    return weight
