"""The few directions that dominate a layer's inputs.

Subspace iteration finds them. A full eigendecomposition is slow, and cuSOLVER refuses that of a wide layer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....masks.arrays import Array
from ...calibration.algebra import copy_of, library, mean_or_one

DAMPING = 0.25
"""Added to the scaled Hessian's diagonal. It is high, because that keeps a solution from overfitting."""
# This is relative to the median energy, which unlike the mean ignores a few huge activations.
_FLOOR = 1e-3
# How many directions ADMM solves exactly, and along how many a gradient is levelled.
_SOLVED = 256
_LEVELLED = 64
_ITERATIONS = 4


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

    def levelled(self, gradient: Array, axis: int = 0) -> Array:
        """Shrink a gradient, whose inputs run along `axis`, in each direction to the weakest one's level."""
        if axis:
            return self.levelled(gradient.T).T
        scaled = gradient / self.scales[:, None]
        excess = 1 - self.values[:1] / self.values
        scaled -= self.vectors @ (excess[:, None] * (self.vectors.T @ scaled))
        return scaled

    @classmethod
    def _estimated(cls, times_hessian: Callable[[Array], Array], diagonal: Array, most: int) -> "Spectrum":
        """Find up to `most` directions of the Hessian that has this `diagonal` and this product."""
        xp = library(diagonal)
        size = len(diagonal)
        median = float(xp.median(diagonal)) or mean_or_one(diagonal)
        scales = (diagonal + _FLOOR * median) ** 0.5

        def times(basis: Array) -> Array:
            return times_hessian(basis / scales[:, None]) / scales[:, None]

        shape = size, max(min(most, size // 4), 1)
        basis = xp.asarray(np.random.default_rng(0).standard_normal(shape, "float32"))
        for _ in range(_ITERATIONS):
            basis = xp.linalg.qr(times(basis))[0]
        values, rotation = xp.linalg.eigh(basis.T @ times(basis))
        return cls(scales, abs(values) + DAMPING, basis @ rotation)
