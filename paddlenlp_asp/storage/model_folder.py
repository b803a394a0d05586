"""Replacing the model in a folder atomically, and setting aside what an earlier run has left there.

The folder also holds checkpoints and logs, so it cannot be renamed as a checkpoint is. Instead, each of the
model's names becomes a link through one `current` link, which points first at the old files and then at
the new. At every moment, any reader finds one complete model.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from paddlenlp.utils.log import logger

from .output_folder import finish_files, flush
from .side_files import CHAT_TEMPLATE, EMBEDDER_FILES, TOKENIZER_FILES, UNUSED_TENSORS

STAGING_PREFIX = ".saving-model-"
_STAGED = ("old", "new", "current", "link")
# A save replaces all the files of a kind, or none: an adapter may lie beside its base model.
_KINDS = (
    (
        "model*.safetensors",
        "model.safetensors.index.json",
        "model_state*.pdparams*",
        "asp.json",
        UNUSED_TENSORS,
    ),
    ("peft_model*.safetensors*", "lora_model_state*.pdparams"),
)
_CONFIGS = ("config.json", "generation_config.json", "lora_config.json", "training_args.bin")
_RESULTS = ("trainer_state.json", "*_results.json")


def files_of_a_run(folder: Path) -> list[str]:
    """Return the names of a final model's files and its results, starting with its config."""
    globs = [*_CONFIGS, *_KINDS[0], *_KINDS[1], *TOKENIZER_FILES, *_RESULTS]
    globs += [CHAT_TEMPLATE, *EMBEDDER_FILES]
    return list(dict.fromkeys(path.name for glob in globs for path in sorted(folder.glob(glob))))


def set_aside(folder: Path, names: Iterable[str], source: Path | None = None) -> None:
    """Move files from `source`, by default from `folder`, to a new `folder/overwritten[-N]`."""
    if not (names := list(names)):
        return
    choices = (folder / f"overwritten{f'-{number}' if number > 1 else ''}" for number in count(1))
    (aside := next(path for path in choices if not os.path.lexists(path))).mkdir()
    logger.info(f"Moving {', '.join(names)} to {aside}.")
    for name in names:
        ((source or folder) / name).rename(aside / name)


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files then replace those in `folder`, for one process that holds it."""
    finish_killed_saves(folder)
    (new := (staging := folder / f"{STAGING_PREFIX}alone") / "new").mkdir(parents=True)
    try:
        yield new
        replace_model(folder, staging)
    finally:
        finish_replacing(folder, staging)


def replace_model(folder: Path, staging: Path) -> None:
    """Move the files of `staging/new` into `folder`, all at once. Weights that they outdate are set aside."""
    new = staging / "new"
    finish_files(new)
    names = [str(path.relative_to(new)) for path in sorted(new.rglob("*")) if not path.is_dir()]
    stale = _outdated_by(names, folder)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        _keep_old_files(folder, staging, [*names, *stale])
    except OSError as error:
        logger.warning(f"Replacing the model file by file, because {folder} takes no links: {error}")
        set_aside(folder, stale)
        for name in sorted(names, key=lambda name: name == "config.json"):
            (new / name).replace(folder / name)
    else:
        for name in (*names, *stale):
            _point(folder / name, staging / "current" / name, staging)
        flush([folder])
        _point(staging / "current", new, staging)
        flush([staging])
        set_aside(folder, stale, staging / "old")
    finish_replacing(folder, staging)


def finish_replacing(folder: Path, staging: Path) -> None:
    """Turn the links into files again and remove `staging`. It also mends a save that was killed."""
    sides = [staging / "old", staging / "new"]
    for name in {path.relative_to(side) for side in sides for path in side.rglob("*")} | _links_in(folder):
        link = folder / name
        if link.is_symlink() and staging.name in Path(os.readlink(link)).parts:
            if link.exists():
                link.resolve().replace(link)
            else:
                link.unlink()
    flush([folder])
    # A subclass of the Trainer may have written beside the folder that it was given.
    others = sorted(path.name for path in staging.glob("[!.]*") if path.name not in _STAGED)
    set_aside(folder, others, staging)
    shutil.rmtree(staging, ignore_errors=True)


def finish_killed_saves(folder: Path, but: Path | None = None) -> None:
    for staging in set(folder.glob(f"{STAGING_PREFIX}*")) - {but}:
        finish_replacing(folder, staging)


def _links_in(folder: Path) -> set[Path]:
    return {Path(path.name) for path in folder.iterdir() if path.is_symlink()}


def _outdated_by(names: list[str], folder: Path) -> list[str]:
    written = [globs for globs in _KINDS if any(fnmatch(name, glob) for name in names for glob in globs)]
    found = {path.name for globs in written for glob in globs for path in folder.glob(glob)}
    return sorted(found - set(names))


def _keep_old_files(folder: Path, staging: Path, names: list[str]) -> None:
    (old := staging / "old").mkdir()
    for name in names:
        if (folder / name).exists():
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((folder / name).resolve(), old / name)
    _point(staging / "current", old, staging)
    flush([old, staging])


def _point(link: Path, target: Path, scratch: Path) -> None:
    """Make `link` a relative link to `target`, in one step."""
    (temporary := scratch / "link").symlink_to(os.path.relpath(target, link.parent))
    temporary.replace(link)
