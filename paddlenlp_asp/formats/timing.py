"""Timing several models side by side."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

_Key = TypeVar("_Key")
_WARM_UPS, _FEWEST_TURNS, _MOST_TURNS, _SECONDS = 2, 5, 200, 1.0


def time_in_turns(runs: Mapping[_Key, Callable[[], object]]) -> dict[_Key, tuple[float, float, float]]:
    """Return the lower quartile, the median and the upper quartile of each one's time, in milliseconds.

    They take turns, so that a slow spell of the machine meets them all.
    """
    for run in [*runs.values()] * _WARM_UPS:
        run()
    turns, end = list[list[float]](), time.perf_counter() + _SECONDS * len(runs)
    while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.perf_counter() < end):
        turns.append(list(map(_milliseconds, runs.values())))
    return dict(zip(runs, map(tuple, np.percentile(turns, [25, 50, 75], 0).T.tolist()), strict=True))


def _milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - start)
