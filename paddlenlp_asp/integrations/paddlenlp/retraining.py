"""The recipe `retrain`: the Trainer's whole run trains the dense model, and a sparse phase is added to it."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.env import PADDLE_WEIGHTS_NAME
from paddlenlp.utils.log import logger

from ...config import ASPConfig
from ...metadata import folder_metadata
from ...patches.resuming import saved_state
from ...pruning.mask_state import write_weight
from ...pruning.sparse_model import SparseModel
from ...runtime.patching import replaced
from ...training.controller import Controller
from ...training.distillation import weights_saved_as
from .calibration_data import apart_from_training

_DENSE_STEPS = "asp_dense_steps"
_RATE_FACTOR = 2


def settings_for_retraining(trainer: Any, sparse: SparseModel) -> ASPConfig:
    """Give the run its teacher. A model that came pruned has none, and trains once. It is collective."""
    checkpoint = trainer.asp_resumed_from
    is_dense = not folder_metadata(checkpoint) if checkpoint else sparse.dense_weights()
    if is_dense or _step_of_pruning(saved_state(trainer.args, checkpoint)):
        return replace(sparse.settings, distill=True)
    return replace(sparse.settings, recipe="fixed")


class Retraining:
    """One call of the Trainer's loop, which was planned for `planned` steps."""

    def __init__(self, trainer: Any, controller: Controller, planned: int) -> None:
        self._trainer, self._controller, self._planned = trainer, controller, planned
        self._steps_in_all = controller.sparse.settings.steps_in_all
        state = saved_state(trainer.args, trainer.asp_resumed_from)
        self._is_pruned = bool(pruned_at := _step_of_pruning(state))
        self.dense_steps = pruned_at or max(planned, state["global_step"])

    @contextmanager
    def lengthening(self, loop: dict[str, Any]) -> Iterator[None]:
        """Add the sparse phase to the `loop`'s arguments, and inside to the Trainer's scheduler."""
        steps = self._steps_in_all(self.dense_steps)
        logger.info(f"The model trains dense for {self.dense_steps:,} steps, and sparse to step {steps:,}.")
        loop.update(max_steps=steps, num_train_samples=loop["num_train_samples"] * steps // self._planned)
        if loop["len_dataloader"] is None:
            loop["num_update_steps_per_epoch"] = steps
        else:
            loop["num_train_epochs"] = math.ceil(steps / loop["num_update_steps_per_epoch"])
        scheduler = self._trainer.lr_scheduler
        self._replay = copy.deepcopy(scheduler)
        self._replay.step(0)
        with replaced(scheduler, "get_lr", partial(self._rate, scheduler.get_lr)):
            yield

    def end_dense_phase(self) -> dict[str, float]:
        """Leave the model as a dense run would, and return the entry of the log that a resume reads."""
        trainer, state = self._trainer, self._trainer.state
        if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
            self._load(state.best_model_checkpoint)
        # Early stopping may have shortened the phase.
        self._is_pruned, self.dense_steps = True, state.global_step
        state.max_steps = self._steps_in_all(self.dense_steps)
        trainer.lr_scheduler.last_lr = trainer.lr_scheduler.get_lr()
        return {_DENSE_STEPS: self.dense_steps}

    def _rate(self, dense_rate: Callable[[], float]) -> float:
        """The sparse phase goes through the dense one's schedule again, stretched to its own length."""
        if not self._is_pruned:
            return dense_rate()
        scheduler, start = self._trainer.lr_scheduler, self.dense_steps
        done = max(scheduler.last_epoch - start, 0) / (self._steps_in_all(start) - start)
        # Some schedulers work each rate out from the last, so a copy takes every step.
        while self._replay.last_epoch < int(done * self._planned):
            self._replay.step()
        return _RATE_FACTOR * self._replay.last_lr

    def _load(self, checkpoint: str) -> None:
        model, layout = self._trainer.model, self._controller.sparse.layout()
        self._trainer.asp_checkpointer.wait()
        if isinstance(model, PretrainedModel):
            with apart_from_training(self._trainer):
                best = weights_saved_as(model, checkpoint)
        elif (file := Path(checkpoint, PADDLE_WEIGHTS_NAME)).is_file():
            best = paddle.load(str(file))
        else:
            logger.warning(
                f"{checkpoint} has only adapters, so the last dense step is pruned, and not the best."
            )
            return
        for name, weight in model.named_parameters():
            write_weight(weight, best[name], layout)


def _step_of_pruning(state: dict[str, Any]) -> int:
    return next((entry[_DENSE_STEPS] for entry in state["log_history"] if _DENSE_STEPS in entry), 0)
