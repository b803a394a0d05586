"""The callback, which brings the mixin to any PaddleNLP Trainer and passes its events to the sparse run."""

import functools

from paddlenlp.trainer import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from paddlenlp.trainer.trainer_callback import CallbackHandler

from ...config import ASPConfig
from ...errors import ASPError
from ...patches import resuming
from ...runtime.call_stack import calling_objects, calling_trainer
from ...runtime.patching import run_after
from .checks import check_erased_degrees
from .mixin import extend
from .sparse_run import SparseRun

_ADD_IT = "Pass it in `callbacks`, or call trainer.add_callback before train()."


class ASPCallback(TrainerCallback):
    """Prunes the model of any PaddleNLP Trainer to N:M in `train()`, and keeps it so.

    Pass the class or an instance in `callbacks`, or to `trainer.add_callback`. It changes that Trainer in
    place, which also gains atomic checkpoints and an exact resume.

    Args:
        **settings: The `asp_*` flags of `ASPTrainingArguments` without their prefix, such as `pattern`,
            `method`, `recipe`, `start_step`, `teacher` or `exclude`. Those that are not given come from the
            Trainer's arguments, or else have their defaults.

    Raises:
        ASPError: If a setting is unknown, or has a wrong value.
    """

    def __init__(self, **settings: object) -> None:
        ASPConfig.parse(**settings)
        self.asp_settings = settings
        self._trainer: Trainer | None = None
        self._must_begin = False
        _watch_add_callback()
        # If `add_callback` was given the class and not an instance, it is building this callback right now.
        _extend_adding_trainer(self)

    def on_init_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self._attach(args)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        trainer = self._attach(args)
        # Unless it came by `callbacks=` or `trainer.add_callback`, the mixin has only just been added.
        if state.global_step and not trainer.asp_resumed_from:
            raise ASPError(f"ASPCallback joined this Trainer too late to check its checkpoint. {_ADD_IT}")
        trainer.callback_handler.fix_optimizer()
        self._must_begin = True
        # AutoTrainer wraps its optimizer and loads the checkpoint only after this event.
        if not args.enable_auto_parallel:
            self._begun_run()

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._begun_run()

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._begun_run().before_step()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if resuming.only_spare_batches_remain(self._begun_run().trainer):
            control.should_epoch_stop = True

    def on_train_end(self, *_: object, **__: object) -> None:
        self._begun_run().end()

    def _attach(self, args: TrainingArguments) -> Trainer:
        """Extend the Trainer that is calling this callback, configure its run, and return it."""
        check_erased_degrees(args)
        trainer = calling_trainer(args)
        extend(trainer)
        trainer.asp_active_run(reread_settings=True)
        self._trainer = trainer
        return trainer

    def _begun_run(self) -> SparseRun:
        """Return the Trainer's run, and begin it if `on_train_begin` has left that to a later event."""
        if self._trainer is not None:
            run = self._trainer.asp_active_run()
            if run and self._must_begin:
                self._must_begin = False
                run.begin()
            if run and run.in_training:
                return run
        raise ASPError(f"ASPCallback joined this Trainer after training had begun. {_ADD_IT}")


@functools.cache
def _watch_add_callback() -> None:
    """Notice `trainer.add_callback`. No event tells a callback of it before `train()` loads a checkpoint."""
    run_after(CallbackHandler, "add_callback", lambda _, callback: _extend_adding_trainer(callback))


def _extend_adding_trainer(callback: object) -> None:
    """Extend the Trainer whose `add_callback` is running, if `callback` is an `ASPCallback`."""
    if isinstance(callback, ASPCallback):
        for trainer in calling_objects(Trainer.add_callback):
            extend(trainer)
