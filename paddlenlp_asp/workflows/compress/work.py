"""The finished stages of a run, from which the same command goes on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import ASPError
from ...files import read_json, read_optional_json, write_json
from ...storage.digest import digest_of
from ...storage.output_folder import atomic_folder

WORK, REPORT, SPARSE_MODEL = "work", "report.json", "sparse_model"
FORMAT_VERSION = 1
_RESULT = "result.json"


def check_output_dir(output: Path) -> None:
    """Raise if `output` has files that no run of `compress` has written."""
    if output.exists() and not output.is_dir():
        raise ASPError(f"{output} is a file. Give a folder as output_dir.")
    is_own = (output / WORK / _RESULT).is_file() or "sparse_share" in read_optional_json(output / REPORT)
    if not is_own and any(output.glob("[!.]*")):
        raise ASPError(f"{output} exists and is not an empty folder. Remove it or give another --output_dir.")


class Work:
    """Each stage has a folder, which is named by all that decides it besides the run's `inputs`."""

    def __init__(self, root: Path, inputs: dict[str, Any]) -> None:
        self.root = root
        saved = once(root, lambda _: {"format_version": FORMAT_VERSION, "inputs": inputs})
        if saved.get("format_version") != FORMAT_VERSION:
            raise ASPError(f"{root} has a format that this release cannot read. Upgrade paddlenlp-asp.")
        if changed := [name for name in inputs if saved["inputs"].get(name) != inputs[name]]:
            raise ASPError(
                f"{root.parent} has the work of a run with another {' and '.join(changed)}. "
                "Give another output_dir, or remove that one."
            )

    def folder(self, kind: str, *settings: Any) -> Path:
        return self.root / f"{kind}-{digest_of(settings)[:8]}"


def once(folder: Path, run: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Return the result of `run`, which fills an empty folder. If `folder` is there, it has run before."""
    if not folder.is_dir():
        with atomic_folder(folder) as new:
            write_json(new / _RESULT, run(new))
    return read_json(folder / _RESULT)
