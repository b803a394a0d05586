"""Where to clip an activation for INT8. A wide range rounds coarsely, and a narrow one cuts outliers off."""

import numpy as np

LARGEST_INT8 = 127
# Each range is that of the least error times this factor, and at most the largest value.
CALIBRATIONS = {"least error": 1.0, "least error times 1.25": 1.25, "largest value": np.inf}
# A bin for each finite bfloat16 value, so that one pass serves for values of any size.
_BINS = 0x7F80
_MAGNITUDES = (np.arange(_BINS, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)


class Histogram:
    """The magnitudes that one activation has taken.

    Each token's error counts relative to that token's size. A few tokens, such as separators, have values a
    hundred times the others', and would otherwise set a range in which most values round to zero.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS)

    def add(self, tokens: np.ndarray) -> None:
        """Count the values of `tokens`, which is `[tokens, channels]`."""
        # The upper 16 bits of a float32 are its bfloat16 value.
        bins = np.abs(tokens, dtype=np.float32).ravel().view(np.uint32) >> 16
        sizes = np.square(tokens, dtype=np.float64).mean(1)
        weights = np.repeat(1 / np.where(sizes > 0, sizes, np.inf), tokens.shape[1])
        self._counts += np.bincount(bins, weights, _BINS)[:_BINS]

    def range(self, calibration: str) -> float:
        """Return the magnitude that becomes 127."""
        if not self._counts[1:].any():
            return 1.0
        # The upper edge of the last bin that has a count.
        largest = _MAGNITUDES[np.flatnonzero(self._counts)[-1]] * (1 + 2**-7)
        best = min(largest * np.geomspace(1 / 256, 1, 100), key=self._squared_error)
        return float(min(best * CALIBRATIONS[calibration], largest))

    def noise(self, limit: float) -> float:
        """Return the squared error of INT8, relative to an ordinary value, which outliers do not inflate."""
        # An ordinary value is the 90th percentile of those that are not zero.
        below = np.cumsum(self._counts[1:])
        ordinary = _MAGNITUDES[1 + np.searchsorted(below, 0.9 * below[-1])]
        return self._squared_error(limit) / ordinary**2

    def _squared_error(self, limit: float) -> float:
        """Return the mean squared error of rounding and clipping, if `limit` becomes 127."""
        seen = np.flatnonzero(self._counts)
        values = _MAGNITUDES[seen]
        step = limit / LARGEST_INT8
        errors = np.minimum(np.rint(values / step), LARGEST_INT8) * step - values
        return errors**2 @ self._counts[seen] / (self._counts.sum() or 1)
