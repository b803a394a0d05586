"""What `train(resume_from_checkpoint=...)` settles before anything is loaded."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer_utils import ShardingOption

from ..checkpoint.finding import check_resumable, last_whole_checkpoint
from ..errors import ASPError
from ..upstream.fewer_ranks import resuming_on_one_process
from ..upstream.patching import wrap
from ..upstream.ranks import fail_together, from_all_ranks


def last_checkpoint(args: TrainingArguments) -> str | None:
    return last_whole_checkpoint(args.output_dir, with_optimizer=not args.ignore_load_lr_and_optim)


def guard_resume(trainer: Trainer) -> None:
    def train(original: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kw: Any) -> Any:
        folder = _folder(trainer.args, resume_from_checkpoint)
        if folder is None:
            return original(None, *args, **kw)
        check_resumable(folder, with_optimizer=not trainer.args.ignore_load_lr_and_optim)
        _check_format(trainer.args, Path(folder))
        with resuming_on_one_process(trainer, folder):
            return original(folder, *args, **kw)

    wrap(trainer, "train", train)


def _folder(args: TrainingArguments, given: Any) -> str | None:
    # Given True, PaddleNLP finds a folder for the weights, then fails on the optimizer.
    if given is True:
        given = last_checkpoint(args)
        if given is None:
            raise ASPError(f"There is no checkpoint to resume from in {args.output_dir}.")
    # A machine with a disk of its own may hold no part of the checkpoint, and name none.
    named = from_all_ranks(os.fspath(given) if given else None)
    folder = os.fspath(given) if given else next(filter(None, named), None)
    if folder and not any(from_all_ranks(os.path.isdir(folder))):
        raise ASPError(f"Cannot resume from {folder}: there is no such folder.")
    if folder:
        os.makedirs(folder, exist_ok=True)
    return folder


def _check_format(args: TrainingArguments, folder: Path) -> None:
    with fail_together():
        if args.unified_checkpoint or args.enable_auto_parallel or not any(folder.glob("*.safetensors")):
            return
        if any(folder.glob("*model_state*.pdparams")):
            return
        if ShardingOption.FULL_SHARD in args.sharding:
            raise ASPError(f"Stage 3 cannot resume the unified checkpoint {folder}: load it as a new model.")
        raise ASPError(f"{folder} is a unified checkpoint: resume with unified_checkpoint true.")
