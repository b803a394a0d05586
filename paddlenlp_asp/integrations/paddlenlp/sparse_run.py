"""A Trainer's sparse run: its settings, and what happens at its start, at pruning and at its end."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddlenlp.trainer import EarlyStoppingCallback
from paddlenlp.trainer.trainer import TRAINING_ARGS_NAME
from paddlenlp.utils.log import logger

from ...config import ASPConfig
from ...errors import ASPError, first_few
from ...lora.pruned_base import keep_base
from ...metadata import folder_metadata, model_metadata
from ...patches import resuming
from ...pruning.calibration.pipeline import cannot_calibrate
from ...pruning.names import first_match
from ...pruning.sparse_model import SparseModel
from ...pruning.trained import why_trained
from ...runtime.ranks import all_gather_objects
from ...scoring.verdict import Verdict
from ...storage.pickles import plain_attributes
from ...training.controller import Controller
from ...training.recipes.base import Schedule
from .calibration_data import draw, model_inputs
from .checks import check_can_prune, check_supported
from .pruning_cost import DENSE, FINAL, PRUNED, LossProbe, closing_line, logged_losses
from .retraining import Retraining, settings_for_retraining
from .run_verdict import NEXT_STEP, RunVerdict


class SparseRun:
    """Ties a `Controller` to a Trainer, as its `Host`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.controller = Controller(self)
        self._probe = LossProbe(trainer, self.controller)
        self._retraining: Retraining | None = None
        self.losses: dict[str, float] = {}
        """After training, the losses before pruning, after it and at the end."""
        self.judge: RunVerdict
        self.verdict: Verdict | None = None

    def configure(self, given: dict[str, Any]) -> None:
        """Complete the `given` settings from the model and the checkpoint, and check them."""
        trainer = self._trainer
        settings = with_settings_of(trainer.asp_resumed_from, ASPConfig.parse(**given))
        sparse = SparseModel(trainer.model, self._with_own_globs(settings, given))
        if settings.retrains:
            sparse.settings = settings_for_retraining(trainer, sparse)
        check_supported(trainer.args, sparse)
        self.controller.sparse = sparse

    def planning(self, loop: dict[str, Any]) -> AbstractContextManager[None]:
        """Return the context of the Trainer's loop, on entering which the `loop`'s arguments may change."""
        retrains = self.controller.sparse.settings.retrains
        self._retraining = Retraining(self._trainer, self.controller, loop["max_steps"]) if retrains else None
        return self._retraining.lengthening(loop) if self._retraining else nullcontext()

    def begin(self) -> None:
        """Call it once the weights and the optimizer's state are loaded."""
        trainer, controller = self._trainer, self.controller
        args, steps, checkpoint = trainer.args, trainer.state.max_steps, trainer.asp_resumed_from
        if (sparse := controller.sparse).settings.retrains:
            if not self._retraining:
                raise ASPError("For the recipe retrain, pass ASPCallback in `callbacks`, or to add_callback.")
            sparse.settings = replace(sparse.settings, start_step=self._retraining.dense_steps)
        self._probe, self.losses = LossProbe(trainer, controller), {}
        self.judge = RunVerdict(trainer, controller, self._probe)
        schedule = Schedule(steps, args.warmup_steps or int(args.warmup_ratio * steps))
        controller.begin(trainer.optimizer, schedule, checkpoint, trainer.tokenizer)
        if not controller.in_dense_phase:
            keep_base(trainer, controller.sparse)
        if checkpoint:
            resuming.restore_data_order(trainer, checkpoint)

    def end(self) -> None:
        trainer = self._trainer
        self.controller.end(bool(trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint))
        if losses := logged_losses(trainer):
            self.losses = losses | self._probe.measure(FINAL)
        try:
            line = closing_line(self.controller.sparse, self.losses)
        except ASPError as error:
            # Raising here would lose the run, which can still be saved as a dense model.
            return logger.warning(str(error))
        if getattr(trainer, "gives_own_verdict", False):
            return
        self.verdict = self.judge.at_the_end()
        if trainer.args.process_index == 0:
            self.verdict.save(trainer.args.output_dir)
        log = logger.warning if self.verdict.is_clearly_worse else logger.info
        log(f"{line}\n{self.verdict.describe(NEXT_STEP)}")

    def step(self) -> int:
        return self._trainer.state.global_step

    def autocast(self) -> AbstractContextManager[Any]:
        return self._trainer.autocast_smart_context_manager()

    def check_can_prune(self) -> None:
        check_can_prune(self._trainer.args, self.controller.sparse)

    def calibration_batches(self) -> list[Any]:
        drawn = draw(self._trainer, self.controller.sparse, with_calibration=True)
        return self._model_inputs(drawn.calibration)

    def trial_batches(self) -> list[Any]:
        drawn = draw(self._trainer, self.controller.sparse, with_calibration=False)
        return self._model_inputs(drawn.held_out) or self.calibration_batches()

    @contextmanager
    def around_pruning(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        trainer.asp_folder.set_earlier_run_aside()
        entry = self._retraining.end_dense_phase() if self._retraining else {}
        handler.call_optional_event("on_prune_begin")
        # A resumed LoRA run prunes its base again, and has these figures from the first time.
        losses = {} if logged_losses(trainer) else self._probe.measure(DENSE)
        if losses and (self.step() or why_trained(self.controller.sparse)):
            self.judge.measure_dense()
        yield
        if losses:
            entry |= losses | self._probe.measure(PRUNED)
        if entry:
            trainer.log(entry)
        keep_base(trainer, self.controller.sparse)
        # The dense phase must neither come back through load_best_model_at_end, nor use up the patience.
        trainer.state.best_metric = trainer.state.best_model_checkpoint = None
        for callback in handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                callback.early_stopping_patience_counter = 0
        handler.call_optional_event("on_prune_end")

    def _model_inputs(self, batches: list[Any]) -> list[Any]:
        inputs = [model_inputs(self._trainer, batch) for batch in batches]
        if inputs and isinstance(inputs[0], dict) and inputs[0].keys() <= set(self._trainer.label_names):
            where = f"on batches of {first_few(batches[0])}, which are not the model's own arguments"
            raise cannot_calibrate(self.controller.sparse.settings, where)
        return inputs

    def _with_own_globs(self, settings: ASPConfig, given: dict[str, Any]) -> ASPConfig:
        """A pruned model keeps its choice of weights, unless the run or its checkpoint makes another."""
        model, checkpoint = self._trainer.model, self._trainer.asp_resumed_from
        if not (own := model_metadata(model)):
            return settings
        saved, names = (checkpoint and folder_metadata(checkpoint)) or own, list(model.state_dict())
        for setting in (name for name in ("include", "exclude") if given[name] is None):
            # Under another head, a glob may have nothing left to match.
            globs = set(getattr(own.settings, setting)) & set(getattr(saved.settings, setting))
            matching: Any = tuple(glob for glob in sorted(globs) if first_match((glob,), names))
            settings = replace(settings, **{setting: matching})
        return settings


def with_settings_of(checkpoint: str | None, settings: ASPConfig) -> ASPConfig:
    """Fill in the method, the samples and the step of pruning of the checkpoint's run, unless given now.

    So a run that has yet to prune does as it would have done, whatever the defaults were when it began.
    It is collective.
    """
    if not checkpoint:
        return settings
    path = Path(checkpoint, TRAINING_ARGS_NAME)
    names = ("asp", "asp_method", "asp_calibration_samples", "asp_recipe", "asp_start_step")
    own = plain_attributes(path, names) if path.is_file() else {}
    if folder_metadata(checkpoint):
        # It has pruned already, perhaps under a layout in which this run could not.
        own.pop("asp_method", None)
    saved = next(filter(None, all_gather_objects(own)), {})
    if not saved.get("asp"):
        return settings
    method = saved.get("asp_method", "auto") if settings.method == "auto" else settings.method
    samples = settings.calibration_samples or saved.get("asp_calibration_samples")
    if settings.retrains and saved.get("asp_start_step"):
        settings = replace(settings, recipe=saved["asp_recipe"], start_step=saved["asp_start_step"])
    return replace(settings, method=method, calibration_samples=samples)
