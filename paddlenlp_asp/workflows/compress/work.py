"""The finished stages of a run, from which the same command goes on."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import ASPError
from ...files import read_json, read_optional_json, write_json
from ...storage.digest import digest_of, digest_of_files

WORK, REPORT, PAGE, SPARSE_MODEL = "work", "report.json", "report.html", "sparse_model"
_RECORD = ".stage"


def own_report(output: Path) -> dict[str, Any]:
    """Return the report that an earlier run has written in `output`, or nothing."""
    report = read_optional_json(output / REPORT)
    return report if "sparse_share" in report else {}


def check_output_dir(output: Path) -> None:
    """Raise if `output` has files, and is not the folder of an earlier run."""
    if output.exists() and not output.is_dir():
        raise ASPError(f"{output} is a file. Give a folder as output_dir.")
    if any(output.glob("[!.]*")) and not (any(output.glob(f"{WORK}/*{_RECORD}")) or own_report(output)):
        raise ASPError(f"{output} exists and is not an empty folder. Remove it or give another --output_dir.")


class Work:
    """Each stage has a folder, which is named by all that decides it, and beside that a record."""

    def __init__(self, root: Path, inputs: dict[str, Any]) -> None:
        self.root, self._inputs = root, inputs
        saved = once(root / "inputs", inputs.copy)
        if changed := [name for name in inputs if saved.get(name) != inputs[name]]:
            raise ASPError(
                f"{root.parent} has the work of a run with another {' and '.join(changed)}. "
                "Give another output_dir, or remove that one."
            )

    def folder(self, kind: str, *settings: Any) -> Path:
        return self.root / f"{kind}-{digest_of([self._inputs, settings])[:8]}"


def once(folder: Path, run: Callable[[], Any]) -> Any:
    """Return the result of `run`, which may write `folder`. If it has run before, check what it wrote."""
    record = folder.with_suffix(_RECORD)
    if not (record.is_file() and folder.is_dir()):
        result = run()
        folder.mkdir(parents=True, exist_ok=True)
        write_json(record, {"result": result, "files": digests_in(folder)})
        return read_json(record)["result"]
    saved = read_json(record)
    if saved["files"] != digests_in(folder):
        raise ASPError(f"{folder} has changed since it was written. Move it away to have it made again.")
    return saved["result"]


def digests_in(folder: Path) -> dict[str, str]:
    """Return the digest of each file by its relative path. A recovery's checkpoints do not count."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: digest_of_files([path]) for name, path in files.items() if not name.startswith("checkpoint-")
    }


def remove_work(root: Path) -> None:
    """Delete the files that the stages have written, and leave any other."""
    for record in root.glob(f"*{_RECORD}"):
        folder = record.with_suffix("")
        for name, _ in digests_in(folder).items() & read_json(record)["files"].items():
            (folder / name).unlink()
        record.unlink()
    for parent, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)
