"""The callback, which brings the mixin to any PaddleNLP Trainer and passes its events to the controller."""

from typing import Any

from paddlenlp.trainer import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...config import DEFAULTS, ASPConfig
from ...errors import ASPError
from ...patches import resuming
from ...runtime.call_stack import calling_trainer, notice_add_callback
from ...training.controller import Controller
from .mixin import extend

_ADD_IT = "Pass it in `callbacks`, or call trainer.add_callback before train()."


def settings_from(args: TrainingArguments) -> dict[str, Any]:
    return {name: getattr(args, f"asp_{name}", default) for name, default in DEFAULTS.items()}


class ASPCallback(TrainerCallback):
    """Keeps a model N:M sparse under any PaddleNLP Trainer. Pass the class or an instance.

    The settings are the `asp_*` flags without the prefix. Those not given come from
    `ASPTrainingArguments`, or else from the defaults.
    """

    def __init__(self, **settings: Any) -> None:
        ASPConfig.parse(**settings)
        self._settings = settings
        self._trainer: Any = None
        self._must_begin = False
        notice_add_callback(ASPCallback, extend)

    def asp_settings(self, args: TrainingArguments) -> dict[str, Any]:
        return settings_from(args) | self._settings

    def on_init_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._attach(calling_trainer(args))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._attach(calling_trainer(args))
        # Unless it came by `callbacks=` or `trainer.add_callback`, the mixin has only just been added.
        if state.global_step and not self._trainer.asp_resumed_from:
            raise ASPError(f"ASPCallback joined this Trainer too late to check its checkpoint. {_ADD_IT}")
        self._trainer.callback_handler.fix_optimizer()
        self._must_begin = True
        # AutoTrainer wraps its optimizer and loads the checkpoint only after this event.
        if not args.enable_auto_parallel:
            self._running_controller()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._running_controller()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._running_controller().before_step()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._running_controller()
        if resuming.only_spare_batches_remain(self._trainer):
            control.should_epoch_stop = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._running_controller()
        self._trainer.asp_run.end()

    def _attach(self, trainer: Trainer) -> None:
        extend(trainer)
        trainer.asp_controller(reread_settings=True)
        self._trainer = trainer

    def _running_controller(self) -> Controller:
        trainer = self._trainer
        controller = trainer and trainer.asp_controller()
        if self._must_begin:
            self._must_begin = False
            trainer.asp_run.begin()
        if not (controller and controller.in_training):
            raise ASPError(f"ASPCallback joined this Trainer after training had begun. {_ADD_IT}")
        return controller
