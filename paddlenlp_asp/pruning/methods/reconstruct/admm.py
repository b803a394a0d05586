"""The mask and the kept weights chosen together, by ADMM with a rising penalty.

It minimises `trace(D.T @ hessian @ D)` over N:M weights, where D is the change of the weight. That is the
error of the layer's output on the calibration data.
"""

from dataclasses import dataclass

import numpy as np

from ....masks import Pattern
from ....masks.arrays import Array
from ....masks.weights import unchecked_mask
from ...calibration.algebra import copy_of, kept, library, typical

_PENALTIES = np.geomspace(0.15, 4.0, 16).tolist()
# Over-relaxation: each step goes past the least-squares solution, so that fewer steps are needed.
_RELAXATION = 1.6
# The damping is high, because that keeps the solution from fitting the calibration data alone.
_DAMPING = 0.25
# This is relative to the median energy, which unlike the mean ignores a few huge activations.
_FLOOR = 1e-3
_STRONGEST, _ITERATIONS = 64, 4


@dataclass(frozen=True)
class Spectrum:
    """The eigensystem of a symmetric matrix whose rows and columns have been divided by `scales`."""

    scales: Array
    values: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array) -> "Spectrum":
        xp = library(matrix)
        scales = _scales(xp.diag(matrix))
        values, vectors = xp.linalg.eigh((matrix / scales / scales[:, None]).astype("float64"))
        return cls(scales, abs(values.astype(matrix.dtype)) + _DAMPING, vectors.astype(matrix.dtype))

    @classmethod
    def strongest_in(cls, rows: Array) -> "Spectrum":
        """Estimate `of(rows.T @ rows).strongest()` by subspace iteration, without that matrix."""
        xp, scales = library(rows), _scales((rows * rows).sum(0))
        rows = rows / scales
        basis = rows[: _strongest_count(min(rows.shape))].T
        for _ in range(_ITERATIONS):
            basis = xp.linalg.qr(rows.T @ (rows @ basis))[0]
        projected = rows @ basis
        values, rotation = xp.linalg.eigh(projected.T @ projected)
        return cls(scales, abs(values) + _DAMPING, basis @ rotation)

    def strongest(self) -> "Spectrum":
        """Return the part of the few largest eigenvalues."""
        count = _strongest_count(self.values.shape[0])
        return Spectrum(self.scales, self.values[-count:], copy_of(self.vectors[:, -count:]))

    def levelled(self, gradient: Array) -> Array:
        """Shrink a gradient `[inputs, outputs]` along each of these directions to the weakest one's level."""
        scaled, excess = gradient / self.scales[:, None], 1 - self.values[:1] / self.values
        scaled -= self.vectors @ (excess[:, None] * (self.vectors.T @ scaled))
        return scaled


def _scales(energies: Array) -> Array:
    return (energies + _FLOOR * (float(library(energies).median(energies)) or typical(energies))) ** 0.5


def _strongest_count(size: int) -> int:
    return max(min(_STRONGEST, size // 4), 1)


def admm(weight: Array, hessian: Spectrum, pattern: Pattern) -> Array:
    """Prune a `weight` of shape `[inputs, outputs]`."""
    scales, curvature, vectors = hessian.scales[:, None], hessian.values[:, None], hessian.vectors
    sparse = weight * scales
    pull, excess = (vectors.T @ sparse) * curvature, sparse * 0
    for before, penalty in zip(_PENALTIES[:1] + _PENALTIES, _PENALTIES, strict=False):
        excess = excess * (before / penalty)
        solved = vectors @ ((pull + penalty * (vectors.T @ (sparse - excess))) / (curvature + penalty))
        free = sparse + _RELAXATION * (solved - sparse) + excess
        sparse = kept(free, unchecked_mask(free, pattern, 0))
        excess = free - sparse
    return sparse / scales
