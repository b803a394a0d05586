"""The run's length and the time left, in each line of the loss."""

from types import SimpleNamespace

import pytest
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPCallback, ASPTrainer, ASPTrainingArguments
from tests.support import Logs, llama, trainer_for


class Clock(TrainerCallback):
    """A step takes two minutes, and pruning an hour."""

    seconds = 0

    def on_optimizer_end(self, *_, **__):
        self.seconds += 120

    def on_prune_begin(self, *_, **__):
        self.seconds += 3600


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time = SimpleNamespace(monotonic=lambda: clock.seconds)
    monkeypatch.setattr("paddlenlp_asp.integrations.paddlenlp.events.time", time)
    return clock


def test_the_time_left_counts_the_added_steps_and_not_the_pruning(tmp_path, clock, log):
    logs = Logs()
    trainer_for(llama(), tmp_path, [ASPCallback(recipe="retrain"), clock, logs], max_steps=2).train()
    assert logs.of("max_steps") == [6] * 6
    assert logs.of("remaining_minutes") == [10, 8, 6, 4, 2, 0]
    assert "max_steps: 6, remaining_minutes: 10.0" in log.text


def test_a_resumed_dense_run_takes_its_pace_from_its_own_steps(tmp_path, clock):
    classes = (ASPTrainer, ASPTrainingArguments)
    trainer_for(llama(), tmp_path / "first", None, classes, save_strategy="steps", save_steps=3).train()
    logs = Logs()
    trainer_for(llama(), tmp_path / "second", [clock, logs], classes).train(
        str(tmp_path / "first/checkpoint-3")
    )
    assert logs.of("remaining_minutes") == [4, 2, 0]
