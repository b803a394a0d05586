"""The few directions that dominate a layer's inputs.

Subspace iteration finds them. A full eigendecomposition is slow, and cuSOLVER refuses that of a wide layer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from ...calibration.algebra import column_sums, mean_or_one

DAMPING = 0.25
"""Added to the scaled Hessian's diagonal. It is high, because that keeps a solution from overfitting."""
# This is relative to the median energy, which unlike the mean ignores a few huge activations.
_FLOOR = 1e-3
# How many directions ADMM solves exactly, and along how many a gradient is levelled.
_SOLVED = 256
_LEVELLED = 128
# A single batch shows fewer.
_IN_A_BATCH = 64
_ITERATIONS = 4


@dataclass(frozen=True)
class Leveller:
    """Shrinks a weight's gradient, in each dominant direction of the inputs, to the weakest one's level."""

    directions: Tensor
    excess: Tensor

    def levelled(self, gradient: Tensor, axis: int = 0) -> Tensor:
        """Return a levelled copy of a gradient whose inputs run along `axis`."""
        if axis:
            return gradient.addmm(gradient @ self.directions.T, self.excess.T, alpha=-1.0)
        return gradient.addmm(self.excess, self.directions @ gradient, alpha=-1.0)


@dataclass(frozen=True)
class Spectrum:
    """The top of the eigensystem of a damped Hessian whose rows and columns are divided by `scales`.

    `scales` is a column, and the strongest direction comes last.
    """

    scales: Tensor
    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, hessian: Tensor) -> "Spectrum":
        """Return as many directions as `admm` needs."""
        return cls._estimated(hessian.matmul, hessian.diag(), _SOLVED)

    @classmethod
    def strongest_in(cls, rows: Tensor) -> "Spectrum":
        """Return the directions of `rows.T @ rows` that a `Leveller` needs, without forming that matrix."""
        return cls._estimated(
            lambda basis: rows.matmul(rows @ basis, transpose_x=True), column_sums(rows.square()), _IN_A_BATCH
        )

    def leveller(self) -> Leveller:
        """Return the leveller for the strongest directions."""
        values = self.values[-_LEVELLED:]
        vectors = self.vectors[:, -_LEVELLED:]
        return Leveller(
            (vectors / self.scales).T.contiguous(), vectors * self.scales * (1 - values[0] / values)
        )

    @classmethod
    def _estimated(cls, times_hessian: Callable[[Tensor], Tensor], diagonal: Tensor, most: int) -> "Spectrum":
        """Find up to `most` directions of the Hessian that has this `diagonal` and this product."""
        size = len(diagonal)
        median = float(diagonal.median()) or mean_or_one(diagonal)
        scales = (diagonal + _FLOOR * median).sqrt()[:, None]

        def times(basis: Tensor) -> Tensor:
            return times_hessian(basis / scales) / scales

        shape = size, max(min(most, size // 4), 1)
        basis = paddle.to_tensor(np.random.default_rng(0).standard_normal(shape, "float32"))
        for _ in range(_ITERATIONS):
            basis = paddle.linalg.qr(times(basis))[0]
        values, rotation = paddle.linalg.eigh(basis.matmul(times(basis), transpose_x=True))
        return cls(scales, values.abs() + DAMPING, basis @ rotation)
