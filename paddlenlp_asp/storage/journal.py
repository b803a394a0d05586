"""The stages that a prune or `compress` has finished, on disk, so that a stopped run goes on from there."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import ASPError
from ..files import read_json, write_json
from .digest import digest_of, digest_of_files
from .output_folder import flush

RECORD_SUFFIX = ".stage"
_Result = TypeVar("_Result")


@dataclass
class Journal:
    """Each stage has a folder in `root`. Once it is finished, a record beside that has its result.

    `inputs` is all that decides every stage, in values that JSON can hold.
    """

    root: Path
    inputs: object

    def folder(self, kind: str, *settings: object) -> Path:
        """Return a stage's folder. Other inputs or `settings` give another one."""
        return self.root / f"{kind}-{digest_of([self.inputs, settings])[:8]}"

    def remove(self) -> None:
        """Delete the files that the stages have written, and leave any other."""
        for record in self.root.glob(f"*{RECORD_SUFFIX}"):
            folder = record.with_suffix("")
            for name, _ in file_digests(folder).items() & read_json(record)["files"].items():
                (folder / name).unlink()
            record.unlink()
        for parent, _, _ in os.walk(self.root, topdown=False):
            # Only an empty folder goes.
            with suppress(OSError):
                os.rmdir(parent)


def is_finished(folder: Path) -> bool:
    """Return whether the stage of `folder` has run to its end."""
    return folder.is_dir() and folder.with_suffix(RECORD_SUFFIX).is_file()


def run_stage(folder: Path, run: Callable[[], _Result]) -> _Result:
    """Call `run`, which may write `folder`, unless the stage is finished. Return its result, from JSON."""
    if is_finished(folder):
        return stage_result(folder)
    record_stage(folder, run())
    return read_json(folder.with_suffix(RECORD_SUFFIX))["result"]


def record_stage(folder: Path, result: object) -> None:
    """Mark a stage as finished, with its result and the digests of the files in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    # A kill must not leave half a record.
    draft = folder.with_suffix(".draft")
    write_json(draft, {"result": result, "files": file_digests(folder)})
    flush([draft])
    draft.replace(folder.with_suffix(RECORD_SUFFIX))


def stage_result(folder: Path) -> Any:
    """Return the result of a finished stage. Raise if its files have changed."""
    record = read_json(folder.with_suffix(RECORD_SUFFIX))
    if record["files"] != file_digests(folder):
        raise ASPError(f"{folder} has changed since it was written. Move it away to have it made again.")
    return record["result"]


def file_digests(folder: Path) -> dict[str, str]:
    """Return the digest of each file by its relative path. A Trainer's checkpoints do not count."""
    digests = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_file() and not name.startswith("checkpoint-"):
            digests[name] = digest_of_files([path])
    return digests
