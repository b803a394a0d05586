"""What each phase of a training run costs on the simulated device."""

from collections import defaultdict
from dataclasses import dataclass

from paddlenlp.trainer import TrainerCallback

from tests.device.simulator import counters


@dataclass(frozen=True)
class Cost:
    """The peak of device memory in bytes, and the number and bytes of the copies to the host."""

    peak: int
    host_copies: int
    host_bytes: int


def cost_of(work):
    """What `work()` costs. Its peak is counted above the memory that was in use before it."""
    before = counters().live
    counters().reset()
    work()
    return Cost(counters().peak - before, counters().host_copies, counters().host_bytes)


class Meter(TrainerCallback):
    """Gives `costs` a list for each phase: start, prune, step, log, evaluate and save. Add it last."""

    def __init__(self):
        self.costs = defaultdict(list)
        counters().reset()

    def _end(self, phase):
        self.costs[phase].append(Cost(counters().peak, counters().host_copies, counters().host_bytes))
        counters().reset()

    def on_prune_begin(self, *_, **__):
        self._end("start")

    def on_prune_end(self, *_, **__):
        self._end("prune")

    def on_step_begin(self, *_, **__):
        self._end("start")

    def on_step_end(self, *_, **__):
        self._end("step")

    def on_log(self, *_, logs, **__):
        # The line of pruning belongs to that phase.
        if "asp_dense_loss" in logs:
            return
        self._end("log" if "loss" in logs else "evaluate")

    def on_save(self, *_, **__):
        self._end("save")
