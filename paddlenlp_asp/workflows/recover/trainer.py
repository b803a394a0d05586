"""The Trainer of `recover`, which goes on while the distance from the teacher falls on held-out text."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import paddle
from paddlenlp.trainer import ProgressCallback
from tqdm import tqdm

from ...errors import tell_once
from ...integrations.paddlenlp.trainer import ASPTrainer
from ...patches.resuming import saved_state
from ...runtime.layers import evaluating_with
from ...runtime.ranks import all_gather_objects
from ...runtime.tensors import as_inputs
from ...scoring.comparison import Comparison, predict
from ...tasks.base import Outputs, Task
from ...tasks.sample_maker import Sample

_DISTANCE = "asp_pruned_distance"
# A check that gains less than this share is a stall. Each stall cuts the rate, and the last ends the run.
_LEAST_GAIN, _CUT, _MOST_STALLS = 0.01, 1 / 3, 3


def distances_in(history: list[dict[str, float]]) -> list[float]:
    """Return the distance from the teacher at each check. The first check comes before any step."""
    return [entry[_DISTANCE] for entry in history if _DISTANCE in entry]


class RecoveryTrainer(ASPTrainer):
    """It checks every `eval_steps`, and decides by the checks in `log_history`, which a resume restores."""

    gives_own_verdict = True
    """`recover` judges the model as it saves it, so the Trainer does not."""
    learns_blocks = False
    """Whether it trains and checks by each block's output, and not by the model's."""

    def recover(
        self, task: Task, held_out: list[Sample], checkpoint: str | None, stops_early: bool, checks_anew: bool
    ) -> None:
        """Leave the model at its best step. `checks_anew` forgets the checks of the `checkpoint`."""
        self._task, self._held_out, self._checks_anew = task, held_out, checks_anew
        self._stops_early, self._wanted = stops_early, dict[int, Outputs]()
        args, state = self.args, saved_state(self.args, checkpoint)
        if not checks_anew and self._stalls(state["log_history"]) >= _MOST_STALLS:
            args.max_steps = state["global_step"]
        args.load_best_model_at_end = True
        args.metric_for_best_model, args.greater_is_better = "distance", False
        self.remove_callback(ProgressCallback)
        self.add_callback(_Progress(self))
        self.train(resume_from_checkpoint=checkpoint)

    def begin(self) -> None:
        """Tell the teacher, which exists only now, what to teach, and make the first check."""
        state, controller = self.state, self.asp_controller()
        assert controller and controller.teacher
        self._controller, self._teacher = controller, controller.teacher
        self._teacher.teaches_blocks = self.learns_blocks
        if self._checks_anew:
            state.log_history = [entry for entry in state.log_history if _DISTANCE not in entry]
        if best := state.best_model_checkpoint:
            # The folder may have been moved, or the checkpoint deleted.
            best = Path(self.args.output_dir, Path(best).name)
            state.best_model_checkpoint = str(best) if best.is_dir() and not self._checks_anew else None
        if not distances_in(state.log_history):
            self.evaluate()

    def create_scheduler(self, num_training_steps: int) -> Any:
        scheduler = super().create_scheduler(num_training_steps)
        scheduler.get_lr = partial(self._rate, scheduler.get_lr)
        return scheduler

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        own = self._block_error() if self.learns_blocks else self._output_error()
        # Ranks may round differently, and must all decide alike.
        distance = all_gather_objects(own)[0]
        self.log({_DISTANCE: distance})
        self.control.should_evaluate = False
        self.control.should_training_stop |= self._stalls(self.state.log_history) >= _MOST_STALLS
        return {"eval_distance": distance}

    @paddle.no_grad()
    def _block_error(self) -> float:
        batches = map(as_inputs, self._held_out)
        with self.autocast_smart_context_manager(), evaluating_with(self.model, lambda weight: weight):
            return fmean(float(self._controller.teacher_loss(partial(self.model, **one))) for one in batches)

    def _output_error(self) -> float:
        comparison = Comparison(self._task)
        for at, batch in enumerate(self._held_out):
            wanted = self._wanted.get(at) or self._predict(batch, self._teacher.value_of)
            if self._task.has_small_output:
                self._wanted[at] = wanted
            comparison.add(batch, wanted, self._predict(batch, paddle.Tensor.detach))
        return comparison.distance()

    def _predict(self, batch: Sample, weights: Callable[[Any], Any]) -> Outputs:
        with self.autocast_smart_context_manager():
            return [output.astype("float32") for output in predict(self.model, batch, weights)]

    def _rate(self, scheduled: Callable[[], float]) -> float:
        return scheduled() * _CUT ** self._stalls(self.state.log_history)

    def _stalls(self, history: list[dict[str, float]]) -> int:
        """A run of a given length has none: it keeps to its schedule."""
        distances = distances_in(history) if self._stops_early else []
        return sum(not later < (1 - _LEAST_GAIN) * earlier for earlier, later in pairwise(distances))


class _Progress(ProgressCallback):
    """Asks for the checks, each with a checkpoint, and shows the time and the latest distance."""

    def __init__(self, trainer: RecoveryTrainer) -> None:
        super().__init__()
        self._trainer, self._steps_taken = trainer, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trainer.begin()
        super().on_train_begin(args, state, control, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        left = state.max_steps - state.global_step
        control.should_evaluate = left <= 0 or state.global_step % args.eval_steps == 0
        control.should_save |= control.should_evaluate
        self._steps_taken += 1
        # The first step also warms the device up, so the three after it are timed.
        if self._steps_taken == 1:
            self._start = time.monotonic()
        elif self._steps_taken == 4 and state.is_world_process_zero:
            minutes = math.ceil(left * (time.monotonic() - self._start) / 3 / 60)
            with tqdm.external_write_mode():
                tell_once(
                    f"This takes up to {state.max_steps:,} steps, and at most about {minutes:,} min more."
                )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and _DISTANCE in logs:
            self.training_bar.set_postfix_str(f"distance from the teacher {logs[_DISTANCE]:.4g}")
