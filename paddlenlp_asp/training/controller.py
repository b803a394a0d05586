"""The life of a sparse run: when to prune, which recipe runs, and what a save or an evaluation must see."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pkgutil import resolve_name
from typing import Any, Protocol

import paddle
from paddlenlp.utils.log import logger

from ..config import RECIPES, ASPConfig
from ..errors import ASPError
from ..lora.masking import adapters_of
from ..metadata import Metadata, folder_metadata, model_metadata, set_metadata
from ..pruning.mask_state import restore_kept_zeros
from ..pruning.metadata_checks import note_unsaved
from ..pruning.prune import dry_run_calibration, prune_calibrated
from ..pruning.sparse_model import SparseModel
from ..pruning.trained import why_trained
from ..runtime.layers import hooked
from ..runtime.ranks import fail_together
from ..storage.staging import Staging
from ..tasks import task_of
from .distillation import Teacher, base_of, logits_in, task_loss
from .masked_forward import unmask_layers
from .optimizer_hook import mask_hook_of
from .recipes.base import Recipe, Schedule
from .recipes.fixed import FixedMasks


class Host(Protocol):
    """What the controller needs from the training loop that runs it."""

    def step(self) -> int: ...

    def autocast(self) -> AbstractContextManager[Any]: ...

    def calibration_batches(self) -> list[Any]: ...

    def trial_batches(self) -> list[Any]:
        """Return a few batches like those, to try the model on before the step of pruning."""

    def check_can_prune(self) -> None:
        """Raise if this loop cannot prune the model, which is dense, by the method that was chosen."""

    def around_pruning(self) -> AbstractContextManager[None]: ...


def recipe_class(settings: ASPConfig) -> type[Recipe]:
    return resolve_name(RECIPES[settings.recipe])


class Controller:
    """One for each Trainer. The host sets `sparse`, then calls `begin`, `before_step` and `end`."""

    sparse: SparseModel

    def __init__(self, host: Host) -> None:
        self._host = host
        self._optimizer: Any = None
        self._dense_steps = 0
        self._schedule = Schedule()
        self._recipe: Recipe | None = None
        """None until the model is pruned."""
        self.teacher: Teacher | None = None
        self._zeros_marked_at: int | None = None

    @property
    def in_training(self) -> bool:
        return self._optimizer is not None

    @property
    def in_dense_phase(self) -> bool:
        return self.in_training and not self._recipe

    def begin(self, optimizer: Any, schedule: Schedule, checkpoint: str | None, tokenizer: Any) -> None:
        """Start a run, after the weights and the optimizer's state have been loaded from `checkpoint`."""
        sparse, settings = self.sparse, self.sparse.settings
        self._dense_steps = settings.dense_steps(schedule.max_steps)
        metadata = folder_metadata(checkpoint) if checkpoint else model_metadata(sparse.model)
        if checkpoint and metadata:
            _check_same_settings(checkpoint, metadata.settings, settings)
        sparse.rotated |= bool(metadata and metadata.rotated)
        latent = bool(metadata and metadata.latent) or (self._is_latent() and not checkpoint)
        self._optimizer, self._schedule, self._zeros_marked_at = optimizer, schedule, None
        self._switch_to(None)
        mask_hook_of(optimizer).expects_masks = False
        sparse.check_finite()
        sparse.release_unchosen()
        if checkpoint:
            restore_kept_zeros([candidate.weight for candidate in sparse.chosen], sparse.layout())
        is_pruned = latent or sparse.keep_existing_masks()
        if not is_pruned:
            if settings.method == "auto":
                self._choose_method(resumes_sparse_run=bool(checkpoint and metadata))
            self._host.check_can_prune()
        self._find_teacher(checkpoint, is_pruned, tokenizer)
        if is_pruned:
            if not (latent or recipe_class(settings).latent):
                logger.info(f"The model is {settings.pattern} already, and keeps its mask from now on.")
            self._switch_to(recipe_class(settings))
        elif self._host.step() >= schedule.max_steps:
            logger.warning("The checkpoint is of a finished dense run, so no step follows the pruning.")
        self.before_step()
        if sparse.settings.calibrated and not self._recipe:
            dry_run_calibration(sparse, self._host.trial_batches(), self._host.autocast)

    def before_step(self) -> None:
        if not self._recipe and self._host.step() >= self._dense_steps:
            self._prune()
        if self._recipe:
            self._recipe.before_step(self._host.step())

    def end_dense_phase(self) -> None:
        """Have the next step prune, though `asp_start_step` has not come."""
        self._dense_steps = self._host.step()

    @property
    def needs_no_labels(self) -> bool:
        return bool(self.teacher and self._recipe) and self.sparse.settings.needs_no_labels

    def teacher_loss(self, run_student: Callable[[], Any]) -> Any:
        """Return the loss of a run that needs no labels. Until the model is copied, it is its own teacher."""
        return (
            task_loss(self.teacher.blend(self._task, run_student, None)) if self.teacher else paddle.zeros([])
        )

    def compute_loss(self, student_loss: Callable[[], Any], labels: Any) -> Any:
        if self.teacher and self._recipe:
            return self.teacher.blend(self._task, student_loss, labels)
        if self.sparse.settings.distill and self._host.step() == 0:
            # A model that returns no logits should fail at the first step, and not at the step of pruning.
            with hooked([self.sparse.model], lambda *call: logits_in(call[-1]) and None):
                task_loss(result := student_loss())
            return result
        return student_loss()

    def metrics(self) -> dict[str, float]:
        if not self._recipe:
            return self.sparse.density()
        return self._recipe.metrics() | (self.teacher.metrics() if self.teacher else {})

    def end(self, reloaded_weights: bool) -> None:
        """Leave the model with fixed masks. `reloaded_weights` says that it came back from a checkpoint."""
        if not self._recipe:
            logger.warning(
                f"Training stopped before asp_start_step ({self._dense_steps}). The model is pruned now, "
                "without the steps that would recover its accuracy."
            )
            self._prune()
        optimizer, self._optimizer = self._optimizer, None
        mask_hook_of(optimizer).follow_recipe(None)
        if self._is_latent() or reloaded_weights:
            self._switch_to(FixedMasks)
        self.before_save()

    def detach(self) -> None:
        """Call it whenever training is left, by an exception too."""
        self._optimizer = None
        if self._recipe:
            self._recipe.detach()

    @contextmanager
    def sparse_weights(self) -> Iterator[None]:
        """Inside, the parameters and the config are those of the sparse model, under any recipe."""
        with self._recipe.sparse_weights() if self._recipe else nullcontext():
            if not self._is_latent():
                yield
                return
            set_metadata(self.sparse.model, self.sparse.metadata())
            try:
                yield
            finally:
                set_metadata(self.sparse.model, self.metadata())

    def metadata(self) -> Metadata | None:
        """Describe the parameters as they are outside `sparse_weights`. None while the model is dense."""
        return self.sparse.metadata(self._is_latent()) if self._recipe else None

    def before_save(self) -> None:
        if not (self._recipe or self.in_training or self._dense_steps or self.sparse.dense_weights()):
            # A model that came sparse gets its record, even before any training.
            self._switch_to(FixedMasks)
        # Marking is collective. Doing it only once a step lets one rank save by itself after training.
        if self._zeros_marked_at != self._host.step():
            self._zeros_marked_at = self._host.step()
            self.sparse.mark_kept_zeros()

    def save_teacher(self, staging: Staging) -> None:
        if self.teacher and self._recipe:
            with fail_together():
                self.teacher.save(staging)

    def _is_latent(self) -> bool:
        return self._recipe is not None and self._recipe.latent

    def _choose_method(self, resumes_sparse_run: bool) -> None:
        sparse = self.sparse
        if resumes_sparse_run and adapters_of(sparse.model):
            # No other method prunes an adapter's base under a Trainer.
            trained, cause = False, "the checkpoint's adapter needs its base pruned again"
        elif self._dense_steps or self._host.step():
            trained, cause = True, "the model takes dense steps first"
        elif sign := why_trained(sparse):
            trained, cause = True, f"the model counts as trained: {sign}"
        else:
            trained, cause = False, "the model is newly initialised"
        sparse.settings = sparse.settings.with_method_for(trained)
        logger.info(f"asp_method auto chose {sparse.settings.method}, because {cause}.")

    def _prune(self) -> None:
        sparse, settings = self.sparse, self.sparse.settings
        with self._host.around_pruning():
            if settings.distill and self.teacher is None:
                self.teacher = Teacher.copy_of(sparse)
            if settings.calibrated:
                prune_calibrated(sparse, self._host.calibration_batches, self._host.autocast)
            note_unsaved(sparse.model)
            self._switch_to(recipe_class(settings))

    def _switch_to(self, recipe_type: type[Recipe] | None) -> None:
        if self._recipe:
            self._recipe.finish()
        # Another Trainer's interrupted run may have left the layers masked.
        unmask_layers(self.sparse.model)
        self._recipe, recipe = None, recipe_type(self.sparse, self._schedule) if recipe_type else None
        if recipe:
            recipe.start()
            self._recipe = recipe
            if recipe.latent:
                set_metadata(self.sparse.model, self.metadata())
            else:
                # Attaching a mask marks the kept zeros of the full weight, on every rank.
                self._zeros_marked_at = self._host.step()
        if self.in_training:
            mask_hook_of(self._optimizer).follow_recipe(recipe)

    def _find_teacher(self, checkpoint: str | None, is_pruned: bool, tokenizer: Any) -> None:
        settings = self.sparse.settings
        if settings.distill:
            self._task = task_of(base_of(self.sparse.model), tokenizer)
        if settings.teacher:
            self.teacher = Teacher.named(self.sparse, settings.teacher, tokenizer)
        elif not (settings.distill and is_pruned):
            self.teacher = None
        elif checkpoint:
            with fail_together():
                self.teacher = Teacher.saved_in(self.sparse, checkpoint)
        elif self.teacher is None:
            raise ASPError(
                "The model is pruned already, so asp_distill has no dense model to copy: give asp_teacher."
            )


def _check_same_settings(checkpoint: str, saved: ASPConfig, settings: ASPConfig) -> None:
    for name, then in saved.pattern_settings().items():
        if (now := settings.pattern_settings()[name]) != then:
            raise ASPError(
                f"{checkpoint} was trained with asp_{name} {then}, not {now}. Resume with that, or load it "
                "as the model of a new run."
            )
