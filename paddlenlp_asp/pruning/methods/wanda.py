"""Wanda (Sun et al., 2023): a weight counts by its magnitude times the norm of its input."""

from collections.abc import Callable
from functools import partial

from paddle import Tensor

from ...masks import Pattern
from ...masks.weights import magnitude_mask
from ..calibration.algebra import masked, mean_or_one
from .base import Method

# Among inputs that were always zero, the magnitude decides.
_FLOOR = 1e-12


class Wanda(Method):
    """Chooses the mask, and leaves the kept weights as they are."""

    diagonal_hessian = True

    def solver(self, hessian: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(wanda, energies=hessian, pattern=self.pattern)


def wanda(weight: Tensor, energies: Tensor, pattern: Pattern) -> Tensor:
    """Prune a `weight` of shape `[inputs, outputs]`. `energies` holds each input's sum of squares."""
    norms = (energies / mean_or_one(energies) + _FLOOR) ** 0.5
    return masked(weight, magnitude_mask(weight * norms[:, None], pattern, 0))
