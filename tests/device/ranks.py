"""Real ranks, each on a simulated device of its own."""

import os
import tempfile
from multiprocessing.forkserver import ForkServer

from tests.device import simulator
from tests.ranks import on_ranks

# Paddle looks for plugins only when it is imported, so these ranks fork from a process of their own.
_SERVER = ForkServer()
_SERVER.set_forkserver_preload(["tests.device.preload"])


def on_devices(count, function, /, *args, **kwargs):
    """As `on_ranks`, with the rank's simulated device as Paddle's current one."""
    with tempfile.TemporaryDirectory() as mailbox:
        return on_ranks(
            count,
            _on_device,
            mailbox,
            function,
            *args,
            server=_SERVER,
            environment=simulator.environment(),
            **kwargs,
        )


def _on_device(mailbox, function, /, *args, **kwargs):
    import paddle

    rank = os.environ.get("PADDLE_TRAINER_ID", "0")
    os.environ.update({"SIMULATED_DEVICE_MAILBOX": mailbox, f"FLAGS_selected_{simulator.NAME}s": rank})
    paddle.set_device(f"{simulator.NAME}:{rank}")
    return function(*args, **kwargs)
