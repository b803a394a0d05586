"""Fixes PaddleNLP's `AutoTrainer` on Paddle 3.3.

- It imports `paddle.distributed.checkpoint`, which has moved.
- It hands a nested state to a loader that takes a flat one.
- On a resume it miscounts an epoch's steps under accumulation, and shuffles as in the first epoch.
- Every rank writes the files that all share, at the same time.
- It never deletes an old checkpoint, and never loads the best one.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import paddle
from paddle.distributed.flex_checkpoint.dcp.utils import flatten_state_dict
from paddlenlp.trainer import Trainer, TrainerState, TrainingArguments

from .patching import Overlay, replaced


def auto_trainer_class() -> Any:
    old, new = "paddle.distributed.checkpoint", "paddle.distributed.flex_checkpoint.dcp"
    moved = {old + sub: import_module(new + sub) for sub in ("", ".load_state_dict", ".metadata", ".utils")}
    missing = moved.keys() - sys.modules.keys()
    sys.modules.update({name: moved[name] for name in missing})
    try:
        return import_module("paddlenlp.trainer.auto_trainer").AutoTrainer
    finally:
        for name in missing:
            del sys.modules[name]


def load_nested(load: Callable[..., None], state: dict[str, Any], path: str) -> None:
    load(flatten_state_dict(state)[0], path)


def at_resumed_epoch(loader: Any, state: TrainerState) -> Any:
    """Set the loader's shuffle to that of the epoch in which a resumed run goes on, and return the loader."""
    sampler: Any = getattr(loader, "batch_sampler", None)
    if state.global_step and getattr(sampler, "shuffle", False):
        sampler.set_epoch(state.global_step // len(sampler))
    return loader


def load_best_model(trainer: Trainer) -> None:
    best = trainer.state.best_model_checkpoint
    if trainer.args.enable_auto_parallel and trainer.args.load_best_model_at_end and best:
        trainer._load_ckpt_func({"model": trainer.model.state_dict()}, os.path.join(best, "dist_ckpt"))


def without_fleet_sharding(args: TrainingArguments) -> AbstractContextManager[None]:
    """Stop `save_model` from asking Fleet's stage 3 for the weights, since semi-auto parallel has its own."""
    return replaced(args, "sharding", []) if args.enable_auto_parallel else nullcontext()


@contextmanager
def one_writer(trainer: Trainer, is_writer: bool) -> Iterator[None]:
    """Inside, a semi-auto rank that is not the writer saves only its shards of the distributed checkpoint.

    Turning `should_save` off would not do, because it also guards that collective save.
    """
    if is_writer or not trainer.args.enable_auto_parallel:
        yield
        return

    def skip(*_: Any, **__: Any) -> None:
        pass

    with (
        replaced(import_module("paddlenlp.trainer.auto_trainer"), "paddle", Overlay(paddle, save=skip)),
        replaced(TrainerState, "save_to_json", skip),
        replaced(trainer, "tokenizer", None),
    ):
        yield
