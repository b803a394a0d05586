"""Mends PaddleNLP's `AutoTrainer` on Paddle 3.3.

- It imports `paddle.distributed.checkpoint`, which has moved.
- It hands a nested state to a loader that takes a flat one.
- On a resume it miscounts an epoch's steps under accumulation, and shuffles as in the first epoch.
- Every rank writes the files that all share, at the same time.
- It never deletes an old checkpoint, and never loads the best one.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import paddle
from paddle.distributed.flex_checkpoint.dcp.utils import flatten_state_dict
from paddlenlp.trainer import Trainer, TrainerState

from .patching import Overlay, replaced, run_before, wrap


def auto_trainer_class() -> Any:
    old, new = "paddle.distributed.checkpoint", "paddle.distributed.flex_checkpoint.dcp"
    moved = {
        old + part: import_module(new + part) for part in ("", ".load_state_dict", ".metadata", ".utils")
    }
    missing = moved.keys() - sys.modules.keys()
    sys.modules.update({name: moved[name] for name in missing})
    try:
        return import_module("paddlenlp.trainer.auto_trainer").AutoTrainer
    finally:
        for name in missing:
            del sys.modules[name]


def mend_auto_trainer(trainer: Trainer) -> None:
    wrap(trainer, "_load_ckpt_func", lambda load, state, path: load(flatten_state_dict(state)[0], path))
    _resume_in_order(trainer)
    run_before(trainer.callback_handler, "on_train_end", lambda: _load_best_model(trainer))


@contextmanager
def skipping_shared_files(trainer: Trainer) -> Iterator[None]:
    """Inside, this rank saves only its shards of the distributed checkpoint.

    Turning `should_save` off would not do, because it also guards that collective save.
    """

    def skip(*_: Any, **__: Any) -> None:
        pass

    with (
        replaced(import_module("paddlenlp.trainer.auto_trainer"), "paddle", Overlay(paddle, save=skip)),
        replaced(TrainerState, "save_to_json", skip),
        replaced(trainer, "tokenizer", None),
    ):
        yield


def _resume_in_order(trainer: Trainer) -> None:
    signature = inspect.signature(trainer._inner_training_loop)

    def loop(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        # One batch of this loader is a whole step.
        if steps := call.arguments["len_dataloader"]:
            call.arguments["num_update_steps_per_epoch"] = steps
        return original(*call.args, **call.kwargs)

    def shard(original: Callable[..., Any], loader: Any) -> Any:
        sharded = original(loader)
        sampler: Any = getattr(sharded, "batch_sampler", None)
        if trainer.state.global_step and getattr(sampler, "shuffle", False):
            sampler.set_epoch(trainer.state.global_step // len(sampler))
        return sharded

    wrap(trainer, "_inner_training_loop", loop)
    wrap(trainer, "_wrap_for_dist_loader", shard)


def _load_best_model(trainer: Trainer) -> None:
    if trainer.args.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
        trainer._load_ckpt_func({"model": trainer.model.state_dict()}, os.path.join(best, "dist_ckpt"))
