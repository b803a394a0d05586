"""The mask and the kept weights chosen together, by ADMM with a rising penalty.

It minimises `trace(D.T @ hessian @ D)` over N:M weights, where D is the change of the weight. That is the
error of the layer's output on the calibration data. Permuting an MLP's channels first, or refitting the
biases, lowers that error by 3% at most, so neither is done.
"""

import numpy as np

from ....masks import Pattern
from ....masks.arrays import Array
from ....masks.weights import unchecked_mask
from ...calibration.algebra import masked
from .spectrum import DAMPING, Spectrum

_PENALTIES = np.geomspace(0.25, 2.0, 18).tolist()
# The curvature assumed outside the spectrum, as a share of the most there can be. Below a half it diverges.
_OTHER_CURVATURE = 0.65


def admm(weight: Array, hessian: Array, spectrum: Spectrum, pattern: Pattern) -> Array:
    """Prune a `weight` of shape `[inputs, outputs]`, given the `spectrum` of its `hessian`.

    Each least-squares problem gets one Newton step, which is exact only along the spectrum's directions.
    That chooses as good a mask as solving it would, and needs no factorisation.
    """
    scales = spectrum.scales[:, None]
    curvature = spectrum.values[:, None]
    other = _OTHER_CURVATURE * curvature[:1]
    dense = weight * scales
    # ADMM's three variables: the least-squares solution, its N:M projection, and the scaled dual.
    solved = dense
    sparse = dense
    dual = dense * 0
    last_penalty = _PENALTIES[0]
    for penalty in _PENALTIES:
        dual *= last_penalty / penalty
        last_penalty = penalty
        change = solved - dense
        gradient = (
            hessian @ (change / scales) / scales + DAMPING * change + penalty * (solved - sparse + dual)
        )
        correction = (1 / (curvature + penalty) - 1 / (other + penalty)) * (spectrum.vectors.T @ gradient)
        solved = solved - gradient / (other + penalty) - spectrum.vectors @ correction
        free = solved + dual
        sparse = masked(free, unchecked_mask(free, pattern, 0))
        dual = free - sparse
    return sparse / scales
