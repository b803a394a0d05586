"""Replacing the model in a folder atomically, and setting aside what an earlier run has left there.

The folder also holds checkpoints and logs, so it cannot be renamed as a checkpoint is. Instead, each of the
model's names becomes a link through one `current` link, which points first at the old files and then at
the new. At every moment, any reader finds one complete model.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from uuid import uuid4

from paddle.distributed.communication.group import Group
from paddlenlp.utils.log import logger

from ..runtime.ranks import all_gather_objects, fail_together
from .output_folder import finish_files, flush, locked
from .side_files import CHAT_TEMPLATE, EMBEDDER_FILES, TOKENIZER_FILES, UNUSED_TENSORS
from .staging import is_first_on_its_disk, mark_busy

Stamp = tuple[int, int]
"""A file's inode and time, which tell it from a later one of the same name."""
INPUTS_FILE = "asp_inputs.json"
_STAGING_PREFIX = ".saving-model-"
_LOCK = ".saving-model.lock"
_STAGED = ("old", "new", "current", "link")
_WEIGHTS = ("*model*.safetensors", "*model_state*.pdparams", "pytorch_model*.bin")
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
_RESULTS = ("trainer_state.json", "*_results.json", INPUTS_FILE)


def weights_in(folder: Path) -> list[Path]:
    """Return the weights files of the model or the adapter in `folder`."""
    return [path for glob in _WEIGHTS for path in folder.glob(glob)]


def files_of_a_run(folder: Path) -> list[str]:
    """Return the names of a final model's files and its results, starting with its config."""
    globs = [*_CONFIGS, *_KINDS[0], *_KINDS[1], *TOKENIZER_FILES, *_RESULTS, CHAT_TEMPLATE, *EMBEDDER_FILES]
    return list(dict.fromkeys(path.name for glob in globs for path in sorted(folder.glob(glob))))


def set_aside(folder: Path, names: Sequence[str], source: Path | None = None) -> None:
    """Move files from `source`, by default from `folder`, to a new `folder/overwritten[-N]`."""
    if not names:
        return
    aside = folder / "overwritten"
    for number in count(2):
        if not os.path.lexists(aside):
            break
        aside = folder / f"overwritten-{number}"
    logger.info(f"Moving {', '.join(names)} to {aside}.")
    for name in names:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        ((source or folder) / name).rename(aside / name)


def together(writers: Sequence[Group | None]) -> AbstractContextManager[None]:
    """Return `fail_together` over the groups of `writers`. Without a group, this process writes alone."""
    return fail_together(*writers) if writers else nullcontext()


@contextmanager
def replacing_model(
    folder: Path, writers: Sequence[Group | None] = (), own_saves: set[Stamp] | None = None
) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace those in `folder` all at once.

    It is collective over the groups of `writers`. A model with other weights that is in `folder` is set
    aside, unless its files are among the `own_saves` of the same run. This save is added to those.
    """
    name = uuid4().hex[:8]
    for group in writers:
        name = all_gather_objects(name, group)[0]
    staging = folder / f"{_STAGING_PREFIX}{name}"

    with ExitStack() as stack:
        with together(writers):
            staging.mkdir(parents=True, exist_ok=True)
            mark_busy(staging)
        leads = is_first_on_its_disk(staging)
        with together(writers):
            if leads:
                stack.enter_context(locked(folder / _LOCK, wait=True))
                finish_killed_saves(folder, but=staging)
                (staging / "new").mkdir(parents=True, exist_ok=True)
                # After a failure this gives the space back, and leaves whichever model is current.
                stack.callback(_finish_replacing, folder, staging)
        yield staging / "new"
        with together(writers):
            if leads:
                _replace_model(folder, staging, set() if own_saves is None else own_saves)


def finish_killed_saves(folder: Path, but: Path | None = None) -> None:
    """Mend what killed saves have left in `folder`, so that it holds plain files again."""
    for staging in set(folder.glob(f"{_STAGING_PREFIX}*")) - {but}:
        _finish_replacing(folder, staging)


def _replace_model(folder: Path, staging: Path, own_saves: set[Stamp]) -> None:
    """Move the files of `staging/new` into `folder`, and set aside the weights that they outdate."""
    new = staging / "new"
    finish_files(new)
    names = [str(path.relative_to(new)) for path in sorted(new.rglob("*")) if not path.is_dir()]
    outdated = _outdated_by(names, folder)
    replaced = [name for name in names if (folder / name).exists()]
    to_set_aside = outdated
    for path in weights_in(folder):
        is_foreign = path.name in replaced + outdated and _stamp(path) not in own_saves
        if is_foreign and (path.name in outdated or not filecmp.cmp(path, new / path.name, shallow=False)):
            to_set_aside = replaced + outdated
    own_saves.update(map(_stamp, weights_in(new)))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)

    try:
        _link_old_files(folder, staging, replaced + outdated)
    except OSError as error:
        logger.warning(f"Replacing the model file by file, because {folder} takes no links: {error}")
        set_aside(folder, to_set_aside)
        for name in sorted(names, key=lambda name: name == "config.json"):
            (new / name).replace(folder / name)
        return
    for name in names + outdated:
        _point(folder / name, staging / "current" / name, staging)
    flush([folder])
    # These are links of their own, so a kill at any moment leaves the earlier model in one place or both.
    if to_set_aside:
        shutil.copytree(staging / "old", staging / "aside", copy_function=os.link)
    _point(staging / "current", new, staging)
    flush([staging])
    set_aside(folder, to_set_aside, staging / "aside")
    shutil.rmtree(staging / "aside", ignore_errors=True)


def _finish_replacing(folder: Path, staging: Path) -> None:
    """Turn the links into files again and remove `staging`. It also mends a save that was killed."""
    names = {Path(path.name) for path in folder.iterdir()}
    for side in (staging / "old", staging / "new"):
        names.update(path.relative_to(side) for path in side.rglob("*"))
    for name in names:
        link = folder / name
        if link.is_symlink() and staging.name in Path(os.readlink(link)).parts:
            if link.exists():
                link.resolve().replace(link)
            else:
                link.unlink()
    flush([folder])
    # What a kill kept from being set aside is here, and what a subclass wrote beside the folder it was given.
    others = sorted(path.name for path in staging.glob("[!.]*") if path.name not in _STAGED)
    set_aside(folder, others, staging)
    shutil.rmtree(staging, ignore_errors=True)


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _outdated_by(names: list[str], folder: Path) -> list[str]:
    """Return the files in `folder` of the same kind as one of `names`, which those do not replace."""
    found: set[str] = set()
    for globs in _KINDS:
        if any(fnmatch(name, glob) for name in names for glob in globs):
            found.update(path.name for glob in globs for path in folder.glob(glob))
    return sorted(found.difference(names))


def _link_old_files(folder: Path, staging: Path, names: list[str]) -> None:
    """Give each file a second name in `staging/old`, and point `staging/current` there."""
    old = staging / "old"
    old.mkdir()
    for name in names:
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        os.link((folder / name).resolve(), old / name)
    _point(staging / "current", old, staging)
    flush([old, staging])


def _point(link: Path, target: Path, scratch: Path) -> None:
    """Make `link` a relative link to `target`, in one step."""
    temporary = scratch / "link"
    temporary.symlink_to(os.path.relpath(target, link.parent))
    temporary.replace(link)
