"""Writing a folder atomically, and keeping two processes out of one folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from ..errors import ASPError, warn_once
from ..files import user_path


@contextmanager
def new_folder(output: str | os.PathLike[str], source: str | os.PathLike[str]) -> Iterator[Path]:
    """Check that a workflow's `output` would replace nothing, then write it by `atomic_folder`."""
    final = user_path(output).resolve()
    if final == user_path(source).resolve():
        raise ASPError(f"output_dir is the model's own folder, which is never overwritten: {output}")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise ASPError(f"{output} exists and is not an empty folder. Remove it or give another --output_dir.")
    if os.path.ismount(final):
        raise ASPError(f"{output} is a mount point and cannot be replaced. Give a folder inside it.")
    new_parents = [parent for parent in final.parents if not parent.exists()]
    try:
        with atomic_folder(final) as folder:
            yield folder
    finally:
        with suppress(OSError):
            for parent in new_parents:
                parent.rmdir()


@contextmanager
def atomic_folder(final: Path, exist_ok: bool = False) -> Iterator[Path]:
    """Yield a hidden, empty folder, which is renamed to `final` if the block succeeds.

    It first removes the hidden folders that killed processes have left there, whose locks nobody holds.
    """
    final.parent.mkdir(parents=True, exist_ok=True)
    for lock in final.parent.glob(".*.partial-*/asp.lock"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)
    hidden = TemporaryDirectory(
        prefix=f".{final.name}.partial-", dir=final.parent, ignore_cleanup_errors=True
    )
    with hidden, locked(Path(hidden.name, "asp.lock"), wait=True):
        folder = Path(hidden.name, "new")
        folder.mkdir()
        yield folder
        finish_files(folder)
        if not (exist_ok and final.exists()):
            folder.rename(final)
        flush([final.parent])


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold the lock `path`, which ends with this process. Without `wait`, raise if another one holds it."""
    lock = FileLock(path.resolve(), is_singleton=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(timeout=-1 if wait else 0))
        except Timeout:
            raise ASPError(
                f"Another run is using {path.parent}. Stop it, or give another output_dir."
            ) from None
        except OSError as error:
            warn_once(f"Cannot lock {path} ({error.strerror}), so nothing keeps a second run out.")
        if lock.lock_counter == 1:
            stack.callback(path.unlink, missing_ok=True)
        yield


def finish_files(folder: Path) -> None:
    """Flush a new folder's files, and give them the usual mode. safetensors writes for the owner alone."""
    for file in filter(Path.is_file, folder.rglob("*")):
        # Some file systems have no modes.
        with suppress(PermissionError):
            file.chmod(folder.stat().st_mode & 0o666)
    flush([*folder.rglob("*"), folder])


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
