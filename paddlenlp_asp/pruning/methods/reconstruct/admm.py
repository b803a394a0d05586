"""The mask and the kept weights chosen together, by ADMM with a rising penalty.

It minimises `trace(D.T @ hessian @ D @ fisher)` over N:M weights, where D is the change of the weight. That
is the error of the layer's output on the calibration data, weighted by its effect on the model's output.
"""

from dataclasses import dataclass

import numpy as np

from ....masks import Pattern
from ....masks.arrays import Array
from ....masks.weights import unchecked_mask
from ...calibration.algebra import kept, library, typical

_PENALTIES = np.geomspace(0.15, 4.0, 24).tolist()
# The damping is high, because that keeps the solution from fitting the calibration data alone.
_DAMPING = 0.2
# This is relative to the median energy, which unlike the mean ignores a few huge activations.
_FLOOR = 1e-3


@dataclass(frozen=True)
class Spectrum:
    """The eigensystem of a symmetric matrix whose rows and columns have been divided by `scales`."""

    scales: Array
    values: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array, damping: float = _DAMPING) -> "Spectrum":
        xp = library(matrix)
        energies = xp.diag(matrix)
        scales = (energies + _FLOOR * (float(xp.median(energies)) or typical(energies))) ** 0.5
        values, vectors = xp.linalg.eigh((matrix / scales / scales[:, None]).astype("float64"))
        return cls(scales, abs(values.astype(matrix.dtype)) + damping, vectors.astype(matrix.dtype))


def admm(weight: Array, hessian: Spectrum, fisher: Spectrum | None, pattern: Pattern) -> Array:
    """Prune a `weight` of shape `[inputs, outputs]`. Without `fisher`, all outputs count alike."""
    scales, curvature = hessian.scales[:, None], hessian.values[:, None]
    if fisher:
        scales, curvature = scales * fisher.scales, curvature * fisher.values

    def rotated(matrix: Array) -> Array:
        return hessian.vectors.T @ (matrix @ fisher.vectors if fisher else matrix)

    def rotated_back(matrix: Array) -> Array:
        return hessian.vectors @ (matrix @ fisher.vectors.T if fisher else matrix)

    sparse = weight * scales
    pull, excess = rotated(sparse) * curvature, sparse * 0
    for before, penalty in zip(_PENALTIES[:1] + _PENALTIES, _PENALTIES, strict=False):
        excess = excess * (before / penalty)
        free = rotated_back((pull + penalty * rotated(sparse - excess)) / (curvature + penalty)) + excess
        sparse = kept(free, unchecked_mask(free, pattern, 0))
        excess = free - sparse
    return sparse / scales
