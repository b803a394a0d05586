"""The owner of a Trainer's `output_dir`. It keeps other runs out, and tells their work from this run's.

`train()` goes through `RunFolder.start`, so the callback is all that a script needs. A script may also call
the public functions below, which give the same errors before it has loaded its model.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer import TRAINER_STATE_NAME
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.utils.log import logger

from ...errors import ASPError
from ...files import Json, read_optional_json, read_record, write_record
from ...lora import pruned_base
from ...metadata import config_of, config_owner
from ...models.config import first_difference
from ...models.extras import extras_of
from ...models.source import digest_of_model
from ...runtime.ranks import all_gather_objects, fail_together
from ...storage.discovery import checkpoints_in, last_complete_checkpoint
from ...storage.model_folder import (
    INPUTS_FILE,
    Stamp,
    files_of_a_run,
    finish_killed_saves,
    set_aside,
    weights_in,
)
from ...storage.output_folder import locked
from ...storage.run_state import RunState, SavedRun, run_state
from .checkpoint_format import check_checkpoint
from .checks import asp_callbacks
from .data_digest import Digestible, digest_of_training_data

START_AGAIN = "To start again, pass --overwrite_output_dir or another --output_dir."
_LOCK = ".training.lock"
_claimed: ContextVar["RunFolder | None"] = ContextVar("claimed", default=None)


class RunFolder:
    """One run's use of its `output_dir`. All methods but `save_record` are collective."""

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args
        self.path = Path(args.output_dir)
        self.own_saves: set[Stamp] = set()
        """The weights files that this run has saved, which its later saves may replace."""
        self._inputs: Json = {}
        self._teacher = getattr(args, "asp_teacher", None)
        self._sources: list[Path] = []
        """The folders of the base model and the teacher, which are never moved."""
        self._is_declared = False
        """Whether a script has given the inputs. Otherwise they come from the Trainer."""
        self._holds_earlier_run = False

    def declare(
        self,
        checkpoint: str | None,
        model: str | None,
        inputs: Json,
        allow_changes: bool,
        unchecked: Collection[str] = (),
    ) -> None:
        """Take a script's own `inputs`, and raise if `checkpoint` has others, except in `unchecked`."""
        self._is_declared = True
        remedy = f"{START_AGAIN} To go on from that checkpoint all the same, pass --allow_changed_inputs."
        self._take_inputs(checkpoint, model, inputs, remedy, allow_changes, unchecked)
        if checkpoint is None and self.args.overwrite_output_dir:
            for name in checkpoints_in(self.path):
                if self._is_source(self.path / name):
                    raise ASPError(f"overwrite_output_dir would move {self.path / name} away. Give another.")

    def start(self, trainer: Trainer, resume: str | os.PathLike[str] | bool | None) -> str | None:
        """Return the checkpoint that `train(resume_from_checkpoint=resume)` loads, after checking it."""
        checkpoint = self._named_checkpoint(resume)
        if checkpoint:
            check_checkpoint(self.args, checkpoint)
            with fail_together():
                check_same_model(checkpoint, config_of(trainer.model))
        is_here = checkpoint is not None and Path(checkpoint).parent.resolve() == self.path.resolve()
        is_own = any(all_gather_objects(is_here))
        self._holds_earlier_run = not is_own

        if not self._is_declared:
            for callback in asp_callbacks(trainer):
                self._teacher = callback.asp_settings.get("teacher", self._teacher)
            source = extras_of(config_owner(trainer.model)).source
            model = str(source) if source and weights_in(source) else None
            remedy = "To start again, do not resume. To go on from it, resume it into another output_dir."
            # Naming a checkpoint in another folder is a choice, which may well be for other data.
            allow_changes = not is_own or getattr(self.args, "allow_changed_inputs", False)
            self._take_inputs(checkpoint, model, digest_of_training_data(trainer), remedy, allow_changes)
        return checkpoint

    def check_length(self, checkpoint: str | None, max_steps: int) -> None:
        """Raise if a resumed run would end with an older model than the finished one in the folder."""
        with fail_together():
            if self._holds_earlier_run or self.args.process_index != 0:
                return
            model = self._finished_model()
            # Another run's model is set aside by the save.
            if model is None or model.changed(self._inputs):
                return
            state = run_state({}, model, saved_run(checkpoint), START_AGAIN)
            if state is RunState.FINISHED and max_steps < model.step:
                raise ASPError(
                    f"{self.path} holds a finished model of step {model.step}, and this run would replace it "
                    f"with one of step {max_steps}. To use that model, set do_train to false. {START_AGAIN}"
                )

    def set_earlier_run_aside(self) -> None:
        """Move an earlier run's checkpoints and verdict away, so that they cannot pass for this run's.

        Call it when the run has passed its checks. The earlier model stays until a save sets it aside, unless
        a script overwrites the folder.
        """
        if not self._holds_earlier_run:
            return
        self._holds_earlier_run = False
        # Ranks take turns, because machines may or may not share the disk.
        for is_my_turn in (self.args.process_index == 0, self.args.local_process_index == 0):
            with fail_together():
                if is_my_turn and self.path.is_dir():
                    finish_killed_saves(self.path)
                    set_aside(self.path, self._names_of_earlier_run())

    def save_record(self, folder: Path, step: int) -> None:
        """Write the run's inputs into a checkpoint, or beside its final model."""
        write_record(folder / INPUTS_FILE, {"inputs": self._inputs, "global_step": step})

    def checkpoint_to_resume(self) -> str | None:
        """Return the last complete checkpoint, or raise if the folder has only a finished model."""
        checkpoint = self._last_checkpoint()
        if checkpoint:
            logger.info(f"Resuming from {checkpoint}. {START_AGAIN}")
            return checkpoint
        with fail_together():
            if self._finished_model():
                raise ASPError(f"{self.path} holds a model, and no checkpoint to go on from. {START_AGAIN}")
        return None

    def _take_inputs(
        self,
        checkpoint: str | None,
        model: str | None,
        inputs: Json,
        remedy: str,
        allow_changes: bool,
        unchecked: Collection[str] = (),
    ) -> None:
        """Add the digests of the base model and the teacher to `inputs`, and compare with the checkpoint."""
        self._sources = [Path(name).resolve() for name in (model, self._teacher) if name]
        with fail_together():
            if self.args.process_index == 0:
                saved = saved_run(checkpoint)
                if self._teacher:
                    inputs["teacher"] = digest_of_model(self._teacher)
                # A run that loads its own output to resume has not changed its base model.
                if (model or self._is_declared) and not (checkpoint and self._is_output(model, checkpoint)):
                    inputs["model"] = digest_of_model(model)
                checked = {name: value for name, value in inputs.items() if name not in unchecked}
                run_state(checked, None, saved, remedy, allow_changes)
                if saved:
                    inputs = saved.inputs | inputs
        self._inputs = all_gather_objects(inputs)[0]

    def _named_checkpoint(self, resume: str | os.PathLike[str] | bool | None) -> str | None:
        # Given True, PaddleNLP finds a folder for the weights, then fails on the optimizer.
        if resume is True:
            resume = self._last_checkpoint()
            if resume is None:
                raise ASPError(f"There is no checkpoint to resume from in {self.path}.")
        own = os.fspath(resume) if resume else None
        # A machine with a disk of its own may hold no part of the checkpoint, and name none.
        names = [own, *all_gather_objects(own)]
        return next(filter(None, names), None)

    def _last_checkpoint(self) -> str | None:
        return last_complete_checkpoint(self.args.output_dir, not self.args.ignore_load_lr_and_optim)

    def _finished_model(self) -> SavedRun | None:
        return saved_run(self.path) if weights_in(self.path) else None

    def _names_of_earlier_run(self) -> list[str]:
        names = sorted(name for name in checkpoints_in(self.path) if not self._is_source(self.path / name))
        if self._is_declared and self.args.overwrite_output_dir and not self._is_source(self.path):
            return files_of_a_run(self.path) + names
        # This run writes its verdict before it saves its model.
        return [path.name for path in self.path.glob("asp_results.json")] + names

    def _is_source(self, folder: Path) -> bool:
        return folder.resolve() in self._sources

    def _is_output(self, model: str | None, checkpoint: str) -> bool:
        """Return whether `model` is this run's final model, its pruned base, or one of its checkpoints."""
        names = ["", pruned_base.FOLDER, *checkpoints_in(self.path)]
        outputs = [Path(checkpoint), *(self.path / name for name in names)]
        return model is not None and Path(model).resolve() in map(Path.resolve, outputs)


def saved_run(folder: str | Path | None) -> SavedRun | None:
    """Read what a checkpoint or a final model records of its run, which may be nothing."""
    if folder is None:
        return None
    record = read_optional_json(Path(folder, TRAINER_STATE_NAME)) | read_record(Path(folder, INPUTS_FILE))
    # A base model of None stands for random weights. Any other None stands for an input that is not known.
    inputs = {name: value for name, value in record.get("inputs", {}).items() if value or name == "model"}
    return SavedRun(Path(folder), inputs, record.get("global_step", 0))


def run_folder_of(args: TrainingArguments) -> RunFolder:
    """Return the owner of `output_dir` inside `claim_output_dir`, and otherwise a new one."""
    folder = _claimed.get()
    return folder if folder and folder.args is args else RunFolder(args)


@contextmanager
def claim_output_dir(args: TrainingArguments) -> Iterator[RunFolder]:
    """Keep other runs out of `output_dir` inside a `with` block, or raise if one is in it. It is collective.

    Args:
        args: The run's arguments.

    Returns:
        A context manager, which gives the folder's owner.
    """
    folder = run_folder_of(args)
    with ExitStack() as stack:
        with fail_together():
            if args.process_index == 0:
                folder.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(folder.path / _LOCK))
        stack.callback(_claimed.reset, _claimed.set(folder))
        yield folder


def checkpoint_to_resume(args: TrainingArguments) -> str | None:
    """Find the checkpoint from which a script goes on. It is collective.

    Args:
        args: The run's arguments.

    Returns:
        `resume_from_checkpoint`, or else the last complete checkpoint in `output_dir`. It is None for a new
        folder, and with `overwrite_output_dir`. A finished model without a checkpoint is an error.
    """
    named = args.resume_from_checkpoint
    if not named:
        return None if args.overwrite_output_dir else run_folder_of(args).checkpoint_to_resume()
    if not any(all_gather_objects(os.path.isdir(named))):
        raise ASPError(f"resume_from_checkpoint is not a folder: {named}")
    inside = checkpoints_in(named)
    if inside:
        raise ASPError(f"resume_from_checkpoint takes one checkpoint, such as {Path(named, max(inside))}.")
    return named


def check_same_inputs(
    args: TrainingArguments,
    checkpoint: str | None,
    model: str | None,
    data: str | Digestible,
    allow_changes: bool = False,
) -> None:
    """Raise if `checkpoint` is of a run with other inputs. Their contents count, and their paths do not.

    Inside `running`, the run's checkpoints record these digests. A Trainer by itself compares only some of
    its samples. It is collective.

    Args:
        args: The run's arguments.
        checkpoint: The checkpoint to resume from, if any.
        model: The folder or the hub name of the weights that the run starts from, or None for random ones.
        data: A digest of the training data, or an object with a method `digest`.
        allow_changes: Whether other inputs give only a warning.
    """
    if checkpoint and not any(all_gather_objects(Path(checkpoint, INPUTS_FILE).is_file())):
        logger.warning(f"{checkpoint} does not record its inputs, so nothing checks that they are the same.")
    inputs = {}
    with fail_together():
        if args.process_index == 0:
            inputs["data"] = data if isinstance(data, str) else data.digest()
    run_folder_of(args).declare(checkpoint, model, inputs, allow_changes)


def check_same_model(checkpoint: str | None, config: PretrainedConfig | None) -> None:
    """Raise if `checkpoint` is of a model with other sizes or labels.

    Args:
        checkpoint: The checkpoint to resume from, if any.
        config: The config of this run's model, if it has one.
    """
    if checkpoint and config is not None:
        difference = first_difference(read_optional_json(Path(checkpoint, "config.json")), config)
        if difference:
            raise ASPError(f"{checkpoint} has {difference}. {START_AGAIN}")
