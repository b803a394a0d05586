"""Drawing random numbers without disturbing those of a run."""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import paddle
from paddle.io.dataloader import fetcher

from .patching import run_inside

# By the id of a loader's data set.
_LOCKS: dict[int, AbstractContextManager[object]] = {}


def loader_lock(loader: paddle.io.DataLoader) -> AbstractContextManager[object]:
    """Return the lock that this loader's thread holds while it makes a batch.

    The thread of a stream takes none, because a stream may wait for any length of time.
    """
    if not _LOCKS:
        run_inside(fetcher._MapDatasetFetcher, "fetch", _lock_of_fetcher)
    return _LOCKS.setdefault(id(getattr(loader, "dataset", None)), threading.RLock())


def _lock_of_fetcher(
    self: fetcher._MapDatasetFetcher, *_: object, **__: object
) -> AbstractContextManager[object]:
    return _LOCKS.get(id(self.dataset), nullcontext())


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Seed Python and NumPy inside, and restore their random states and Paddle's afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    paddle_states = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for device, state in paddle_states.items():
            paddle.set_rng_state(state, device)
