"""Running again in the same folder: the checkpoint to resume, and whether it has the same inputs."""

import os
from pathlib import Path
from typing import Any

from paddlenlp.trainer import TrainingArguments
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...files import read_optional_json
from ...models.source import digest_of_model
from ...runtime.ranks import all_gather_objects, fail_together
from ...storage.discovery import checkpoints_in
from .output_dir import INPUTS_FILE, INPUTS_FORMAT_VERSION
from .resume import last_checkpoint

START_AGAIN = "To start again, pass --overwrite_output_dir or another --output_dir."
_WORDS = {
    "model": "another base model",
    "teacher": "another teacher",
    "data": "other training data",
    "schedule": "another batch_tokens, learning_rate or number of ranks",
}
# Compared if both runs have them. A run may name its teacher only when it resumes, as under another layout.
_OPTIONAL = ("teacher", "schedule")


def check_same_inputs(
    args: TrainingArguments,
    checkpoint: str | None,
    model: str | None,
    data: Any,
    allow_changes: bool = False,
    schedule: str | None = None,
) -> None:
    """Reject a `checkpoint` of other inputs, and have the run's checkpoints record these. It is collective.

    `model` names the weights that the run starts from, if any. Contents count, and paths do not.
    `data` has a method `digest`, or is a digest itself.
    `schedule` stands for the settings of `recover` that decide what each step does.
    """
    inputs, teacher = None, getattr(args, "asp_teacher", None)
    own = [name for name in (model, teacher) if name and _is_own(name, args)]
    if own and getattr(args, "asp_starts_again", False):
        if moved := [name for name in own if not Path(name).samefile(args.output_dir)]:
            raise ASPError(f"overwrite_output_dir would move {moved[0]} away. Give another output_dir.")
        args.asp_starts_from_output = True
    with fail_together():
        if args.process_index == 0:
            saved = saved_inputs(checkpoint) if checkpoint else {}
            inputs = {
                "model": saved["model"] if saved and _is_own(model, args) else digest_of_model(model),
                "teacher": digest_of_model(teacher),
                "data": data if isinstance(data, str) else data.digest(),
                "schedule": schedule,
            }
            compared = [name for name in saved if name not in _OPTIONAL or (saved[name] and inputs[name])]
            if changed := [name for name in compared if saved[name] != inputs[name]]:
                _report(str(checkpoint), " and ".join(map(_WORDS.__getitem__, changed)), allow_changes)
    args.asp_inputs = all_gather_objects(inputs)[0]


def _report(checkpoint: str, changes: str, allowed: bool) -> None:
    if not allowed:
        raise ASPError(
            f"{checkpoint} was trained with {changes}. {START_AGAIN} "
            "To go on from that checkpoint all the same, pass --allow_changed_inputs."
        )
    logger.warning(f"{checkpoint} was trained with {changes}. The run goes on from its weights and step.")


def saved_inputs(checkpoint: str) -> dict[str, str | None]:
    path = Path(checkpoint, INPUTS_FILE)
    if not (record := read_optional_json(path)):
        logger.warning(f"{checkpoint} does not record its inputs, so nothing checks that they are the same.")
        return {}
    if record.get("format_version") != INPUTS_FORMAT_VERSION or not isinstance(record.get("inputs"), dict):
        raise ASPError(f"{path} has a format that this release cannot read. Upgrade paddlenlp-asp.")
    return {name: record["inputs"].get(name) for name in _WORDS}


def _is_own(model: str | None, args: TrainingArguments) -> bool:
    """Return whether `model` is this run's final model or one of its checkpoints."""
    path, output = Path(model or "/").resolve(), Path(args.output_dir).resolve()
    return path == output or (path.parent == output and path.name.startswith("checkpoint-"))


def checkpoint_to_resume(args: TrainingArguments) -> str | None:
    """Return `resume_from_checkpoint`, or the last complete checkpoint unless `overwrite_output_dir`.

    With that flag, the Trainer sets the earlier run aside, once the new one's inputs have been checked.
    """
    if given := args.resume_from_checkpoint:
        if not any(all_gather_objects(os.path.isdir(given))):
            raise ASPError(f"resume_from_checkpoint is not a folder: {given}")
        if inner := checkpoints_in(given):
            raise ASPError(f"resume_from_checkpoint takes one checkpoint, such as {Path(given, max(inner))}.")
        return given
    if args.overwrite_output_dir:
        args.asp_starts_again = args.do_train
        return None
    if last := last_checkpoint(args):
        logger.info(f"Resuming from {last}. {START_AGAIN}")
    return last
