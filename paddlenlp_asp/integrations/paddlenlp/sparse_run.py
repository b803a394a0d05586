"""The life of a sparse run: when it prunes, which recipe runs, and what a save or an evaluation must see."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineParallel
from paddle.optimizer import Optimizer
from paddlenlp.trainer import EarlyStoppingCallback, Trainer
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.env import PADDLE_WEIGHTS_NAME
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...files import Json
from ...lora.masking import adapters_of, base_of
from ...lora.pruned_base import FOLDER as PRUNED_BASE
from ...lora.pruned_base import keep_base
from ...metadata import Metadata, config_owner, set_metadata
from ...models.extras import extras_of
from ...models.tokenizer import tokenizer_in
from ...models.unsplit import unsplit
from ...patches import resuming
from ...patches.semi_auto import on_meshes
from ...pruning.mask_state import restore_kept_zeros
from ...pruning.metadata_checks import note_unsaved
from ...pruning.prune import dry_run_calibration
from ...pruning.sparse_model import SparseModel
from ...pruning.trained import why_trained
from ...runtime.layers import hooked
from ...runtime.ranks import all_gather_objects
from ...runtime.tensors import as_inputs, on_current_device
from ...scoring.verdict import Verdict
from ...storage.staging import Staging
from ...tasks import task_of
from ...tasks.base import Task
from ...tasks.batches import Batch
from ...tasks.own_text import can_write
from ...training.distillation import Loss, Teacher, check_has_logits, task_loss
from ...training.masked_forward import unmask_layers
from ...training.optimizer_hook import mask_hook_of
from ...training.pipeline import teaching_in_pipeline
from ...training.recipes.base import Recipe, Schedule, recipe_for
from ...training.recipes.fixed import FixedMasks
from ...training.teacher_weights import TeacherWeights, weights_of, weights_saved_as
from .calibration_data import apart_from_training, draw, model_inputs
from .checks import check_can_prune, check_supported, starting_metadata
from .own_batches import OwnBatches
from .pruning_cost import DENSE, FINAL, PRUNED, LossProbe, closing_line, logged_losses
from .run_pruning import own_text_of, prune_in_run, remove_blocks
from .run_settings import run_settings
from .run_verdict import NEXT_STEP, RunVerdict


class SparseRun:
    """The sparse part of one Trainer's work.

    Each `train()` calls `configure`, `plan` and `begin`, then `before_step` for each step, then `end`, and
    in any case `detach`. Take every method for collective.
    """

    sparse: SparseModel
    """Set by `configure`."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.teacher: Teacher | None = None
        self.losses: dict[str, float] = {}
        """After training, the losses before pruning, after it and at the end."""
        self.verdict: Verdict | None = None
        self._recipe: Recipe | None = None
        """The recipe in force. None until the model is pruned."""
        self._optimizer: Optimizer | None = None
        """None outside training."""
        self._added_steps = 0
        """The steps that the recipe has added to the user's own."""
        self._dense_steps = 0
        self._zeros_marked_at: int | None = None
        self._own_text: OwnBatches | None = None
        self._own_batches: list[Batch] = []
        """The batches of the teacher's text that this step has yet to take."""

    @property
    def in_training(self) -> bool:
        return self._optimizer is not None

    @property
    def needs_no_labels(self) -> bool:
        """Whether the loss now comes from the teacher alone."""
        return bool(self.teacher and self._recipe) and self.sparse.settings.needs_no_labels

    @cached_property
    def task(self) -> Task:
        """The model's task, with the Trainer's tokenizer, or else the one that the model was saved with."""
        tokenizer = self.trainer.tokenizer
        source = extras_of(config_owner(self.trainer.model)).source
        if tokenizer is None and source and source.is_dir():
            tokenizer = tokenizer_in(source)
        return task_of(base_of(self.trainer.model), tokenizer)

    @property
    def _step(self) -> int:
        return self.trainer.state.global_step

    @property
    def _is_latent(self) -> bool:
        return self._recipe is not None and self._recipe.latent

    # The start of a run.

    def configure(self, keywords: Json) -> None:
        """Settle and check the settings. `keywords` are those of the callback."""
        trainer = self.trainer
        checkpoint = trainer.asp_resumed_from
        log_history = []
        if checkpoint:
            log_history = resuming.saved_state(trainer.args, checkpoint)["log_history"]
        sparse = SparseModel(trainer.model, run_settings(trainer, keywords))
        sparse.settings = recipe_for(sparse).complete_settings(checkpoint, log_history)
        check_supported(trainer.args, sparse)
        self.sparse = sparse

    def plan(self, loop: Json) -> None:
        """Add the recipe's further steps, if it has any, to the arguments of the Trainer's `loop`."""
        recipe = self._plan_recipe(loop["max_steps"])
        steps = recipe.max_steps
        self._added_steps = steps - loop["max_steps"]
        if not self._added_steps:
            return
        logger.info(f"The model trains dense for {recipe.dense_steps:,} steps, and sparse to step {steps:,}.")
        loop["num_train_samples"] = loop["num_train_samples"] * steps // loop["max_steps"]
        loop["max_steps"] = steps
        if loop["len_dataloader"] is None:
            loop["num_update_steps_per_epoch"] = steps
        else:
            loop["num_train_epochs"] = math.ceil(steps / loop["num_update_steps_per_epoch"])

    def begin(self) -> None:
        """Start the run, once the weights and the optimizer's state are loaded."""
        trainer = self.trainer
        sparse = self.sparse
        checkpoint = trainer.asp_resumed_from
        self._planned_recipe = self._plan_recipe(trainer.state.max_steps - self._added_steps)
        if self._planned_recipe.max_steps != trainer.state.max_steps:
            # The callback has joined too late for `plan`.
            raise ASPError(
                f"For the recipe {sparse.settings.recipe}, pass ASPCallback in `callbacks`, or to "
                "add_callback."
            )
        self._dense_steps = self._planned_recipe.dense_steps
        self._optimizer = trainer.optimizer
        self._zeros_marked_at = None
        self.probe = LossProbe(self)
        self._judge = RunVerdict(self)
        self.losses = {}

        is_pruned = self._take_over_weights(checkpoint)
        if not is_pruned:
            self._choose_method()
            check_can_prune(trainer.args, sparse)
        self._find_teacher(checkpoint, is_pruned)
        if is_pruned:
            self._switch_to(self._planned_recipe)
            keep_base(trainer, sparse, checkpoint)
        elif self._step >= trainer.state.max_steps:
            logger.warning("The checkpoint is of a finished dense run, so no step follows the pruning.")

        self.before_step()
        if not self._recipe and sparse.settings.calibrated:
            held_out = draw(trainer, sparse, with_calibration=False).held_out
            runnable, _ = unsplit(sparse)
            batches = model_inputs(trainer, runnable, held_out) or self._calibration_batches(runnable)
            dry_run_calibration(runnable, batches, trainer.autocast_smart_context_manager)
        if checkpoint:
            resuming.restore_data_order(trainer, checkpoint)

    def _plan_recipe(self, steps: int) -> Recipe:
        """Return a new instance of the run's recipe, planned for the user's `steps`. It has yet to start."""
        trainer = self.trainer
        warmup_steps = trainer.args.warmup_steps or int(trainer.args.warmup_ratio * steps)
        state = resuming.saved_state(trainer.args, trainer.asp_resumed_from)
        recipe = recipe_for(self.sparse)
        recipe.plan(Schedule(steps, warmup_steps, trainer.lr_scheduler, state))
        return recipe

    def _take_over_weights(self, checkpoint: str | None) -> bool:
        """Stop an earlier run's recipe, and keep the weights' masks. Return whether pruning is past."""
        sparse = self.sparse
        # On machines with disks of their own, only some ranks see the checkpoint's config.
        metadata = max(all_gather_objects(starting_metadata(sparse.model, checkpoint)), key=bool)
        # An interrupted run of this Trainer may have left latent weights.
        is_latent = self._is_latent and not checkpoint
        if metadata:
            sparse.rotated |= metadata.rotated
            is_latent |= metadata.latent

        self._switch_to(None)
        mask_hook_of(self._optimizer).expects_masks = False
        sparse.check_finite()
        sparse.release_unchosen()
        if checkpoint:
            restore_kept_zeros([candidate.weight for candidate in sparse.chosen], sparse.layout())
        if is_latent:
            return True
        base = Path(checkpoint or "").parent / PRUNED_BASE
        resumes_adapter = checkpoint and metadata and adapters_of(sparse.model)
        if resumes_adapter and sparse.dense_weights() and all(all_gather_objects(base.is_dir())):
            self._load_weights(base_of(sparse.model), str(base))
            # A run that resumes into another folder needs the base there too.
            note_unsaved(sparse.model)
        if sparse.keep_existing_masks():
            if not self._planned_recipe.latent:
                logger.info(f"The model is {sparse.pattern} already, and keeps its mask from now on.")
            return True
        if resumes_adapter:
            # The base is gone. Starting the recipe prunes by magnitude, and `keep_base` checks the result.
            note_unsaved(sparse.model)
            return True
        return False

    def _choose_method(self) -> None:
        """Put a method in the place of `auto`, and log why."""
        sparse = self.sparse
        if sparse.settings.method != "auto":
            return
        if self._dense_steps or self._step:
            is_trained = True
            cause = "the model takes dense steps first"
        else:
            sign = why_trained(sparse)
            is_trained = bool(sign)
            cause = f"the model counts as trained: {sign}" if sign else "the model is newly initialised"
        sparse.settings = sparse.settings.with_method_for(is_trained)
        logger.info(f"asp_method auto chose {sparse.settings.method}, because {cause}.")

    def _find_teacher(self, checkpoint: str | None, is_pruned: bool) -> None:
        """Load the teacher, unless the model is still dense and will be copied when it is pruned."""
        sparse = self.sparse
        if not sparse.settings.distill:
            self.teacher = None
            return
        if sparse.settings.teacher:
            self._teach_by(TeacherWeights.named(sparse, sparse.settings.teacher, self.trainer.tokenizer))
        elif not is_pruned:
            self.teacher = None
        elif checkpoint:
            self._teach_by(TeacherWeights.saved_in(sparse, checkpoint))
        elif self.teacher is None:
            raise ASPError(
                "The model is pruned already, so asp_distill has no dense model to copy: give asp_teacher."
            )

    def _teach_by(self, weights: TeacherWeights) -> None:
        self.teacher = Teacher(self.sparse, self.task, weights)
        self._own_text = None

    # A step.

    def before_step(self) -> None:
        """Prune the model if the time has come, and let the recipe prepare the step."""
        if not self._recipe and self._step >= self._dense_steps:
            self._prune()
        if self._recipe:
            self._recipe.before_step(self._step)
            if self.teacher and self.sparse.settings.distill_on != "data" and can_write(self.task):
                if self._own_text is None:
                    writer, dense = unsplit(self.sparse, self.teacher.weights.value_of)
                    text = own_text_of(writer, dense, self.task.tokenizer, self.trainer.args)
                    self._own_text = OwnBatches(self.trainer, text)
                self._own_batches = self._own_text.of_step(self._step)
            if self.teacher and not self._own_batches:
                self.teacher.teaches_on_data = True

    def compute_loss(self, student_loss: Callable[[], Loss], labels: paddle.Tensor | None) -> Loss:
        """Return the Trainer's own `student_loss()`, blended with the teacher's if there is one."""
        if self.teacher and self._recipe:
            own = as_inputs(self._own_batches.pop(0)) if self._own_batches else {}
            if self.trainer.args.enable_auto_parallel:
                own = on_meshes(self.trainer, own)
            return self.teacher.blend(student_loss, labels, own)
        if self.sparse.settings.distill and self._step == 0:
            # A model without logits or a loss should fail at the first step, and not at the step of pruning.
            with hooked([self.sparse.model], check_has_logits):
                result = student_loss()
            task_loss(result)
            return result
        return student_loss()

    def in_pipeline(self, pipeline: PipelineParallel) -> AbstractContextManager[None]:
        """Return a context for a pipeline's training step, which does not call `compute_loss`."""
        if self.teacher and self._recipe:
            return teaching_in_pipeline(self.teacher, pipeline, self._own_batches)
        return nullcontext()

    def teacher_loss(self, run_student: Callable[[], Loss]) -> paddle.Tensor:
        """Return the loss of a run that needs no labels. It is 0 while the model is its own teacher."""
        if self.teacher is None:
            return paddle.zeros([])
        return task_loss(self.teacher.blend(run_student, None))

    def metrics(self) -> dict[str, float]:
        """Return the entries that go with each `loss` in the log."""
        if not self._recipe:
            return self.sparse.density()
        metrics = self._recipe.metrics()
        if self.teacher:
            metrics |= self.teacher.metrics()
        return metrics

    def end_dense_phase_early(self) -> bool:
        """Answer early stopping by pruning at the next step. Return False if the model is pruned already."""
        if self._recipe or not self.in_training:
            return False
        logger.info("Early stopping ends the dense phase. The model is pruned now, and trains on.")
        self._dense_steps = self._step
        return True

    # Pruning.

    def _prune(self) -> None:
        """End the dense phase: prune the model, log what that has cost, and start the recipe."""
        trainer = self.trainer
        sparse = self.sparse
        recipe = self._planned_recipe
        trainer.asp_folder.set_earlier_run_aside()
        if recipe.prunes_best_model and self._best_checkpoint():
            self._load_weights(sparse.model, self._best_checkpoint())
        entry = recipe.end_dense_phase(self._step)
        trainer.state.max_steps = recipe.max_steps
        trainer.callback_handler.call_optional_event("on_prune_begin")

        dense_loss = self.probe.measure(DENSE)
        if dense_loss and (self._step or why_trained(sparse)):
            self._judge.measure_dense()
        if sparse.settings.distill and not self.teacher:
            self._teach_by(TeacherWeights.copy_of(sparse))

        if sparse.settings.calibrated:
            precision = trainer.autocast_smart_context_manager
            prune_in_run(sparse, self.task.tokenizer, trainer.args, self._calibration_batches, precision)
        note_unsaved(sparse.model)
        self._switch_to(recipe)

        if dense_loss:
            entry |= dense_loss | self.probe.measure(PRUNED)
        if entry:
            trainer.log(entry)
        keep_base(trainer, sparse)
        _forget_best_model(trainer)
        trainer.callback_handler.call_optional_event("on_prune_end")

    def _calibration_batches(self, runnable: SparseModel) -> list[object]:
        batches = draw(self.trainer, self.sparse, with_calibration=True).calibration
        return model_inputs(self.trainer, runnable, batches)

    def _best_checkpoint(self) -> str:
        """Return the checkpoint that `load_best_model_at_end` would load now, or an empty string."""
        if not self.trainer.args.load_best_model_at_end:
            return ""
        return self.trainer.state.best_model_checkpoint or ""

    def _load_weights(self, model: paddle.nn.Layer, checkpoint: str) -> None:
        """Put a checkpoint's weights into the model and into the optimizer's master copies."""
        layout = self.sparse.layout()
        self.trainer.asp_checkpointer.wait()
        file = Path(checkpoint, PADDLE_WEIGHTS_NAME)
        if isinstance(model, PretrainedModel):
            with apart_from_training(self.trainer):
                weights = weights_saved_as(model, checkpoint)
        elif file.is_file():
            weights = paddle.load(str(file))
        else:
            logger.warning(
                f"{checkpoint} has only adapters, so the last dense step is pruned, and not the best."
            )
            return
        for name, weight in weights_of(model).items():
            if name in weights:
                layout.write(weight, on_current_device(weights[name]))

    def _switch_to(self, recipe: Recipe | None) -> None:
        """Stop the recipe in force, if any, and start `recipe`."""
        if self._recipe:
            self._recipe.detach()
        self._recipe = None
        # The layers may also be masked by another Trainer's interrupted run.
        unmask_layers(self.sparse.model)
        if recipe:
            recipe.start()
            self._recipe = recipe
            if recipe.latent:
                set_metadata(self.sparse.model, self.metadata())
            else:
                # Attaching a mask marks the kept zeros of the full weight, on every rank.
                self._zeros_marked_at = self._step
        if self.in_training:
            mask_hook_of(self._optimizer).follow_recipe(recipe)

    # Saving and evaluating.

    @contextmanager
    def sparse_weights(self) -> Iterator[None]:
        """Make the parameters and the config those of the sparse model inside, under a latent recipe too."""
        if not (self._recipe and self._recipe.latent):
            yield
            return
        with self._recipe.sparse_weights():
            set_metadata(self.sparse.model, self.sparse.metadata())
            try:
                yield
            finally:
                set_metadata(self.sparse.model, self.metadata())

    def metadata(self) -> Metadata | None:
        """Describe the parameters as they are outside `sparse_weights`. None while the model is dense."""
        return self.sparse.metadata(self._is_latent) if self._recipe else None

    def before_save(self) -> None:
        """Make the weights alone tell their masks, by storing each kept zero as -0.0."""
        has_not_trained = not (self._recipe or self.in_training or self._dense_steps)
        if has_not_trained and not self.sparse.dense_weights():
            # A model that came sparse gets its record, even before any training.
            self._switch_to(FixedMasks(self.sparse))
        # Marking is collective. Doing it only once a step lets one rank save by itself after training.
        if self._zeros_marked_at != self._step:
            self._zeros_marked_at = self._step
            self.sparse.mark_kept_zeros()

    def save_teacher(self, staging: Staging) -> None:
        """Put the teacher in a checkpoint, if there is one that a resumed run could not load by name."""
        if self.teacher and self._recipe and not self.sparse.settings.teacher:
            self.teacher.weights.save(staging)

    # The end of a run.

    def end(self) -> None:
        """Leave the model with fixed masks, check its weights, and give the verdict."""
        has_reloaded_weights = self._best_checkpoint()
        if not self._recipe:
            logger.warning(
                f"Training stopped before asp_start_step ({self._dense_steps}). The model is pruned now, "
                "without the steps that would recover its accuracy."
            )
            self._prune()
        mask_hook_of(self._optimizer).follow_recipe(None)
        self._optimizer = None
        if self._is_latent or has_reloaded_weights:
            self._switch_to(FixedMasks(self.sparse))
        self.before_save()
        self._report()
        remove_blocks(self.trainer.args)

    def _report(self) -> None:
        trainer = self.trainer
        self.losses = logged_losses(trainer)
        if self.losses:
            self.losses |= self.probe.measure(FINAL)
        try:
            line = closing_line(self.sparse, self.losses)
        except ASPError as error:
            # Raising here would lose the run, which can still be saved as a dense model.
            logger.warning(str(error))
            return
        if getattr(trainer, "gives_own_verdict", False):
            return
        self.verdict = self._judge.at_the_end()
        if trainer.args.process_index == 0:
            self.verdict.save(trainer.args.output_dir)
        log = logger.warning if self.verdict.is_clearly_worse else logger.info
        log(f"{line}\n{self.verdict.describe(NEXT_STEP)}")

    def detach(self) -> None:
        """Leave the model usable by others. Call it whenever training is left, by an exception too."""
        self._optimizer = None
        if self._recipe:
            self._recipe.detach()


def _forget_best_model(trainer: Trainer) -> None:
    """Keep the dense phase from coming back by `load_best_model_at_end`, and from using up the patience."""
    trainer.state.best_metric = None
    trainer.state.best_model_checkpoint = None
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            callback.early_stopping_patience_counter = 0
