"""Finding a complete checkpoint to resume from. It is collective, because disks may not be shared."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import read_json
from ..runtime.ranks import all_gather_objects, fail_together
from . import staging
from .weights import check_complete, shard_files

_NAME = re.compile(r"checkpoint-(\d+)")
_BINARY = (".safetensors", ".pdparams", ".pdopt", ".pth", ".distcp", ".metadata")
TEACHER = "asp_teacher"
"""The start of the name of the file that holds a distilling run's dense weights."""
_WEIGHTS = ("*model*.safetensors", "master*.safetensors", "*model_state*.pdparams", "*.distcp")
_OPTIMIZER = ("optimizer", "master_weights", "scheduler")


def checkpoints_in(folder: str | os.PathLike[str]) -> set[str]:
    """Return the names of the checkpoints in `folder` on this machine, complete or not."""
    return {path.name for path in Path(folder).glob("*") if _NAME.fullmatch(path.name) and path.is_dir()}


def in_order_of_deletion(output_dir: str, step: int, best: str | None) -> list[str]:
    """Return the checkpoints, those to keep longest last. Any beyond `step` is left from an earlier run."""

    def priority(name: str) -> tuple[bool, bool, bool, int]:
        saved_at = step_of(name)
        return saved_at == step, Path(output_dir, name) == Path(best or ""), saved_at < step, saved_at

    return [str(Path(output_dir, name)) for name in sorted(checkpoints_in(output_dir), key=priority)]


def last_complete_checkpoint(output_dir: str, with_optimizer: bool) -> str | None:
    """Return the latest checkpoint that has all its files, and warn of later ones that do not."""
    committed = checkpoints_in(output_dir)
    staged = checkpoints_in(Path(output_dir, staging.FOLDER)) - committed
    # One machine may have finished a checkpoint that another has not.
    finished = on_any_rank(committed) - on_any_rank(staged)
    for name in sorted(finished, key=step_of, reverse=True):
        folder = os.path.join(output_dir, name)
        missing = _missing_file(Path(folder), with_optimizer)
        if not missing:
            return folder
        logger.warning(f"Not resuming from {folder}, which is incomplete: it has no {missing}.")
    return None


def check_resumable(folder: str, with_optimizer: bool) -> None:
    """Raise if a checkpoint lacks a file, or has one that is cut short."""
    missing = _missing_file(Path(folder), with_optimizer)
    if missing:
        raise ASPError(f"Cannot resume from {folder}: it has no {missing}.")
    with fail_together():
        for path in _files_to_load(Path(folder), with_optimizer):
            if path.suffix in _BINARY:
                check_complete(path)
            elif path.name in ("trainer_state.json", "config.json"):
                read_json(path)


def on_any_rank(names: Iterable[str]) -> set[str]:
    """Return the union of the `names` of all ranks."""
    return set().union(*all_gather_objects(names))


def step_of(name: str) -> int:
    """Return the step in a checkpoint's name."""
    return int(name.removeprefix("checkpoint-"))


def _files_to_load(folder: Path, with_optimizer: bool) -> list[Path]:
    paths = sorted([*folder.glob("*"), *folder.glob("dist_ckpt/*")])
    return [path for path in paths if with_optimizer or not path.name.startswith(_OPTIMIZER)]


def _missing_file(folder: Path, with_optimizer: bool) -> str | None:
    """Return a file or a part that the checkpoint has on no machine, or None if it is complete."""
    paths = _files_to_load(folder, with_optimizer)
    with fail_together():
        indexes = [path for path in paths if path.match("*.index.json") and "weight_map" in read_json(path)]
        listed = [file.name for index in indexes for file in shard_files(index)]
    present = on_any_rank([path.name for path in paths])
    wanted = sorted(on_any_rank(listed))
    if with_optimizer:
        wanted += ["trainer_state.json", "scheduler.pdparams"]
    if not any(fnmatch(name, glob) for name in present for glob in _WEIGHTS):
        return "weights"
    if with_optimizer and not _has_all_of_the_optimizer(present):
        return "complete optimizer state (to do without, set ignore_load_lr_and_optim)"
    return next((name for name in wanted if name not in present), None)


def _has_all_of_the_optimizer(names: set[str]) -> bool:
    def count(glob: str) -> int:
        return sum(fnmatch(name, glob) for name in names)

    if count("optimizer*.safetensors"):
        indexed = count("master_weights.*index.json") or not count("master_weights-*")
        return bool(count("optimizer.*index.json") and indexed)
    # Each rank that writes a .pdopt file leaves a signal beside it.
    return bool(count("*.distcp")) or count("optimizer*.pdopt") >= max(count("saved_signal_*"), 1)
