"""What a run has found: `report.json`, `report.html`, and the lines that the command prints."""

import base64
import json
import os
from dataclasses import asdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ...errors import printable
from ...formats.timing import TENSORRT, time_files, time_in_turns
from ...models.config import longest_input
from ...pruning.report import table
from ...scoring.scores import Runner, Score
from ...scoring.verdict import DENSE, GIVEN, Reference, Verdict
from ...storage.journal import file_digests
from ..plots import layer_map
from .budget import decide
from .earlier_run import PAGE, SPARSE_MODEL
from .job import Job
from .search import Attempt, Search
from .shipping import runner_of

_TIMED_TEXTS, _TIMED_LENGTH = {"cpu": 8, "tensorrt": 32}, 128
_CHANGES_SHOWN = 10
# A smaller gain in speed may be noise.
_FASTER = 1.1
_FORMAT_VERSION = 2


def report_of(search: Search, chosen: Attempt) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the report, and the examples that changed most. Only those hold any of the user's text."""
    job, part = search.job, search.job.reporting
    with search.progress.stage("reporting", "Measuring the models for the report"):
        verdict, reference, answers = search.reported(chosen.folder)
        verdicts, folders = {"dense": part.perfect}, {"dense": search.shipper.dense_folder()}
        if job.format == "onnx":
            folders["dense_int8"] = search.shipper.dense_folder(in_int8=True)
            verdicts["dense_int8"] = search.reported(folders["dense_int8"])[0]
        verdicts["compressed"], folders["compressed"] = verdict, chosen.folder
        size, length = _TIMED_TEXTS[job.target], min(_TIMED_LENGTH, longest_input(job.network.config))
        (times, runtime), layers = _milliseconds(folders, job, size, length), search.layers
    ok, sentence = decide(verdict, job.budget, part.perfect)
    if ok and not chosen.is_within_budget:
        ok, sentence = False, f"{sentence} But it fails on the text to choose by. {chosen.claim}"
    if verdict.reference == GIVEN:
        sentence = f"The model was pruned already, so only its export is measured. {sentence}"
    report = verdict.to_dict() | {
        "format_version": _FORMAT_VERSION,
        "ok": ok,
        "verdict": sentence,
        "model": Path(job.model).resolve().name if os.path.isdir(job.model) else os.fspath(job.model),
        "format": job.format,
        "compressed": verdict.scores[0].pruned,
        "max_loss": job.budget,
        "sparse_share": chosen.sparse_share,
        "has_labels": job.has_labels,
        "examples": len(answers),
        "timed": f"{size} texts of {length} tokens on {runtime}",
        "speed": speed_in_words(times, runtime, job.target, verdict.reference),
        "models": {
            name: {
                "bytes": _weight_bytes(folder),
                "milliseconds": times[name],
                "scores": list(map(asdict, verdicts[name].scores)),
            }
            for name, folder in folders.items()
        },
        "dense_layers": chosen.dense_layers,
        "float_layers": chosen.float_layers,
        "layers": layers,
        "attempts": [
            {
                "sparse_share": one.sparse_share,
                "steps": one.steps,
                "float_layers": len(one.float_layers),
                "loss": one.loss,
            }
            for one in search.attempts
        ],
        "best_attempt": None if ok else str(chosen.folder.relative_to(search.journal.root.parent)),
        "inputs": job.inputs | job.goal,
        "files": file_digests(chosen.folder),
    }
    return json.loads(json.dumps(report)), _changes(reference, answers)


def summary_of(report: dict[str, Any], output: Path) -> str:
    verdict = _verdict_in(report)
    lines = [*verdict.details(), "", table(_model_rows(report, verdict)), _share_in_words(report)]
    notes = [report["speed"], f"The report is {output / PAGE}."]
    if report["ok"]:
        notes.append(f"The model is in {output}.")
        if (output / SPARSE_MODEL).is_dir():
            notes.append(f"To export it for another target or train it, use {output / SPARSE_MODEL}.")
        notes.append(report["verdict"])
    else:
        notes.append(f"The nearest model is in {output / report['best_attempt']}.")
        next_step = "A higher --max_loss reuses this work, and more text needs another output_dir."
        notes.append(f"Nothing is ready to ship. {report['verdict']} {next_step}")
    return "\n".join([*lines, *map(printable, notes)])


def html_of(report: dict[str, Any], changes: list[dict[str, Any]]) -> str:
    page = jinja2.Template(
        files(__package__).joinpath("report.html.jinja").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    picture = layer_map(report["layers"], report["dense_layers"]) if report["layers"] else b""
    verdict = _verdict_in(report)
    return page.render(
        report,
        tables=[verdict.rows(), _model_rows(report, verdict)],
        share=_share_in_words(report),
        changes=changes,
        picture=base64.b64encode(picture).decode(),
    )


def _verdict_in(report: dict[str, Any]) -> Verdict:
    """Format 1 has neither continuations nor `compared_with`."""
    scores = [Score(**score) for score in report["models"]["compressed"]["scores"]]
    basis = f"{report['examples']:,} held-out examples"
    return Verdict(basis, scores, report.get("continuations", []), report.get("compared_with", DENSE))


def _model_rows(report: dict[str, Any], verdict: Verdict) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("Model", "Loss", "Size, MB", "Time, ms")]
    for name, model in report["models"].items():
        title = name.replace(DENSE, verdict.reference).replace("_int8", ", INT8")
        loss, size = model["scores"][0]["loss"], model["bytes"] / 1e6
        rows.append((title, f"{loss:.2%}", f"{size:,.1f}", f"{model['milliseconds']:,.1f}"))
    return rows


def _changes(reference: Reference, answers: list[Any]) -> list[dict[str, Any]]:
    task, dense = reference.task, reference.answers
    sizes = list(map(task.change, dense, answers))
    worst = sorted(range(len(sizes)), key=lambda at: -sizes[at])[:_CHANGES_SHOWN]
    return [
        {"texts": reference.examples[at].texts, "answers": task.show(dense[at], answers[at])}
        for at in worst
        if sizes[at] > 0
    ]


def _milliseconds(folders: dict[str, Path], job: Job, size: int, length: int) -> tuple[dict[str, float], str]:
    """Return each model's time for a batch of `size` texts, and the runtime that ran them."""
    if job.format == "onnx":
        timings = time_files([folder / "model.onnx" for folder in folders.values()], [size], length)[0]
        times = [one.milliseconds for one in timings if one.sparsity is not False]
        return dict(zip(folders, times, strict=True)), timings[0].provider

    def run(model: Runner) -> None:
        # Reading a value waits for the device.
        float(model({"input_ids": np.full((size, length), job.samples[0]["input_ids"][-1])})[0].sum())

    medians = time_in_turns({name: partial(run, runner_of(folder)) for name, folder in folders.items()})
    return {name: median for name, (_, median, _) in medians.items()}, "Paddle"


def _weight_bytes(folder: Path) -> int:
    return sum(
        path.stat().st_size for glob in ("model.onnx*", "model*.safetensors") for path in folder.glob(glob)
    )


def _share_in_words(report: dict[str, Any]) -> str:
    line = f"{report['sparse_share']:.0%} of the blocks' weights are sparse."
    if count := len(report["float_layers"]):
        line += " One MatMul computes in float." if count == 1 else f" {count} MatMuls compute in float."
    return line


def speed_in_words(times: dict[str, float], runtime: str, target: str, reference: str = DENSE) -> str:
    if "dense_int8" not in times:
        return "These files are no smaller and no faster by themselves. 2:4 pays in a GPU's sparse kernels."
    gains = [times[name] / times["compressed"] for name in ("dense", "dense_int8")]
    line = f"On this hardware it has {gains[0]:.1f} times the {reference} model's speed."
    if reference == GIVEN:
        return line
    if gains[1] <= _FASTER:
        line += " Dense INT8 is at least as fast here."
    elif runtime == TENSORRT:
        return f"{line} That is {gains[1]:.1f} times the speed of dense INT8."
    else:
        line += f" That is {gains[1]:.1f} times the speed of dense INT8, but no sparse kernel has run."
    where = "" if target == "tensorrt" else ", with --target tensorrt"
    return f"{line} 2:4 pays only on a GPU with sparse tensor cores{where}."
