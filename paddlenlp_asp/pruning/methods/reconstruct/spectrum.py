"""The few directions that dominate a layer's inputs.

Subspace iteration finds them. A full eigendecomposition is slow, and cuSOLVER refuses that of a wide layer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....masks.arrays import Array
from ...calibration.algebra import copy_of, library, typical

DAMPING = 0.25
"""It is high, because that keeps a solution from fitting the calibration data alone."""
# This is relative to the median energy, which unlike the mean ignores a few huge activations.
_FLOOR = 1e-3
_SOLVED, _LEVELLED, _ITERATIONS = 256, 64, 4


@dataclass(frozen=True)
class Spectrum:
    """The top of the eigensystem of a damped Hessian whose rows and columns are divided by `scales`."""

    scales: Array
    values: Array
    vectors: Array

    @classmethod
    def of(cls, hessian: Array) -> "Spectrum":
        """Return as many directions as `admm` needs."""
        return cls._estimated(hessian.__matmul__, library(hessian).diag(hessian), _SOLVED)

    @classmethod
    def strongest_in(cls, rows: Array) -> "Spectrum":
        """Return `of(rows.T @ rows).strongest()`, without forming that matrix."""
        return cls._estimated(lambda basis: rows.T @ (rows @ basis), (rows * rows).sum(0), _LEVELLED)

    def strongest(self) -> "Spectrum":
        """Return the part that levels gradients."""
        return Spectrum(self.scales, self.values[-_LEVELLED:], copy_of(self.vectors[:, -_LEVELLED:]))

    def levelled(self, gradient: Array) -> Array:
        """Shrink a gradient `[inputs, outputs]` along each of these directions to the weakest one's level."""
        scaled, excess = gradient / self.scales[:, None], 1 - self.values[:1] / self.values
        scaled -= self.vectors @ (excess[:, None] * (self.vectors.T @ scaled))
        return scaled

    @classmethod
    def _estimated(cls, times_hessian: Callable[[Array], Array], diagonal: Array, most: int) -> "Spectrum":
        xp, size = library(diagonal), diagonal.shape[0]
        scales = (diagonal + _FLOOR * (float(xp.median(diagonal)) or typical(diagonal))) ** 0.5

        def times(basis: Array) -> Array:
            return times_hessian(basis / scales[:, None]) / scales[:, None]

        shape = size, max(min(most, size // 4), 1)
        basis = xp.asarray(np.random.default_rng(0).standard_normal(shape, "float32"))
        for _ in range(_ITERATIONS):
            basis = xp.linalg.qr(times(basis))[0]
        values, rotation = xp.linalg.eigh(basis.T @ times(basis))
        return cls(scales, abs(values) + DAMPING, basis @ rotation)
