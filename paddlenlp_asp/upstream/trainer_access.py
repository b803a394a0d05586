"""What PaddleNLP's Trainer does not tell a callback: which Trainer calls, and what it resumes from."""

import os

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer_utils import PREFIX_CHECKPOINT_DIR

from .patching import calling_frames


def calling_trainer(args: TrainingArguments) -> Trainer:
    for frame in calling_frames():
        candidate = frame.f_locals.get("self")
        if isinstance(candidate, Trainer) and getattr(candidate, "args", None) is args:
            return candidate
    raise RuntimeError("ASPCallback was called by something other than a PaddleNLP Trainer.")


def checkpoint_folder(trainer: Trainer) -> str:
    """Where the present step's checkpoint goes. While one is being saved, that is its staging folder."""
    return os.path.join(trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")


def trainer_in_train() -> Trainer | None:
    """The Trainer whose `train()` is running, if any."""
    frames = (frame for frame in calling_frames() if frame.f_code is Trainer.train.__code__)
    return next((frame.f_locals["self"] for frame in frames), None)


def resumed_checkpoint(trainer: Trainer) -> str | None:
    """The folder that the running `train()` has loaded."""
    for frame in calling_frames():
        if frame.f_locals.get("self") is trainer and "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["resume_from_checkpoint"] or None
    raise RuntimeError("The Trainer's resume_from_checkpoint is gone: paddlenlp_asp needs PaddleNLP 3.0.0b4.")
