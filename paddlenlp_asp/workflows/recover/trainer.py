"""The Trainer of `recover`, which goes on while the distance from the teacher falls on held-out text."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import dropwhile, pairwise
from pathlib import Path
from statistics import fmean

import paddle
from paddle.optimizer.lr import LRScheduler
from paddlenlp.trainer import ProgressCallback, TrainerControl, TrainerState, TrainingArguments
from tqdm import tqdm

from ...errors import tell_once
from ...integrations.paddlenlp.trainer import ASPTrainer
from ...patches.resuming import saved_state
from ...runtime.layers import evaluating_with
from ...runtime.ranks import from_first_rank
from ...runtime.tensors import as_inputs
from ...scoring.comparison import Comparison, predict
from ...tasks.base import Outputs, Task
from ...tasks.sample_maker import Sample

# The keys of a check in the log. The two are on different scales.
DISTANCE = "asp_pruned_distance"
BLOCK_ERROR = "asp_block_error"
# A check that gains less than this share is a stall. Each stall cuts the rate, and the last ends the run.
_LEAST_GAIN = 0.01
_RATE_CUT = 1 / 3
_MOST_STALLS = 3
# Until a run of any length has gained this share, it is checked often, and those checks are stalls.
_FIRST_GAIN = 0.001
_STEPS_BETWEEN_FIRST_CHECKS = 16


def distances_in(history: list[dict[str, float]], key: str) -> list[float]:
    """Return the distance from the teacher at each check. The first check comes before any step."""
    return [entry[key] for entry in history if key in entry]


def _since_first_gain(distances: list[float]) -> list[float]:
    """Return the distances from the first one that is clearly below that of the given model."""
    return list(dropwhile(lambda distance: not distance < (1 - _FIRST_GAIN) * distances[0], distances))


class RecoveryTrainer(ASPTrainer):
    """A Trainer that checks its distance from the teacher every `eval_steps`, and slows and stops by that.

    It keeps the checks in `log_history`, which a resume restores.
    """

    gives_own_verdict = True
    """`recover` judges the model as it saves it, so the Trainer does not."""
    check_key = DISTANCE
    """With `BLOCK_ERROR`, it trains and checks by each block's output, and not by the model's."""

    room_to_remember = 0
    """How many values of its hidden states the teacher may keep, so that it runs once on each batch."""

    def recover(
        self, task: Task, held_out: list[Sample], checkpoint: str | None, stops_early: bool, checks_anew: bool
    ) -> None:
        """Train, and leave the model at its best step on the `held_out` batches.

        Without `stops_early`, it keeps to its schedule once it has gained. `checks_anew` forgets
        the checks of the `checkpoint`.
        """
        self._task = task
        self._held_out = held_out
        self._stops_early = stops_early
        self._checks_anew = checks_anew
        args = self.args
        state = saved_state(args, checkpoint)
        if not checks_anew and self._stalls(state["log_history"]) >= _MOST_STALLS:
            # The run has ended already.
            args.max_steps = state["global_step"]
        args.load_best_model_at_end = True
        args.metric_for_best_model = "distance"
        args.greater_is_better = False
        self.remove_callback(ProgressCallback)
        self.add_callback(_CheckAndProgressCallback(self))
        self.train(resume_from_checkpoint=checkpoint)

    def begin(self) -> None:
        """Tell the teacher, which exists only now, what to teach, and make the first check."""
        assert self.asp_run and self.asp_run.teacher
        self._run = self.asp_run
        self._teacher = self.asp_run.teacher
        self._teacher.teaches_blocks = self.check_key == BLOCK_ERROR
        self._teacher.room_to_remember = self.room_to_remember
        state = self.state
        if self._checks_anew:
            state.log_history = [entry for entry in state.log_history if self.check_key not in entry]
        if not distances_in(state.log_history, self.check_key):
            state.best_model_checkpoint = None
            self.evaluate()
        if state.best_model_checkpoint:
            # The folder may have been moved, or the checkpoint deleted.
            best = Path(self.args.output_dir, Path(state.best_model_checkpoint).name)
            state.best_model_checkpoint = str(best) if best.is_dir() else None

    def create_scheduler(self, num_training_steps: int) -> LRScheduler:
        """Return the usual scheduler, with its rate cut once for each stall."""
        scheduler = super().create_scheduler(num_training_steps)
        usual_rate = scheduler.get_lr
        scheduler.get_lr = lambda: usual_rate() * _RATE_CUT ** self._stalls(self.state.log_history)
        return scheduler

    def evaluate(self, *_: object, **__: object) -> dict[str, float]:
        """Make one check, and stop the run at its last stall."""
        own_distance = self._block_error() if self._teacher.teaches_blocks else self._output_error()
        # Ranks may round differently, and must all decide alike.
        distance = from_first_rank(own_distance)
        self.log({self.check_key: distance})
        self.control.should_evaluate = False
        if self._stalls(self.state.log_history) >= _MOST_STALLS:
            self.control.should_training_stop = True
        return {"eval_distance": distance}

    @paddle.no_grad()
    def _block_error(self) -> float:
        with self.autocast_smart_context_manager(), evaluating_with(self.model, lambda weight: weight):
            forwards = [partial(self.model, **as_inputs(batch)) for batch in self._held_out]
            return fmean(float(self._run.teacher_loss(forward)) for forward in forwards)

    def _output_error(self) -> float:
        comparison = Comparison(self._task)
        for batch in self._held_out:
            wanted = self._predict(batch, self._teacher.weights.value_of)
            comparison.add(batch, wanted, self._predict(batch, paddle.Tensor.detach))
        return comparison.distance()

    def _predict(self, batch: Sample, weights: Callable[[paddle.Tensor], paddle.Tensor]) -> Outputs:
        with self.autocast_smart_context_manager():
            return [output.astype("float32") for output in predict(self.model, batch, weights)]

    def _stalls(self, history: list[dict[str, float]]) -> int:
        """Count the checks that have gained too little. In a run of a given length, only the first can."""
        distances = distances_in(history, self.check_key)
        gaining = _since_first_gain(distances)
        # The first two checks after the start are no stalls: at its peak rate, a good run may lose.
        stalls = max(len(distances[3:]) - len(gaining), 0)
        if self._stops_early:
            # Written so that a distance of NaN is a stall.
            stalls += sum(not later < (1 - _LEAST_GAIN) * earlier for earlier, later in pairwise(gaining))
        return stalls


class _CheckAndProgressCallback(ProgressCallback):
    """Asks for the checks, each with a checkpoint, and shows the time and the latest distance."""

    def __init__(self, trainer: RecoveryTrainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._steps_taken = 0

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._trainer.begin()
        super().on_train_begin(*args, **kwargs)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_step_end(args, state, control, **kwargs)
        steps_left = state.max_steps - state.global_step
        key = self._trainer.check_key
        interval = _STEPS_BETWEEN_FIRST_CHECKS
        if _since_first_gain(distances_in(state.log_history, key)):
            interval = args.eval_steps
        last_check = max(entry["step"] for entry in state.log_history if key in entry)
        control.should_evaluate = steps_left <= 0 or state.global_step - last_check >= interval
        control.should_save |= control.should_evaluate
        self._steps_taken += 1
        # The first step also warms the device up, so the three after it are timed.
        if self._steps_taken == 1:
            self._start = time.monotonic()
        elif self._steps_taken == 4 and state.is_world_process_zero:
            minutes = math.ceil(steps_left * (time.monotonic() - self._start) / 3 / 60)
            with tqdm.external_write_mode():
                tell_once(
                    f"This takes up to {state.max_steps:,} steps, and at most about {minutes:,} min more."
                )

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        name = self._trainer.check_key
        if self.training_bar is not None and name in logs:
            self.training_bar.set_postfix_str(f"distance from the teacher {logs[name]:.4g}")
