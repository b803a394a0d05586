"""A command's output folder, which is written atomically and replaces nothing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ASPError
from ..files import user_path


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
    final.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=f".{final.name}.partial-", dir=final.parent) as scratch:
            # Use a folder inside it, because only its owner can read a temporary folder.
            (partial := Path(scratch, "output")).mkdir()
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                # The same holds for a file that safetensors writes, whatever the umask.
                file.chmod(partial.stat().st_mode & 0o666)
            flush([*partial.rglob("*"), partial])
            partial.rename(final)
    except BaseException:
        for parent in made:
            with suppress(OSError):
                parent.rmdir()
        raise
    flush([final.parent])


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
