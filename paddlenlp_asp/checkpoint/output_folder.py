"""A command's output folder, which is written atomically and replaces nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from ..errors import ASPError
from ..files import user_path
from .lock import LockedError, is_held_here, locked

_LOCK = ".asp-lock"


@contextmanager
def new_folder(output: str, source: str) -> Iterator[Path]:
    """Check `output`, then yield a hidden folder to fill, which is renamed to `output` at the end."""
    final = user_path(output).resolve()
    if final == user_path(source).resolve():
        raise ASPError(f"output_dir is the model's own folder, which is never overwritten: {output}")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise ASPError(f"{output} exists and is not an empty folder. Remove it or give another --output_dir.")
    if os.path.ismount(final):
        raise ASPError(f"{output} is a mount point and cannot be replaced. Give a folder inside it.")
    made = [parent for parent in final.parents if not parent.exists()]
    try:
        with partial_folder(final) as partial:
            yield partial
            publish(partial, final)
    except BaseException:
        for parent in made:
            with suppress(OSError):
                parent.rmdir()
        raise


def publish(folder: Path, final: Path) -> None:
    """Give a finished folder its name."""
    finish_files(folder)
    folder.rename(final)
    flush([final.parent])


def finish_files(folder: Path) -> None:
    """Flush a new folder's files, and give them the usual mode. safetensors writes for the owner alone."""
    for file in filter(Path.is_file, folder.rglob("*")):
        # Some file systems have no modes.
        with suppress(PermissionError):
            file.chmod(folder.stat().st_mode & 0o666)
    flush([*folder.rglob("*"), folder])


@contextmanager
def partial_folder(final: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `final`, and remove it afterwards, as well as any that a kill has left.

    A lock beside each folder tells a live one from a dead one.
    """
    final.parent.mkdir(parents=True, exist_ok=True)
    for lock in final.parent.glob(f".*.partial-*{_LOCK}"):
        if not is_held_here(lock):
            with suppress(LockedError), locked(lock):
                shutil.rmtree(str(lock).removesuffix(_LOCK), ignore_errors=True)
    partial = final.with_name(f".{final.name}.partial-{uuid4().hex[:8]}")
    with locked(Path(f"{partial}{_LOCK}"), wait=True):
        try:
            partial.mkdir()
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def flush(paths: list[Path]) -> None:
    """Flush files and folders to disk, so that a power cut cannot leave an empty checkpoint."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            # Some network file systems cannot sync a folder.
            if not path.is_dir():
                raise
        finally:
            os.close(descriptor)
