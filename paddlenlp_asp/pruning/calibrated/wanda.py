"""Wanda (Sun et al., 2023): a weight counts by its magnitude times the norm of its input."""

from ...masks import Pattern
from ...masks.arrays import Array
from ...masks.weights import magnitude_mask
from .algebra import kept, typical

# Among inputs that were always zero, the magnitude decides.
_FLOOR = 1e-12


def wanda(weight: Array, energies: Array, pattern: Pattern) -> Array:
    """`weight` is `[inputs, outputs]`, and `energies` holds each input's sum of squares."""
    norms = (energies / typical(energies) + _FLOOR) ** 0.5
    return kept(weight, magnitude_mask(weight * norms[:, None], pattern, 0))
