"""Hooks into how PaddleNLP saves a model, and how it writes the shards of a unified checkpoint.

PaddleNLP copies every host tensor once more. Its `async_save` processes do not report when they are done, and
they keep a rank that has failed from exiting.
"""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import paddle
from paddle import nn
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.unified_checkpoint import UnifiedCheckpointHandler, load_save_single_card
from paddlenlp.trainer.unified_checkpoint.async_handler import quant_unified_optimizer
from paddlenlp.transformers import PretrainedModel
from safetensors.numpy import save_file

from ..errors import naming_write_errors
from ..masks.arrays import to_host
from ..runtime.patching import patch, run_before, run_inside, wrapped
from ..runtime.tensors import host_copy

State = Mapping[str, paddle.Tensor]
AroundSave = Callable[[nn.Layer, Path, State | None], AbstractContextManager[None]]
Work = Callable[[], None]


@functools.cache
def around_every_save(context: AroundSave) -> None:
    """Run each save inside `context(model, folder, state_dict)`. None stands for the model's own weights.

    A second call with the same `context` changes nothing.
    """

    def around_pretrained(
        model: PretrainedModel,
        save_dir: str,
        is_main_process: bool = True,
        state_dict: State | None = None,
        *_: object,
        **__: object,
    ) -> AbstractContextManager[None]:
        return context(model, Path(save_dir), state_dict)

    def around_unified(
        handler: object, model: nn.Layer, optimizer: object, output_dir: str, signal_dir: object = None
    ) -> AbstractContextManager[None]:
        return context(model, Path(output_dir), None)

    run_inside(PretrainedModel, "save_pretrained", around_pretrained)
    run_inside(UnifiedCheckpointHandler, "save_unified_checkpoint", around_unified)


def write_shards_through(trainer: Trainer, submit: Callable[[Work, str, bool], None], settle: Work) -> None:
    """Give `submit` each write, its path and whether to wait for it. Call `settle` when training ends."""
    if not trainer.args.unified_checkpoint:
        return
    handler = trainer.unified_checkpoint_handler

    def save(
        state_dict: State,
        path: str,
        signal_path: str = "",
        is_sync: bool = True,
        state_dict_type: str = "model_weight",
        ckpt_quant_stage: str = "O0",
    ) -> None:
        if not is_sync:
            # Training goes on during the write, and must not change what is being written.
            state_dict = {key: host_copy(value) for key, value in state_dict.items()}
        arrays = {key: to_host(value) for key, value in state_dict.items()}

        def write() -> None:
            ready = arrays
            if state_dict_type == "optimizer_weight" and ckpt_quant_stage != "O0":
                ready = quant_unified_optimizer(arrays, state_dict_type, ckpt_quant_stage, not is_sync)
            save_file(ready, path, metadata={"format": "np"})
            if not is_sync:
                rank = handler.async_handler.global_rank
                paddle.save(rank, os.path.join(signal_path, f".{state_dict_type}.done.{rank}"))

        submit(write, path, is_sync)

    patch(handler.async_handler, "_file_save_async_or_sync", save)
    run_before(handler, "unlink_shared_memory", settle)


def naming_single_rank_files() -> AbstractContextManager[None]:
    """Name the file in a failed write of a lone process, which does not go through the handler."""

    def named(save: Callable[[State, str], None], state_dict: State, path: str) -> None:
        with naming_write_errors(path):
            save(state_dict, path)

    return wrapped(load_save_single_card, "save_file_sync", named)
