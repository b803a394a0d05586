"""The folder that a run ships. It replaces only a run's own files, and holds none of the user's text."""

import shutil
from pathlib import Path
from typing import Any

from ...errors import ASPError, first_few, tell_once, warn_once
from ...files import write_json
from ...storage.digest import digest_of, digest_of_files
from ...storage.model_folder import replacing_model
from .job import Job
from .report import html_of, report_of
from .search import Search
from .work import PAGE, REPORT, SPARSE_MODEL, own_report

_END_OF_OWN_TITLE = b", compressed</title>"


def check_finished(report: dict[str, Any], job: Job, output: Path) -> None:
    """Raise unless the finished run in `output` is this very job, and its files are as it shipped them."""
    wanted, saved = job.inputs | job.goal, report["inputs"]
    if report["format_version"] == 1:
        warn_once("An earlier release has written this report. To check its claim, run compare.")
        saved = {"config": wanted["config"], "labels": None} | saved | {"max_steps": job.most_steps}
    if changed := [name for name in wanted if saved.get(name) != wanted[name]]:
        raise ASPError(
            f"{output} has the model of another run, which differs in {first_few(changed)}. "
            "Give another output_dir."
        )
    if not (any(output.glob("model*.safetensors")) or (output / "model.onnx").is_file()):
        raise ASPError(f"{output} has a finished run's report, but no longer its model.")
    changed = sorted(
        name for name, digest in report.get("files", {}).items() if not _is_as_shipped(output / name, digest)
    )
    if changed:
        raise ASPError(f"{output} no longer has the {first_few(changed)} that its report is about.")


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


def _is_as_shipped(path: Path, digest: str) -> bool:
    return path.is_file() and digest_of_files([path]) == digest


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
