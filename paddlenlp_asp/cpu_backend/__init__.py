"""The CPU backend: what Paddle's CPU build lacks to run its own parallel modes and mixed precision."""

import functools
import os

import paddle

from .. import patches as patches  # It checks the versions.
from . import collectives, device_guards, half_precision, operations, send_recv, subgroups


def enable_cpu_parallel() -> None:
    """Let Paddle's parallel modes and mixed precision run on CPU ranks. On a GPU it does nothing.

    Call it before the process group is set up, which `TrainingArguments` does.
    """
    if paddle.get_device() == "cpu":
        _install()


@functools.cache
def _install() -> None:
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
    for fix in subgroups, collectives, send_recv, operations, device_guards, half_precision:
        fix.install()
