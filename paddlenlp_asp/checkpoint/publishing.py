"""A command's output folder appears whole or not at all, and replaces nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ASPError
from ..files import user_path


@contextmanager
def new_folder(output: str, source: str) -> Iterator[Path]:
    """A hidden folder to fill, which gets the name `output` at the end. It checks before any work."""
    final = user_path(output).resolve()
    if final == user_path(source).resolve():
        raise ASPError(f"output_dir is the model's own folder, which is never overwritten: {output}")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise ASPError(
            f"{output} exists and is not an empty folder. Remove it, or give another --output_dir."
        )
    if os.path.ismount(final):
        raise ASPError(
            f"{output} is a mount point, which cannot be replaced in one step. Give a folder inside it."
        )
    made = [parent for parent in final.parents if not parent.exists()]
    partial = final.with_name(f".{final.name}.partial-{os.getpid()}")
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            # safetensors writes for its owner alone, whatever the umask.
            file.chmod(partial.stat().st_mode & 0o666)
        flush([*partial.rglob("*"), partial])
        partial.rename(final)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        for parent in made:
            with suppress(OSError):
                parent.rmdir()
        raise
    flush([final.parent])


def flush(paths: list[Path]) -> None:
    """Or a power cut could keep the name and lose the data."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            # Some network file systems cannot sync a folder.
            with suppress(*[OSError] * path.is_dir()):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
