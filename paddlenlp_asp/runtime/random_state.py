"""Drawing random numbers without disturbing those of a run."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle.io.dataloader import fetcher

from .patching import wrap

# By the id of a loader's data set.
_LOCKS: dict[int, Any] = {}


def loader_lock(loader: Any) -> Any:
    """Return the lock that this loader's thread holds while it makes a batch.

    The thread of a stream takes none, because a stream may wait for any length of time.
    """
    if not _LOCKS:
        wrap(fetcher._MapDatasetFetcher, "fetch", _fetch_with_lock)
    return _LOCKS.setdefault(id(getattr(loader, "dataset", None)), threading.RLock())


def _fetch_with_lock(fetch: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    with _LOCKS.get(id(self.dataset)) or nullcontext():
        return fetch(self, *args, **kwargs)


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Seed Python and NumPy inside, and restore their random states and Paddle's afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    paddles = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for device, state in paddles.items():
            paddle.set_rng_state(state, device)
