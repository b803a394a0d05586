"""The folder that a run ships. It replaces only a run's own files, and holds none of the user's text."""

import shutil
from pathlib import Path

from ...errors import ASPError, first_few, tell_once, warn_once
from ...files import Json, write_json
from ...storage.digest import digest_of
from ...storage.model_folder import replacing_model
from .earlier_run import PAGE, REPORT, SPARSE_MODEL, own_report
from .job import Job
from .report import html_of, report_of
from .search import Search

_END_OF_OWN_TITLE = b", compressed</title>"


def search_and_ship(job: Job) -> Json:
    """Search for a model. Write the report, and the model if it may ship. Return the report."""
    output = job.output
    search = Search(job)
    chosen = search.run()
    report, changes = report_of(search, chosen)
    with replacing_model(output) as folder:
        if report["ok"]:
            shutil.copytree(chosen.folder, folder, dirs_exist_ok=True)
            if job.format == "onnx" and not job.is_pruned:
                shutil.copytree(chosen.checkpoint, folder / SPARSE_MODEL)
        write_json(folder / REPORT, report)
        (folder / PAGE).write_text(html_of(report, []), encoding="utf-8")
        # Other weights beside the new ones would make the folder unreadable.
        names = {path.name for path in (*folder.iterdir(), *output.glob("model*.safetensors"))}
        in_the_way = sorted(name for name in names if _is_users_file(output / name))
        if in_the_way:
            raise ASPError(
                f"{output} has {first_few(in_the_way)}, which no run has written. Move that away, and run "
                "the command again. Its work is kept."
            )
    if changes:
        _write_beside(output.resolve(), html_of(report, changes), job.inputs)
    return report


def _is_users_file(path: Path) -> bool:
    """Return whether `path` exists, and is neither the report nor the page of a run that failed."""
    if path.name == PAGE and path.is_file():
        return _END_OF_OWN_TITLE not in path.read_bytes()
    return path.exists() and not (path.name == REPORT and own_report(path.parent))


def _write_beside(output: Path, page: str, inputs: Json) -> None:
    """Write the page that quotes the user's text. Only a run of the same inputs gives it the same name."""
    file = Path(f"{output}-changes-{digest_of(inputs)[:8]}.html")
    try:
        file.touch(0o600)
        file.write_text(page, encoding="utf-8")
        tell_once(f"The answers that changed most are in {file}, which quotes your text.")
    except OSError as error:
        warn_once(f"The answers that changed most cannot be written: {error}")
