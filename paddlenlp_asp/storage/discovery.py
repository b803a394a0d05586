"""Finding a complete checkpoint to resume from. It is collective, because disks may not be shared."""

import os
import re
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
_OPTIMIZER = ("optimizer*", "master_weights*", "scheduler*")


def checkpoints_in(folder: str | os.PathLike[str]) -> set[str]:
    return {path.name for path in Path(folder).glob("*") if _NAME.fullmatch(path.name) and path.is_dir()}


def in_order_of_deletion(output_dir: str, step: int, best: str | None) -> list[str]:
    """Return the checkpoints, those to keep longest last. Any beyond `step` is left from an earlier run."""

    def worth(path: Path) -> tuple[bool, bool, bool, int]:
        saved_at = int(path.name.partition("-")[2])
        return saved_at == step, path == Path(best or ""), saved_at < step, saved_at

    return list(map(str, sorted((Path(output_dir, name) for name in checkpoints_in(output_dir)), key=worth)))


def last_complete_checkpoint(output_dir: str, with_optimizer: bool) -> str | None:
    named = checkpoints_in(output_dir)
    views = all_gather_objects((named, checkpoints_in(Path(output_dir, staging.FOLDER)) - named))
    # One machine may have finished a checkpoint that another has not.
    finished = set().union(*(named for named, _ in views)) - set().union(*(staged for _, staged in views))
    for name in sorted(finished, key=lambda name: int(name.partition("-")[2]), reverse=True):
        folder = os.path.join(output_dir, name)
        missing = _missing_file(Path(folder), with_optimizer)
        if not missing:
            return folder
        logger.warning(f"Not resuming from {folder}, which is incomplete: it has no {missing}.")
    return None


def check_resumable(folder: str, with_optimizer: bool) -> None:
    if missing := _missing_file(Path(folder), with_optimizer):
        raise ASPError(f"Cannot resume from {folder}: it has no {missing}.")
    with fail_together():
        for path in _needed(Path(folder), with_optimizer):
            if path.suffix in _BINARY:
                check_complete(path)
            elif path.name in ("trainer_state.json", "config.json"):
                read_json(path)


def _needed(folder: Path, with_optimizer: bool) -> list[Path]:
    unread = () if with_optimizer else _OPTIMIZER
    paths = sorted([*folder.glob("*"), *folder.glob("dist_ckpt/*")])
    return [path for path in paths if not any(fnmatch(path.name, glob) for glob in unread)]


def _missing_file(folder: Path, with_optimizer: bool) -> str | None:
    paths = _needed(folder, with_optimizer)
    with fail_together():
        indexes = [path for path in paths if path.match("*.index.json") and "weight_map" in read_json(path)]
        listed = [file.name for index in indexes for file in shard_files(index)]
    views = all_gather_objects(([path.name for path in paths], listed))
    present = {name for names, _ in views for name in names}
    wanted = [name for _, names in views for name in names]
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
