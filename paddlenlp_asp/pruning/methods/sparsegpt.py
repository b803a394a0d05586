"""SparseGPT (Frantar and Alistarh, 2023): prune input by input, and let the later inputs make up for it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import paddle
from paddle import Tensor

from ...errors import ASPError
from ...masks import Pattern
from ...masks.weights import is_finite, unchecked_mask
from ..calibration.algebra import masked, mean_or_one
from .base import Method

# Rounding can leave a Hessian indefinite, and then the next damping is tried.
_DAMPINGS = (0.01, 0.1, 1.0)
# Inputs whose corrections reach the rest of the weight in one matrix product.
_PANEL = 32


class SparseGPT(Method):
    """Chooses the mask, and changes the kept weights to make up for the pruned ones."""

    def solver(self, hessian: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(sparsegpt, factor=inverse_factor(hessian), pattern=self.pattern)


def inverse_factor(hessian: Tensor) -> Tensor:
    """Return the upper triangular U for which `U.T @ U` is the inverse of the damped `hessian`."""
    # Factoring in reverse order gives the inverse of U, which spares inverting the matrix itself first.
    backwards = (hessian / mean_or_one(hessian.diag())).flip([0, 1]).astype("float64")
    identity = paddle.eye(len(hessian), dtype="float64")
    for damping in _DAMPINGS:
        # A failure is a ValueError on a CPU, and a RuntimeError or NaN on a GPU.
        with suppress(ValueError, RuntimeError):
            lower = paddle.linalg.cholesky(backwards + damping * identity)
            if is_finite(lower):
                # On a GPU, `linalg.inv` is cuBLAS's batched routine, which is meant for small matrices.
                return paddle.linalg.triangular_solve(lower.flip([0, 1]), identity).astype(hessian.dtype)
    raise ASPError("sparsegpt cannot factorise the Hessian of a layer's inputs. Try another method.")


def sparsegpt(weight: Tensor, factor: Tensor, pattern: Pattern) -> Tensor:
    """Prune a `weight` of shape `[inputs, outputs]`, given the `inverse_factor` of its Hessian."""
    m = pattern.m
    size = max(_PANEL // m, 1) * m
    pruned = []
    for start in range(0, len(factor), size):
        stop = start + size
        # `weight` has the rows from `start` on.
        panel = weight[:size]
        panel_factor = factor[start:stop, start:stop]
        pivots = panel_factor.diag()[:, None]
        errors = []
        for row in range(len(panel)):
            if row % m == 0:
                keep = unchecked_mask(panel[row : row + m] / pivots[row : row + m], pattern, 0)
            pruned.append(masked(panel[row], keep[row % m]))
            errors.append((panel[row] - pruned[-1]) / pivots[row])
            panel = panel - panel_factor[row].outer(errors[-1])
        if stop < len(factor):
            weight = weight[size:] - factor[start:stop, stop:].T @ paddle.stack(errors)
    return paddle.stack(pruned)
