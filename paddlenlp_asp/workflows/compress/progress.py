"""The stage that a run is in, and the time that it has left."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

# In their order. Each is a stage's rough cost for one token, in forward passes.
_COSTS = {"scoring": 1, "pruning": 15, "recovering": 5, "exporting": 3, "reporting": 5}


class Progress:
    """It learns the machine's speed from the stages that have run. `tokens` has the tokens of each stage."""

    def __init__(self, **tokens: int) -> None:
        self.tokens = tokens
        self._seconds = self._passes = 0.0

    @contextmanager
    def stage(self, kind: str, title: str) -> Iterator[None]:
        passes = [cost * self.tokens[name] for name, cost in _COSTS.items()][list(_COSTS).index(kind) :]
        if self._passes:
            minutes = math.ceil(sum(passes) * self._seconds / self._passes / 60)
            title += f". About {minutes:,} min left" + (
                "" if kind == "reporting" else ", if this attempt succeeds"
            )
        print(f"{title}.", file=sys.stderr)
        start = time.monotonic()
        yield
        self._seconds, self._passes = self._seconds + time.monotonic() - start, self._passes + passes[0]
