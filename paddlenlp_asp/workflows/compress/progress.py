"""The stage that a run is in, and the time that it has left."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

# In their order. Each is a stage's rough cost for one token, in forward passes.
_COSTS = {"scoring": 1, "pruning": 15, "recovering": 5, "exporting": 3, "reporting": 5}


class Progress:
    """Estimates the time that is left, from the stages that have run and the `tokens` of each stage."""

    def __init__(self, **tokens: int) -> None:
        self.tokens = tokens
        self._seconds = 0.0
        self._passes = 0

    @contextmanager
    def stage(self, kind: str, title: str) -> Iterator[None]:
        """Print `title` with the time that is left, and time the block as a stage of this `kind`."""
        kinds = list(_COSTS)
        passes_left = [_COSTS[name] * self.tokens[name] for name in kinds[kinds.index(kind) :]]
        if self._passes:
            minutes = math.ceil(sum(passes_left) * self._seconds / self._passes / 60)
            title += f". About {minutes:,} min left"
            if kind != "reporting":
                title += ", if this attempt succeeds"
        print(f"{title}.")
        start = time.monotonic()
        yield
        self._seconds += time.monotonic() - start
        self._passes += passes_left[0]
