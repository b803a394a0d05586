"""Settings of Paddle and of the allocator for speed. The import sets only those of `blas.py`."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import paddle
from paddle.base import core
from paddle.base.framework import flag_guard

from .blas import MAY_USE_ALL_CORES

# glibc's numbers for these two settings of `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_KEPT_BYTES = 1 << 30
_MOST_THREADS = 8


def without_views(needs_views: bool) -> AbstractContextManager[None]:
    """On a CPU, have a transpose or a slice copy its values at once inside, unless the code `needs_views`.

    Paddle's CPU kernels copy such a view anyway, and by a far slower kernel. A view that was made before
    cannot be used inside, so this is only for code that loads its own model. Training in parallel needs
    views, because Paddle shards and loads weights by writing into slices.
    """
    if paddle.get_device() == "cpu":
        return flag_guard("FLAGS_use_stride_kernel", needs_views)
    return nullcontext()


def keep_freed_memory() -> None:
    """On a CPU, have the allocator reuse the memory of large tensors, and not ask the system for each.

    This cannot be undone, so it is only for a process that is ours.
    """
    if paddle.get_device() == "cpu" and sys.platform == "linux":
        for setting in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _KEPT_BYTES)


def use_all_cores() -> None:
    """Have a single process multiply matrices on several cores, unless the user has chosen their number."""
    if MAY_USE_ALL_CORES and paddle.distributed.get_world_size() == 1:
        core.set_num_threads(min(len(os.sched_getaffinity(0)), _MOST_THREADS))


@contextmanager
def using_tensor_cores() -> Iterator[None]:
    """Have a GPU multiply float32 matrices in TF32 inside. It is for learning, and never for scoring."""
    before = core.get_cublas_switch()
    core.set_cublas_switch(True)
    try:
        yield
    finally:
        core.set_cublas_switch(before)
