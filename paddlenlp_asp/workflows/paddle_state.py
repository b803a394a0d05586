"""A clean state of Paddle for a workflow to run in."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

from ..errors import ASPError, explaining, needs_attention, require_paddle
from ..runtime.patching import patch, replaced, run_after

owns_process = ContextVar("owns_process", default=False)
"""Whether a command is running, which unlike a function may change the process for good."""


@contextmanager
def using_paddle(device: str | None = "cpu", dtype: str = "float32", trains: bool = False) -> Iterator[None]:
    """Give Paddle the state of a new process, on `device`, and restore the caller's state afterwards.

    For None, the device stays as it is. `dtype` is only checked against the device. `trains` says
    that a Trainer runs inside.
    """
    try:
        require_paddle()
    except ImportError as error:
        raise ASPError(str(error)) from None
    with ExitStack() as stack:
        # Some of the libraries configure the root logger when they are imported.
        stack.enter_context(replaced(logging.root, "handlers", list(logging.root.handlers)))
        stack.callback(logging.root.setLevel, logging.root.level)
        import paddle
        from paddlenlp.utils.log import logger

        from ..patches.slow_kernels import avoiding_slow_kernels
        from ..runtime.random_state import own_random_state
        from ..runtime.speed import keep_freed_memory, use_all_cores, without_views

        # They also put filters of their own in front.
        warnings.simplefilter("ignore")
        log = logger.logger
        stack.callback(log.setLevel, log.level)
        log.setLevel("WARNING")
        stack.enter_context(replaced(log, "filters", [*log.filters, needs_attention]))

        stack.callback(paddle.set_default_dtype, paddle.get_default_dtype())
        paddle.set_default_dtype("float32")
        stack.callback(paddle.set_device, paddle.get_device())
        with explaining(f"Cannot use the device {device!r}", ValueError):
            paddle.set_device(device or paddle.get_device())
        if dtype != "float32" and paddle.get_device() == "cpu":
            raise ASPError(f"Paddle cannot compute {dtype} on a CPU. Omit --dtype.")
        use_all_cores()
        if owns_process.get():
            keep_freed_memory()
        stack.enter_context(avoiding_slow_kernels())
        needs_views = trains and paddle.distributed.get_world_size() > 1
        with (
            without_views(needs_views),
            own_random_state(0),
            paddle.utils.unique_name.guard(),
            paddle.enable_grad(),
        ):
            yield


def join_ranks() -> None:
    """Under Paddle's launcher, join the other processes, so that they share the work."""
    from paddle import distributed
    from paddle.distributed import parallel_helper

    from ..cpu_backend import enable_cpu_parallel

    if distributed.get_world_size() > 1 and not distributed.is_initialized():
        enable_cpu_parallel()
        distributed.init_parallel_env()
        # Training arguments set their groups up only if Paddle seems not to have joined, and join again.
        mark = partial(patch, parallel_helper, "__parallel_ctx__clz__")
        mark(None)
        run_after(distributed, "init_parallel_env", lambda *_, **__: mark(True))


def is_first_rank() -> bool:
    """Return False in all but one of the launcher's processes. It needs no Paddle."""
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"
