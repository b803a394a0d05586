"""Fixes that let the Trainer resume as if it had never stopped.

- On one process the shuffle draws on NumPy's global generator, so every resumed run repeats the order of
  the first epoch.
- A run that has finished in the middle of an epoch takes one more step.
- A checkpoint at the end of an epoch does not get its random state back.
- Batches at the end of an epoch that fill no accumulation step leave their gradients for the next epoch,
  and no checkpoint holds those.
"""

import inspect
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer import TRAINER_STATE_NAME
from paddlenlp.trainer.trainer_utils import has_length

from ..files import read_json
from .ranks import all_gather_objects


def loop_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `_inner_training_loop` by name, in their order."""
    call = inspect.signature(Trainer._inner_training_loop).bind(None, *args, **kwargs).arguments
    return {name: value for name, value in call.items() if name != "self"}


def saved_step(args: TrainingArguments, checkpoint: str | None) -> int:
    """Return the step at which a run from `checkpoint` goes on. It is collective."""
    state = Path(checkpoint or "", TRAINER_STATE_NAME)
    resumes = checkpoint and not args.ignore_load_lr_and_optim and state.is_file()
    # On machines with disks of their own, only some ranks see the file.
    return max(all_gather_objects(read_json(state)["global_step"] if resumes else 0))


def restore_data_order(trainer: Trainer, checkpoint: str) -> None:
    """Replay the shuffles of the finished epochs. Call it before a resumed run reads a batch."""
    loader = trainer.callback_handler.train_dataloader
    steps = _steps_per_epoch(trainer, loader)
    if not steps or not trainer.state.global_step or trainer.args.ignore_data_skip:
        return
    epochs, steps_into_epoch = divmod(trainer.state.global_step, steps)
    if not steps_into_epoch:
        trainer._load_rng_state(checkpoint)
    elif isinstance(sampler := getattr(loader.batch_sampler, "sampler", None), paddle.io.RandomSampler):
        for _ in range(epochs):
            next(iter(sampler))


def only_spare_batches_remain(trainer: Trainer) -> bool:
    """Return whether the last step was the epoch's last, with batches left that make no further step."""
    loader = trainer.callback_handler.train_dataloader
    steps = _steps_per_epoch(trainer, loader)
    spare = steps and len(loader) % _batches_per_step(trainer)
    return bool(spare) and trainer.state.global_step % steps == 0 and not trainer.args.ignore_data_skip


def _steps_per_epoch(trainer: Trainer, loader: Any) -> int:
    return len(loader) // _batches_per_step(trainer) if has_length(loader) else 0


def _batches_per_step(trainer: Trainer) -> int:
    return 1 if trainer.args.enable_auto_parallel else trainer.args.gradient_accumulation_steps
