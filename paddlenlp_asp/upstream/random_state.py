"""Restores the random state on a machine that sees another number of devices than the one that saved it.

PaddleNLP saves a state for every visible device, and raises unless it finds as many again. So a run of one
machine with 8 GPUs could not resume on two with 4, nor a CPU's checkpoint on a machine with GPUs.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer import trainer as trainer_module

from .patching import Overlay, replaced, wrap


def resume_on_any_devices(trainer: Trainer) -> None:
    def load(original: Callable[..., None], checkpoint: str | None) -> None:
        core = Overlay(
            trainer_module.core, is_compiled_with_cuda=lambda: False, is_compiled_with_xpu=lambda: False
        )
        no_plugins = Overlay(paddle, device=Overlay(paddle.device, get_all_custom_device_type=lambda: []))
        with replaced(trainer_module, "core", core), replaced(trainer_module, "paddle", no_plugins):
            original(checkpoint)
        if checkpoint and paddle.get_device() != "cpu":
            _restore_devices(_saved_device_states(trainer.args, checkpoint), trainer.args.process_index)

    wrap(trainer, "_load_rng_state", load)


def _saved_device_states(args: TrainingArguments, checkpoint: str) -> list[Any]:
    """This rank's state for each device that it saw. There are none if the number of ranks has changed."""
    path = Path(checkpoint, f"rng_state_{args.world_size}.pth" if args.world_size > 1 else "rng_state.pth")
    by_rank: list[list[Any]] = [[]] * args.world_size
    if args.process_index == 0 and path.is_file():
        saved = paddle.load(str(path), return_numpy=True)
        by_rank = [states["cuda"] for states in (saved if args.world_size > 1 else [saved])]
    if args.world_size > 1:
        paddle.distributed.broadcast_object_list(by_rank, 0)
    return by_rank[args.process_index]


def _restore_devices(saved: list[Any], rank: int) -> None:
    states = paddle.get_rng_state()
    if len(saved) == len(states):
        states = saved
    elif saved:
        # The launcher deals out a machine's devices in the order of its ranks.
        states[int(paddle.get_device().partition(":")[2])] = saved[rank % len(saved)]
    paddle.set_rng_state(states)
