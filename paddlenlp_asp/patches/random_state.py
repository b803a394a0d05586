"""Restores the random state on a machine that sees another number of devices than the one that saved it.

PaddleNLP saves a state for every visible device, and raises unless it finds as many again. So a run of one
machine with 8 GPUs could not resume on two with 4, nor a CPU's checkpoint on a machine with GPUs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer import trainer as trainer_module

from .patching import Overlay, replaced


@contextmanager
def restoring_on_any_devices(args: TrainingArguments, checkpoint: str | None) -> Iterator[None]:
    """Hide the devices from the Trainer's `_load_rng_state` inside, and restore their states afterwards."""
    core = Overlay(paddle.base.core, is_compiled_with_cuda=lambda: False, is_compiled_with_xpu=lambda: False)
    no_plugins = Overlay(paddle, device=Overlay(paddle.device, get_all_custom_device_type=lambda: []))
    restore = partial(_restore_devices, paddle.set_rng_state, args.process_index)
    with (
        replaced(trainer_module, "core", core),
        replaced(trainer_module, "paddle", no_plugins),
        # Fleet's tracker of the tensor-parallel generators holds a state for each device too.
        replaced(paddle, "set_rng_state", restore),
    ):
        yield
    if checkpoint and paddle.get_device() != "cpu":
        restore(_saved_device_states(args, checkpoint))


def _saved_device_states(args: TrainingArguments, checkpoint: str) -> list[Any]:
    """Return this rank's state for each device that it saw, or none if the number of ranks has changed."""
    path = Path(checkpoint, f"rng_state_{args.world_size}.pth" if args.world_size > 1 else "rng_state.pth")
    by_rank: list[list[Any]] = [[]] * args.world_size
    if args.process_index == 0 and path.is_file():
        saved = paddle.load(str(path), return_numpy=True)
        by_rank = [states["cuda"] for states in (saved if args.world_size > 1 else [saved])]
    if args.world_size > 1:
        paddle.distributed.broadcast_object_list(by_rank, 0)
    return by_rank[args.process_index]


def _restore_devices(set_states: Callable[..., None], rank: int, saved: list[Any]) -> None:
    states = paddle.get_rng_state()
    if len(saved) == len(states):
        states = saved
    elif saved:
        # The launcher deals out a machine's devices in the order of its ranks.
        states[int(paddle.get_device().partition(":")[2] or 0)] = saved[rank % len(saved)]
    set_states(states)
