"""The folder that a run ships. It replaces only a run's own files, and holds none of the user's text."""

import shutil
from pathlib import Path
from typing import Any

from ...errors import ASPError, first_few, tell_once, warn_once
from ...files import write_json
from ...storage.digest import digest_of
from ...storage.model_folder import replacing_model
from .earlier_run import PAGE, REPORT, SPARSE_MODEL, own_report
from .report import html_of, report_of
from .search import Search

_END_OF_OWN_TITLE = b", compressed</title>"


def search_and_ship(search: Search, output: Path) -> dict[str, Any]:
    """Write the report, and the model if it may ship. Return the report."""
    chosen = search.run()
    report, changes = report_of(search, chosen)
    with replacing_model(output) as folder:
        if report["ok"]:
            shutil.copytree(chosen.folder, folder, dirs_exist_ok=True)
            if search.job.format == "onnx" and not search.job.is_pruned:
                shutil.copytree(chosen.checkpoint, folder / SPARSE_MODEL)
        write_json(folder / REPORT, report)
        (folder / PAGE).write_text(html_of(report, []), encoding="utf-8")
        # Other weights beside the new ones would make the folder unreadable.
        names = {path.name for path in (*folder.iterdir(), *output.glob("model*.safetensors"))}
        if others := sorted(name for name in names if _is_users(output / name)):
            raise ASPError(
                f"{output} has {first_few(others)}, which no run has written. Move that away, and run the "
                "command again. Its work is kept."
            )
    if changes:
        _write_beside(output.resolve(), html_of(report, changes), search.job.inputs)
    return report


def _is_users(path: Path) -> bool:
    if path.name == PAGE and path.is_file():
        return _END_OF_OWN_TITLE not in path.read_bytes()
    return path.exists() and not (path.name == REPORT and own_report(path.parent))


def _write_beside(output: Path, page: str, inputs: dict[str, Any]) -> None:
    """Write the page that quotes the user's text. Only a run of the same inputs gives it the same name."""
    file = Path(f"{output}-changes-{digest_of(inputs)[:8]}.html")
    try:
        file.touch(0o600)
        file.write_text(page, encoding="utf-8")
        tell_once(f"The answers that changed most are in {file}, which quotes your text.")
    except OSError as error:
        warn_once(f"The answers that changed most cannot be written: {error}")
