"""The life of a sparse run: when to prune, and what must hold at each log, evaluation and save."""

import math
from collections.abc import Callable
from typing import Any

from paddlenlp.trainer import Trainer, TrainerCallback
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..masks.weights import count_nonzero
from ..parallel.layout import Layout
from ..pruning import held
from ..pruning.prune import (
    check_finite,
    keep_existing_masks,
    prune_selection,
    recall_kept_zeros,
    settled_layout,
)
from ..pruning.record import recorded_in_folder
from ..pruning.selection import select
from ..pruning.settings import Settings
from ..upstream import exact_resume
from ..upstream.patching import run_before, wrap
from ..upstream.tensors import flat_view, local
from .optimizer import keeper_of


class SparseRun:
    """One Trainer's sparsity. It wraps methods of that Trainer alone, where callbacks come too late."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._pruned = False
        self._dense_steps = 0
        self._marked_at: int | None = None
        self._loader: Any = None
        run_before(trainer, "evaluation_loop", self._prune_outside_training)
        for save in ("save_model", "_save_checkpoint"):
            run_before(trainer, save, self._before_save)
        wrap(trainer, "log", self._log)

    def configure(self, callback: TrainerCallback, settings: Settings) -> None:
        if self._trainer.args.enable_auto_parallel and self._trainer.args.to_static:
            raise ASPError("Sparse training does not support to_static with enable_auto_parallel.")
        self._callback = callback
        self._settings = settings
        self._selection = select(self._trainer.model, settings)

    @property
    def active(self) -> bool:
        """False once the callback has been removed from the Trainer."""
        return self._callback in self._trainer.callback_handler.callbacks

    def begin(self, loader: Any, checkpoint: str | None) -> None:
        trainer = self._trainer
        self._loader = loader
        self._dense_steps = self._settings.dense_steps(trainer.state.max_steps)
        if checkpoint:
            self._refuse_other_settings(checkpoint)
        keeper_of(trainer.optimizer).expects_masks = False
        check_finite(self._selection, settled_layout(self._selection))
        if checkpoint:
            recall_kept_zeros([one.weight for one in self._selection.chosen], settled_layout(self._selection))
        self._pruned, self._marked_at = False, None
        if keep_existing_masks(self._selection, self._settings):
            logger.info(f"The model is {self._settings.pattern} already, and keeps its mask from now on.")
            self._choose_masks()
        elif trainer.state.global_step >= trainer.state.max_steps:
            logger.warning("The checkpoint is of a finished dense run, so no step follows the pruning.")
        self.before_step()
        if checkpoint:
            exact_resume.restore_data_order(trainer, loader, checkpoint)

    def before_step(self) -> None:
        if not self._pruned and self._trainer.state.global_step >= self._dense_steps:
            self._prune()

    def epoch_is_spent(self) -> bool:
        return exact_resume.only_spare_batches_remain(self._trainer, self._loader)

    def end(self) -> None:
        if not self._pruned:
            logger.warning(
                f"Training stopped before asp_start_step ({self._dense_steps}). The model is pruned now, "
                "without the steps that would recover its accuracy."
            )
            self._prune()
        elif self._trainer.args.load_best_model_at_end and self._trainer.state.best_model_checkpoint:
            # The weights are now a checkpoint's, which nothing has checked.
            self._choose_masks()
        self._before_save()

    def _choose_masks(self) -> None:
        trainer = self._trainer
        prune_selection(trainer.model, self._selection, self._settings)
        if trainer.is_in_train:
            keeper_of(trainer.optimizer).trust_masks()
        self._pruned = True
        # Pruning marks whole weights, on every rank.
        self._marked_at = trainer.state.global_step

    def _prune(self) -> None:
        state = self._trainer.state
        self._tell_callbacks("on_prune_begin")
        self._choose_masks()
        # No dense checkpoint may come back through load_best_model_at_end.
        state.best_metric = state.best_model_checkpoint = None
        self._tell_callbacks("on_prune_end")

    def _tell_callbacks(self, event: str) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def _prune_outside_training(self) -> None:
        """For `evaluate()` or `save_model()` before any `train()`."""
        due = not self._pruned and self._settings.start_step == 0 and not self._trainer.is_in_train
        if due and self.active:
            self._choose_masks()

    def _before_save(self) -> None:
        self._prune_outside_training()
        step = self._trainer.state.global_step
        # Once a step is enough, and lets one rank save by itself after training.
        if not self.active or self._marked_at == step:
            return
        self._marked_at = step
        layout = settled_layout(self._selection)
        masked = [
            (one.weight, mask) for one in self._selection.candidates if (mask := held.mask_of(one.weight))
        ]
        for weight, mask in masked:
            for copy, keep in layout.copies(weight, mask.part, mask.keep):
                held.mark_kept_zeros(copy, keep)
        if masked:
            layout.share_parts([weight for weight, _ in masked])

    def _log(self, log: Callable[..., None], logs: dict[str, float], **kwargs: Any) -> None:
        # Before the reporters see the logs: they come ahead of a user's callbacks.
        if self.active and ("loss" in logs or "train_loss" in logs):
            logs.update(self._density())
        log(logs, **kwargs)

    def _density(self) -> dict[str, float]:
        """Measured, not assumed: the non-zero share of the whole groups in this rank's parts."""
        nonzero, size = 0, 0
        for candidate in self._selection.chosen:
            layout = held.layout_for(candidate.weight) or Layout()
            part = layout.part(candidate.weight)
            band = self._settings.pattern.m * math.prod(local(candidate.weight).shape[candidate.axis + 1 :])
            skipped = -part.begin % band
            if (whole := (part.size - skipped) // band * band) > 0:
                nonzero += count_nonzero(flat_view(layout.values(candidate.weight, part), skipped, whole))
                size += whole
        return {"asp_density": round(int(nonzero) / size, 6)} if size else {}

    def _refuse_other_settings(self, checkpoint: str) -> None:
        saved = recorded_in_folder(checkpoint)
        for flag, then in (saved.as_record() if saved else {}).items():
            if (now := self._settings.as_record()[flag]) != then:
                raise ASPError(
                    f"{checkpoint} was trained with asp_{flag} {then}, not {now}. Resume with that, or load "
                    "it as the model of a new run."
                )
