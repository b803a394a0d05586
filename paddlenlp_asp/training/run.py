"""The life of a sparse run: when to prune, and what must hold at each log, evaluation and save."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from paddlenlp.trainer import Trainer, TrainerCallback
from paddlenlp.utils.log import logger

from ..checkpoint.staging import is_first_on_its_disk
from ..errors import ASPError
from ..pruning.prune import (
    check_finite,
    keep_existing_masks,
    prune_calibrated,
    prune_selection,
    recall_kept_zeros,
    settled_layout,
    try_calibration,
    without_pattern,
)
from ..pruning.record import (
    config_of,
    note_latent_weights,
    recorded_in_folder,
    recorded_in_model,
    write_record,
)
from ..pruning.selection import select
from ..pruning.settings import Settings
from ..pruning.upkeep import density, mark_all_kept_zeros
from ..upstream import exact_resume
from ..upstream.layers import hooked
from ..upstream.patching import replaced, wrap
from ..upstream.ranks import fail_together
from ..upstream.trainer_access import checkpoint_folder
from .distillation import Teacher, logits_in
from .drawing import draw_batches
from .optimizer import keeper_of
from .refusals import refuse_other_settings, refuse_unsupported
from .sr_ste import LearnedMasks, held_steps, unmask_layers


class SparseRun:
    """One Trainer's sparsity. It wraps methods of that Trainer alone, where callbacks come too late."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._pruned = False
        self._dense_steps = 0
        self._marked_at: int | None = None
        self._loader: Any = None
        self._learned: LearnedMasks | None = None
        self._teacher: Teacher | None = None
        self._checkpoint: str | None = None
        """The name of the one that is being saved."""
        for evaluation in ("evaluate", "evaluation_loop"):
            wrap(trainer, evaluation, self._evaluate)
        wrap(trainer, "save_model", self._save_model)
        wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        wrap(trainer, "compute_loss", self._compute_loss)
        wrap(trainer, "log", self._log)
        wrap(trainer, "train", self._train)

    def configure(self, callback: TrainerCallback, settings: Settings) -> None:
        self._callback = callback
        self._settings = settings
        self._selection = select(self._trainer.model, settings)
        refuse_unsupported(self._trainer, self._selection, settings)

    @property
    def active(self) -> bool:
        """False once the callback has been removed from the Trainer."""
        return self._callback in self._trainer.callback_handler.callbacks

    def begin(self, loader: Any, checkpoint: str | None) -> None:
        trainer, settings = self._trainer, self._settings
        self._loader = loader
        self._dense_steps = settings.dense_steps(trainer.state.max_steps)
        saved = recorded_in_folder(checkpoint) if checkpoint else None
        if saved:
            refuse_other_settings(checkpoint, saved, settings)
        record = saved if checkpoint else recorded_in_model(trainer.model)
        latent = bool(record and record.recipe == "sr_ste") or bool(self._learned and not checkpoint)
        self._stop_learning()
        keeper_of(trainer.optimizer).expects_masks = False
        check_finite(self._selection, settled_layout(self._selection))
        if checkpoint:
            recall_kept_zeros([one.weight for one in self._selection.chosen], settled_layout(self._selection))
        self._pruned, self._marked_at = False, None
        sparse = latent or keep_existing_masks(self._selection, settings)
        self._find_teacher(checkpoint, sparse)
        if sparse:
            if not latent and settings.recipe == "fixed":
                logger.info(f"The model is {settings.pattern} already, and keeps its mask from now on.")
            self._follow_recipe()
        elif trainer.state.global_step >= trainer.state.max_steps:
            logger.warning("The checkpoint is of a finished dense run, so no step follows the pruning.")
        self.before_step()
        if settings.calibrated and not self._pruned:
            try_calibration(
                self._selection, draw_batches(trainer, loader, 2), trainer.autocast_smart_context_manager
            )
        if checkpoint:
            exact_resume.restore_data_order(trainer, loader, checkpoint)

    def before_step(self) -> None:
        state = self._trainer.state
        if not self._pruned and state.global_step >= self._dense_steps:
            self._prune()
        if self._learned:
            self._learned.begin_step(
                holding=state.global_step < held_steps(self._trainer.args, state.max_steps)
            )

    def epoch_is_spent(self) -> bool:
        return exact_resume.only_spare_batches_remain(self._trainer, self._loader)

    def end(self) -> None:
        if not self._pruned:
            logger.warning(
                f"Training stopped before asp_start_step ({self._dense_steps}). The model is pruned now, "
                "without the steps that would recover its accuracy."
            )
            self._prune()
        # The best model's weights are a checkpoint's, which nothing has checked.
        reloaded = self._trainer.args.load_best_model_at_end and self._trainer.state.best_model_checkpoint
        if self._learned or reloaded:
            self._fix_masks()
        self._before_save()

    def _prune(self) -> None:
        state = self._trainer.state
        self._tell_callbacks("on_prune_begin")
        self._leave_dense()
        # No dense checkpoint may come back through load_best_model_at_end.
        state.best_metric = state.best_model_checkpoint = None
        self._tell_callbacks("on_prune_end")

    def _leave_dense(self) -> None:
        trainer, settings = self._trainer, self._settings
        if settings.distill and self._teacher is None and without_pattern(self._selection, settings.pattern):
            self._teacher = Teacher.copy_of(self._selection)
        if settings.calibrated:
            draw = partial(draw_batches, trainer, self._loader, settings.calibration_samples)
            prune_calibrated(self._selection, settings, draw, trainer.autocast_smart_context_manager)
        self._follow_recipe()

    def _follow_recipe(self) -> None:
        trainer, settings = self._trainer, self._settings
        # Outside training, a model that has the pattern needs no latent weights.
        if settings.recipe == "fixed" or not (
            trainer.is_in_train or without_pattern(self._selection, settings.pattern)
        ):
            return self._fix_masks()
        self._learned = LearnedMasks(self._selection, settings.pattern)
        write_record(trainer.model, settings, latent=True)
        logger.info(f"Learning the masks by SR-STE. {self._selection.report}")
        if trainer.is_in_train:
            keeper_of(trainer.optimizer).decay_pruned(self._learned, settings.decay)
        self._pruned = True

    def _stop_learning(self) -> None:
        # Another Trainer's interrupted run may have left them masked.
        unmask_layers(self._trainer.model)
        if self._learned:
            self._learned.stop()
            self._learned = None
            if self._trainer.optimizer is not None:
                keeper_of(self._trainer.optimizer).decay_pruned(None)

    def _fix_masks(self) -> None:
        trainer = self._trainer
        self._stop_learning()
        prune_selection(trainer.model, self._selection, self._settings)
        if trainer.is_in_train:
            keeper_of(trainer.optimizer).trust_masks()
        self._pruned = True
        # Pruning marks whole weights, on every rank.
        self._marked_at = trainer.state.global_step

    def _find_teacher(self, checkpoint: str | None, sparse: bool) -> None:
        settings = self._settings
        if settings.teacher:
            self._teacher = Teacher.named(self._selection, settings.teacher)
        elif not (settings.distill and sparse):
            self._teacher = None
        elif checkpoint:
            with fail_together():
                self._teacher = Teacher.saved_in(self._selection, checkpoint)
        elif self._teacher is None:
            raise ASPError(
                "The model is pruned already, so asp_distill has no dense model to copy: give asp_teacher."
            )

    def _compute_loss(
        self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        student = partial(compute, model, inputs, *args, **kwargs)
        if self._teacher and self._pruned and self._trainer.model.training and self.active:
            return self._teacher.blend(student, inputs.get("labels") if isinstance(inputs, Mapping) else None)
        if self._settings.distill and self._trainer.state.global_step == 0 and self._trainer.model.training:
            # A model that returns no logits should fail at the first step, and not at that of pruning.
            with hooked([self._trainer.model], lambda *call: logits_in(call[-1]) and None):
                return student()
        return student()

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:
            if self._learned:
                self._learned.let_go()

    def _evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._prune_outside_training()
        with self._learned.applied() if self._learned else nullcontext():
            return evaluate(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._before_save()
        with replaced(self, "_checkpoint", checkpoint_folder(self._trainer)):
            return save(*args, **kwargs)

    def _save_model(
        self, save: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._before_save()
        if self._checkpoint:
            self._add_to_checkpoint(output_dir or self._trainer.args.output_dir, self._checkpoint)
        with ExitStack() as stack:
            if self._learned and not self._checkpoint:
                stack.enter_context(self._learned.applied())
                stack.callback(write_record, self._trainer.model, self._settings, latent=True)
                write_record(self._trainer.model, self._settings)
            return save(output_dir, *args, **kwargs)

    def _add_to_checkpoint(self, folder: str, final: str) -> None:
        """Write the recipe's own files into the staging `folder`, which will be named `final`."""
        if self._teacher and self._pruned:
            with fail_together():
                # Each tensor-parallel rank has a file of its own.
                if is_first_on_its_disk(folder, step=max(self._trainer.args.tensor_parallel_degree, 1)):
                    self._teacher.save(folder, final)
        if self._learned and not config_of(self._trainer.model) and is_first_on_its_disk(folder):
            note_latent_weights(folder, self._settings)

    def _tell_callbacks(self, event: str) -> None:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def _prune_outside_training(self) -> None:
        """For `evaluate()` or `save_model()` before any `train()`."""
        due = not self._pruned and self._settings.start_step == 0 and not self._trainer.is_in_train
        if due and self.active:
            self._leave_dense()

    def _before_save(self) -> None:
        self._prune_outside_training()
        step = self._trainer.state.global_step
        # Once a step is enough, and lets one rank save by itself after training.
        if not self.active or self._marked_at == step:
            return
        self._marked_at = step
        mark_all_kept_zeros(self._selection)

    def _log(self, log: Callable[..., None], logs: dict[str, float], **kwargs: Any) -> None:
        # Before the reporters see the logs: they come ahead of a user's callbacks.
        if self.active and ("loss" in logs or "train_loss" in logs):
            logs.update(
                self._learned.measure() if self._learned else density(self._selection, self._settings.pattern)
            )
        log(logs, **kwargs)
