"""The recipe `retrain`: the user's whole run trains the dense model, and a sparse phase is added to it."""

import copy
from dataclasses import replace

from ...config import ASPConfig
from ...files import Json
from ...metadata import folder_metadata
from .base import Schedule
from .fixed import FixedMasks

# The log's entry for the step of pruning, which a resumed run reads.
_DENSE_STEPS = "asp_dense_steps"
_RATE_FACTOR = 2


class Retrain(FixedMasks):
    """The sparse phase learns from the finished dense model, and repeats its schedule at a higher rate."""

    prunes_best_model = True

    def complete_settings(self, checkpoint: str | None, log_history: list[Json]) -> ASPConfig:
        """Turn distillation on. A model that came pruned has no teacher, so it trains once, as `fixed`."""
        if checkpoint:
            came_pruned = folder_metadata(checkpoint) and not _step_of_pruning(log_history)
        else:
            came_pruned = not self.sparse.dense_weights()
        if came_pruned:
            return replace(self.sparse.settings, recipe="fixed")
        return replace(self.sparse.settings, distill=True)

    def plan(self, schedule: Schedule) -> None:
        self.schedule = schedule
        state = schedule.resumed_state
        pruned_at = _step_of_pruning(state["log_history"])
        self.end_dense_phase(pruned_at or max(schedule.max_steps, state["global_step"]))

    def end_dense_phase(self, step: int) -> Json:
        self.dense_steps = step
        self.max_steps = self.sparse.settings.steps_in_all(step)
        return {_DENSE_STEPS: step}

    def start(self) -> None:
        """Apply the masks, and take over the rates of the user's scheduler."""
        super().start()
        scheduler = self.schedule.scheduler
        self._replay = copy.deepcopy(scheduler)
        self._replay.step(0)
        self._dense_rate = scheduler.get_lr
        scheduler.get_lr = self._sparse_rate
        scheduler.last_lr = self._sparse_rate()

    def detach(self) -> None:
        self.schedule.scheduler.get_lr = self._dense_rate

    def _sparse_rate(self) -> float:
        """Return this step's rate: that of the dense schedule, stretched over the sparse phase."""
        sparse_steps = max(self.schedule.scheduler.last_epoch - self.dense_steps, 0)
        progress = sparse_steps / (self.max_steps - self.dense_steps)
        # Some schedulers work each rate out from the last, so the copy takes every step.
        while self._replay.last_epoch < int(progress * self.schedule.max_steps):
            self._replay.step()
        return _RATE_FACTOR * self._replay.last_lr


def _step_of_pruning(log_history: list[Json]) -> int:
    """Return the step at which a run of this recipe has pruned its model, or 0 if it has not."""
    return next((entry[_DENSE_STEPS] for entry in log_history if _DENSE_STEPS in entry), 0)
