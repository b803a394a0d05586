"""Mends what keeps the Trainer from resuming as if it had never stopped.

- On one process the shuffle draws on NumPy's global generator, so every resumed run repeats the order of
  the first epoch.
- A run that has finished in the middle of an epoch takes one more step.
- A checkpoint at the end of an epoch does not get its random state back.
- Batches at the end of an epoch that fill no accumulation step leave their gradients for the next epoch,
  and no checkpoint holds those.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer import TRAINER_STATE_NAME
from paddlenlp.trainer.trainer_utils import has_length

from ..files import read_json
from .patching import wrap
from .ranks import from_all_ranks


def take_no_step_past_the_end(trainer: Trainer) -> None:
    signature = inspect.signature(trainer._inner_training_loop)

    def loop(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        state = Path(call.arguments["resume_from_checkpoint"] or "", TRAINER_STATE_NAME)
        resumes = call.arguments["resume_from_checkpoint"] and not trainer.args.ignore_load_lr_and_optim
        step = read_json(state)["global_step"] if resumes and state.is_file() else 0
        # On machines with disks of their own, only some ranks see the file.
        if max(from_all_ranks(step)) >= call.arguments["max_steps"]:
            call.arguments["num_train_epochs"] = 0
        return original(*call.args, **call.kwargs)

    wrap(trainer, "_inner_training_loop", loop)


def restore_data_order(trainer: Trainer, loader: Any, checkpoint: str) -> None:
    """Call when a resumed run begins, before it reads a batch."""
    steps = _steps_per_epoch(trainer, loader)
    if not steps or not trainer.state.global_step or trainer.args.ignore_data_skip:
        return
    epochs, steps_into_epoch = divmod(trainer.state.global_step, steps)
    if not steps_into_epoch:
        trainer._load_rng_state(checkpoint)
    elif isinstance(sampler := getattr(loader.batch_sampler, "sampler", None), paddle.io.RandomSampler):
        for _ in range(epochs):
            next(iter(sampler))


def only_spare_batches_remain(trainer: Trainer, loader: Any) -> bool:
    """Whether the step just taken was the epoch's last, with batches left that make no further step."""
    steps = _steps_per_epoch(trainer, loader)
    spare = steps and len(loader) % _batches_per_step(trainer)
    return bool(spare) and trainer.state.global_step % steps == 0 and not trainer.args.ignore_data_skip


def _steps_per_epoch(trainer: Trainer, loader: Any) -> int:
    return len(loader) // _batches_per_step(trainer) if has_length(loader) else 0


def _batches_per_step(trainer: Trainer) -> int:
    return 1 if trainer.args.enable_auto_parallel else trainer.args.gradient_accumulation_steps
