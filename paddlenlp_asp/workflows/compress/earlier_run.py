"""What an earlier run has left in the output folder: its report, or its unfinished work."""

from pathlib import Path

from ...errors import ASPError, first_few, warn_once
from ...files import Json, read_optional_json
from ...storage.digest import digest_of_files
from ...storage.journal import RECORD_SUFFIX, run_stage
from ...storage.run_state import RunState, SavedRun, run_state

WORK = "work"
REPORT = "report.json"
PAGE = "report.html"
SPARSE_MODEL = "sparse_model"


def own_report(output: Path) -> Json:
    """Return the report that an earlier run has written in `output`, or an empty dict."""
    report = read_optional_json(output / REPORT)
    return report if "sparse_share" in report else {}


def check_output_dir(output: Path) -> None:
    """Raise if `output` is a file or has files, and is not the folder of an earlier run."""
    is_taken = output.is_file() or any(output.glob("[!.]*"))
    has_work = any(output.glob(f"{WORK}/*{RECORD_SUFFIX}"))
    if is_taken and not (has_work or own_report(output)):
        raise ASPError(f"{output} exists and is not an empty folder. Remove it or give another --output_dir.")


def finished_report(output: Path, inputs: Json, goal: Json) -> Json | None:
    """Return the report if this very run has finished in `output`. Raise if the folder is another run's.

    Unfinished work needs only the same `inputs`. A finished model needs the same `goal` too.
    """
    report = own_report(output)
    model = work = None
    if report.get("ok"):
        model = SavedRun(output, _inputs_in(report))
    else:
        # The first run records its inputs, and a later one gets those back.
        work = SavedRun(output, run_stage(output / WORK / "inputs", inputs.copy))
    if run_state(inputs | goal, model, work, "Give another output_dir.") is not RunState.FINISHED:
        return None
    _check_shipped_files(report, output)
    return report


def _inputs_in(report: Json) -> Json:
    inputs = {"dtype": None} | report["inputs"]
    if report["format_version"] == 1:
        warn_once("An earlier release has written this report. To check its claim, run compare.")
        # It has no digest of the labels, so it fits no run with labels. Its steps had another default.
        inputs["labels"] = None
        del inputs["max_steps"]
    return inputs


def _check_shipped_files(report: Json, output: Path) -> None:
    """Raise unless the model in `output` is the one that `report` is about."""
    if not (any(output.glob("model*.safetensors")) or (output / "model.onnx").is_file()):
        raise ASPError(f"{output} has a finished run's report, but no longer its model.")
    changed = []
    for name, digest in sorted(report.get("files", {}).items()):
        path = output / name
        if not path.is_file() or digest_of_files([path]) != digest:
            changed.append(name)
    if changed:
        raise ASPError(f"{output} no longer has the {first_few(changed)} that its report is about.")
