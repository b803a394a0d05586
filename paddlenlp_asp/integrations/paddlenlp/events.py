"""What must happen at a Trainer's events apart from what its callbacks do."""

import time

from paddlenlp.trainer import Trainer, TrainerCallback, TrainerControl

from ...parallel.sharded import fix_sharded_optimizer, layout_of
from ...patches import semi_auto, sharding


class EventsMixin:
    """Goes on the Trainer's `CallbackHandler`, in dense runs too."""

    asp_trainer: Trainer
    callbacks: list[TrainerCallback]
    _timed_from: tuple[int, float] | None = None
    """The step and the time from which the pace is measured. Pruning starts it anew, and does not count."""

    def call_event(self, event: str, *args: object, **kwargs: object) -> TrainerControl:
        """Do this package's part of an event, and then call the callbacks."""
        trainer = self.asp_trainer
        if event == "on_train_begin":
            self._timed_from = None
            self.fix_optimizer()
        elif event == "on_step_begin":
            # By now the model, the data and the teacher have all been checked.
            trainer.asp_folder.set_earlier_run_aside()
        elif event == "on_step_end":
            trainer.asp_checkpointer.raise_failed_write()
        elif event == "on_epoch_end":
            # The best model is loaded before on_train_end, and a late gather would overwrite it.
            if trainer.control.should_training_stop or trainer.args.load_best_model_at_end:
                layout_of(trainer.optimizer).finish_gathers()
        elif event == "on_train_end":
            layout_of(trainer.optimizer).finish_gathers()
            trainer.asp_checkpointer.wait()
            semi_auto.load_best_model(trainer)

        was_stopping = trainer.control.should_training_stop
        control = super().call_event(event, *args, **kwargs)  # type: ignore[misc]
        if event == "on_step_begin" and not self._timed_from:
            self._timed_from = trainer.state.global_step, time.monotonic()
        if event == "on_evaluate" and control.should_training_stop and not was_stopping:
            run = trainer.asp_active_run()
            if run and run.end_dense_phase_early():
                control.should_training_stop = False
        return control

    def call_optional_event(self, event: str) -> None:
        """Call an event of this package's own, on the callbacks that define it."""
        trainer = self.asp_trainer
        self._timed_from = None
        for callback in self.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(trainer.args, trainer.state, trainer.control, model=trainer.model)

    def progress(self) -> dict[str, float]:
        """Return the run's length and the time left, which a log in a file has no bar to show."""
        state = self.asp_trainer.state
        if not self._timed_from or state.global_step == self._timed_from[0]:
            return {}
        step, start = self._timed_from
        minutes = (time.monotonic() - start) / 60 * (state.max_steps - state.global_step)
        return {
            "max_steps": state.max_steps,
            "remaining_minutes": round(minutes / (state.global_step - step), 1),
        }

    def fix_optimizer(self) -> None:
        """Apply the fixes to a sharded optimizer, which the Trainer has wrapped only just before training."""
        trainer = self.asp_trainer
        if trainer.sharding:
            sharding.update_weight_by_weight(trainer.optimizer)
            fix_sharded_optimizer(trainer.optimizer)
