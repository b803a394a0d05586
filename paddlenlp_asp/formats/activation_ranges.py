"""The ranges of an activation's channels, and the factors that let one INT8 scale serve them all.

A few channels of a transformer are up to a hundred times as large as the others. With one scale for all,
the others would round to zero.
"""

import numpy as np
import paddle
from onnxruntime import InferenceSession
from tqdm import tqdm

from ..scoring.comparison import tokens_of
from ..tasks.batches import Batch
from .onnx_runtime import run_onnx

_TINY = 1e-6
# At 0 the input keeps all of the excess, and at 1 the weight gets it. From 0.5 to 0.75, the error is alike.
_SMOOTHING = 0.7


def measure_extremes(session: InferenceSession, batches: list[Batch]) -> dict[str, np.ndarray]:
    """Return two rows for each output of `session`: the least and the greatest value of each channel.

    The range between them includes zero. Padding does not count.
    """
    extremes: dict[str, np.ndarray] = {}
    for batch in tqdm(batches, desc="Calibrating", unit=" batches"):
        tokens = tokens_of(batch)
        for output, values in zip(session.get_outputs(), run_onnx(session, batch), strict=True):
            rows = tokens.without_padding(paddle.to_tensor(values))
            low, high = extremes.get(output.name, (-_TINY, _TINY))
            extremes[output.name] = np.stack([np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))])
    return extremes


def channel_peaks(extremes: np.ndarray) -> np.ndarray:
    """Return each channel's largest magnitude, and at least the median of those.

    A channel that is quiet on this text may not be so on another.
    """
    peaks = abs(extremes).max(0)
    return np.maximum(peaks, np.median(peaks))


def smoothing_factors(extremes: np.ndarray) -> np.ndarray:
    """Return what to divide each channel of a layer's input by, and to multiply its row of the weight by.

    As in SmoothQuant (Xiao et al., 2023), a large channel passes a part of its excess on to the weight.
    """
    peaks = channel_peaks(extremes)
    return (peaks / peaks.min()) ** _SMOOTHING
