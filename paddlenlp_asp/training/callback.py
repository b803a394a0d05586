"""The callback: a door from any PaddleNLP Trainer to `SparseRun`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddlenlp.trainer import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import ASPError
from ..pruning.settings import DEFAULTS, Settings
from ..upstream.trainer_access import calling_trainer, resumed_checkpoint
from .extras import add_extras
from .run import SparseRun


def settings_from(args: TrainingArguments) -> dict[str, Any]:
    return {name: getattr(args, f"asp_{name}", default) for name, default in DEFAULTS.items()}


class ASPCallback(TrainerCallback):
    """Keeps a model N:M sparse under any PaddleNLP Trainer. Pass the class or an instance.

    The settings are the `asp_*` flags without the prefix. Those not given come from
    `ASPTrainingArguments`, else the defaults.
    """

    keeps_pattern = True

    def __init__(self, **settings: Any) -> None:
        Settings.parse(**settings)
        self._settings = settings
        self._run: SparseRun
        self._begin: Callable[[], None] | None = None

    def on_init_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._join(calling_trainer(args))

    def on_train_begin(
        self, args: TrainingArguments, *_: Any, train_dataloader: Any = None, **__: Any
    ) -> None:
        # A callback added with add_callback() has seen no on_init_end.
        trainer = calling_trainer(args)
        self._join(trainer)
        self._begin = partial(self._run.begin, train_dataloader, resumed_checkpoint(trainer))
        # AutoTrainer wraps its optimizer and loads the checkpoint only after this event.
        if not args.enable_auto_parallel:
            self._begin_once()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._begin_once()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._run.before_step()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._run.epoch_is_spent():
            control.should_epoch_stop = True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._begin_once()
        self._run.end()

    def _begin_once(self) -> None:
        begin, self._begin = self._begin, None
        if begin:
            begin()

    def _join(self, trainer: Trainer) -> None:
        if sum(isinstance(callback, ASPCallback) for callback in trainer.callback_handler.callbacks) > 1:
            raise ASPError(
                "This Trainer has two ASPCallbacks. ASPTrainer adds one when asp is true, unless `callbacks` "
                "has one already."
            )
        add_extras(trainer)
        if not hasattr(trainer, "asp_run"):
            trainer.asp_run = SparseRun(trainer)
        self._run = trainer.asp_run
        self._run.configure(self, Settings.parse(**settings_from(trainer.args) | self._settings))
