"""The mask and the kept weights chosen together, by ADMM with a rising penalty.

It minimises `trace(D.T @ hessian @ D)` over N:M weights, where D is the change of the weight. That is the
error of the layer's output on the calibration data. Permuting an MLP's channels first, or refitting the
biases, lowers that error by 3% at most, so neither is done.
"""

from itertools import pairwise

import numpy as np
from paddle import Tensor

from ....masks import Pattern
from ....masks.weights import unchecked_mask
from ...calibration.algebra import masked
from .spectrum import DAMPING, Spectrum

_PENALTIES = np.geomspace(0.25, 2.0, 18).tolist()
# The curvature assumed outside the spectrum, as a share of the most there can be. Below a half it diverges.
_OTHER_CURVATURE = 0.65


def admm(weight: Tensor, hessian: Tensor, spectrum: Spectrum, pattern: Pattern) -> Tensor:
    """Prune a `weight` of shape `[inputs, outputs]`, given the `spectrum` of its `hessian`.

    Each least-squares problem gets one Newton step, which is exact only along the spectrum's directions.
    That chooses as good a mask as solving it would, and needs no factorisation.
    """
    scales = spectrum.scales
    hessian = hessian / scales / scales.T
    other = _OTHER_CURVATURE * float(spectrum.values[0])
    dense = weight * scales
    # ADMM's three variables: the least-squares solution, its N:M projection, and the scaled dual.
    solved = dense.clone()
    sparse = masked(dense, unchecked_mask(dense, pattern, 0))
    dual = dense - sparse
    for last_penalty, penalty in pairwise(_PENALTIES):
        dual.scale_(last_penalty / penalty)
        change = solved - dense
        gradient = (solved - sparse).add_(dual).scale_(penalty)
        gradient.add_(change.addmm(hessian, change, beta=DAMPING))
        corrections = spectrum.vectors * (1 / (spectrum.values + penalty) - 1 / (other + penalty))
        along = spectrum.vectors.matmul(gradient, transpose_x=True)
        solved.subtract_(gradient.addmm_(corrections, along, beta=1 / (other + penalty)))
        dual.add_(solved)
        sparse = masked(dual, unchecked_mask(dual, pattern, 0))
        dual.subtract_(sparse)
    return sparse / scales
