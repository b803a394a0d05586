"""The one decision on a run's folder: is it new, resumable, finished, or another run's?

A Trainer, the scripts and `recover` ask through `RunFolder`, and `compress` asks directly.
"""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from ..errors import ASPError, first_few, warn_once
from ..files import Json

_WORDS = {
    "model": "another base model",
    "data": "other training data",
    "samples": "other training data",
    "labels": "other labels",
    "schedule": "another batch_tokens, learning_rate or number of ranks",
}


class RunState(Enum):
    NEW = auto()
    """The folder holds nothing to go on from."""
    RESUMABLE = auto()
    """Its latest work is a checkpoint."""
    FINISHED = auto()
    """It holds a finished model, which no checkpoint there has reached."""


@dataclass(frozen=True)
class SavedRun:
    """A finished model or a checkpoint, with what it records of the run that made it."""

    place: Path
    inputs: Json
    step: int = 0

    def changed(self, inputs: Json) -> list[str]:
        """Return the names of the `inputs` for which it records another value."""
        return [name for name, value in inputs.items() if self.inputs.get(name, value) != value]


def run_state(
    inputs: Json,
    model: SavedRun | None,
    checkpoint: SavedRun | None,
    remedy: str,
    allow_changes: bool = False,
) -> RunState:
    """Return the state of a folder for a run with these `inputs`, or raise if it is another run's.

    Args:
        inputs: Digests and settings by name. Only those that both runs have are compared.
        model: The finished model in the folder, if there is one.
        checkpoint: The unfinished work that the run would go on from, if there is some.
        remedy: The end of the error.
        allow_changes: Whether other inputs give only a warning.
    """
    latest = checkpoint or model
    if latest is None:
        return RunState.NEW

    changed = latest.changed(inputs)
    if changed:
        changes = first_few(_WORDS.get(name, f"another {name}") for name in changed)
        message = f"{latest.place} is of another run, which had {changes}."
        if not allow_changes:
            raise ASPError(f"{message} {remedy}")
        warn_once(f"{message} This run goes on from its weights and step.")

    if model and (checkpoint is None or checkpoint.step < model.step):
        return RunState.FINISHED
    return RunState.RESUMABLE
