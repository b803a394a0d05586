"""What a run has found: `report.json`, `report.html`, and the lines that the command prints."""

import base64
import heapq
import json
import os
from dataclasses import asdict
from functools import partial
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np

from ...errors import printable
from ...files import Json
from ...formats.onnx_runtime import CPU
from ...formats.timing import TENSORRT, time_files, time_in_turns
from ...models.config import longest_input
from ...models.source import Name
from ...pruning.report import table
from ...scoring.scores import Runner, Score
from ...scoring.verdict import DENSE, GIVEN, Verdict
from ...storage.journal import file_digests
from ...storage.weights import weight_bytes
from ...tasks.base import Task
from ..plots import layer_map
from .budget import decide
from .earlier_run import PAGE, SPARSE_MODEL
from .job import Job
from .search import Attempt, Search
from .shipping import baseline_dtype, export_dense, runner_of, ships_int8

_TIMED_TEXTS = {"cpu": 8, "tensorrt": 32}
_PROVIDERS = {"cpu": CPU, "tensorrt": TENSORRT}
_TIMED_LENGTH = 128
_CHANGES_SHOWN = 10
_FORMAT_VERSION = 2


def report_of(search: Search, chosen: Attempt) -> tuple[Json, list[Json]]:
    """Return the report, and the examples that changed most. Only those hold any of the user's text."""
    job = search.job
    size = _TIMED_TEXTS[job.target]
    length = min(_TIMED_LENGTH, longest_input(job.network.config))
    with search.progress.stage("reporting", "Measuring the models for the report"):
        folders = {"dense": export_dense(job)}
        if ships_int8(job):
            folders["dense_int8"] = export_dense(job, in_int8=True)
        folders["compressed"] = chosen.folder
        times, runtime = _milliseconds(folders, job, size, length)
        models = {}
        for name, folder in folders.items():
            verdict = job.reporting.dense_verdict
            if name != "dense" or baseline_dtype(job):
                verdict = search.judge_for_report(folder)
            scores = list(map(asdict, verdict.scores))
            models[name] = {"bytes": weight_bytes(folder), "milliseconds": times.get(name), "scores": scores}
        layers = search.layers

    verdict = search.judge_for_report(chosen.folder)
    ok, sentence = decide(verdict, job.budget, job.reporting.dense_verdict)
    if ok and not chosen.is_within_budget:
        ok = False
        sentence += f" But it fails on the text to choose by. {chosen.claim}"
    if verdict.reference == GIVEN:
        sentence = f"The model was pruned already, so only its export is measured. {sentence}"
    report = verdict.to_dict() | {
        "format_version": _FORMAT_VERSION,
        "ok": ok,
        "verdict": sentence,
        "model": _public_name(job.model),
        "format": job.format,
        "compressed": verdict.scores[0].pruned,
        "max_loss": job.budget,
        "sparse_share": chosen.sparse_share,
        "has_labels": job.data.labelled is not None,
        "examples": len(verdict.answers),
        "timed": f"{size} texts of {length} tokens on {runtime}" if times else None,
        "speed": speed_in_words(times, runtime, verdict.reference),
        "models": models,
        "baseline_dtype": baseline_dtype(job),
        "dense_layers": chosen.dense_layers,
        "float_layers": [],
        "layers": layers,
        "attempts": [
            {
                "sparse_share": attempt.sparse_share,
                "steps": sum(attempt.recoveries),
                "float_layers": 0,
                "loss": attempt.loss,
            }
            for attempt in search.attempts
        ],
        "best_attempt": None if ok else str(chosen.folder.relative_to(job.output)),
        "inputs": job.inputs | job.goal,
        "files": file_digests(chosen.folder),
    }
    # Tuples become lists, as when a later run reads the report.
    return json.loads(json.dumps(report)), _largest_changes(job.task, verdict)


def summary_of(report: Json, output: Path) -> str:
    """Return what the command prints."""
    verdict = _verdict_in(report)
    share = f"{report['sparse_share']:.0%} of the blocks' weights are sparse."
    lines = [*verdict.details(), "", table(_model_rows(report, verdict)), share]
    notes = [report["speed"], f"The report is {output / PAGE}."]
    if report["ok"]:
        notes.append(f"The model is in {output}.")
        if (output / SPARSE_MODEL).is_dir():
            notes.append(f"To export it for another target or train it, use {output / SPARSE_MODEL}.")
        notes.append(report["verdict"])
    else:
        notes.append(f"The nearest model is in {output / report['best_attempt']}.")
        notes.append(
            f"Nothing is ready to ship. {report['verdict']} "
            "A higher --max_loss reuses this work, and more text needs another output_dir."
        )
    return "\n".join([*lines, *map(printable, notes)])


def html_of(report: Json, changes: list[Json]) -> str:
    """Return the report as one page. It quotes the user's text only if there are `changes`."""
    template = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    picture = b""
    if report["layers"]:
        picture = layer_map(report["layers"], report["dense_layers"])
    verdict = _verdict_in(report)
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        report,
        tables=[verdict.rows(), _model_rows(report, verdict)],
        changes=changes,
        picture=base64.b64encode(picture).decode(),
    )


def speed_in_words(times: dict[str, float], runtime: str, reference: str) -> str:
    """Say how much faster the compressed model is, and whether sparsity is the cause."""
    if runtime == "Paddle":
        return "These files are no smaller and no faster by themselves. 2:4 pays in a GPU's sparse kernels."
    if not times:
        return (
            "TensorRT has timed nothing here. For a baseline in dense float16, export the given model with "
            "--allow_dense --format onnx --dtype float16, and run `bench` on both files on the GPU."
        )
    baseline = f"the {reference} model"
    if runtime == TENSORRT:
        baseline += " in float16"
    gain = times["dense"] / times["compressed"]
    line = f"On this hardware it has {gain:.1f} times the speed of {baseline}."
    if reference != GIVEN and "dense_int8" in times:
        line += f" That is {times['dense_int8'] / times['compressed']:.1f} times the speed of dense INT8."
    if runtime == CPU:
        line += " No sparse kernel has run: 2:4 pays only on a GPU, with --target tensorrt."
    return line


def _public_name(model: Name) -> str:
    """Return a hub name as it is, and a folder's name without the user's path."""
    if os.path.isdir(model):
        return Path(model).resolve().name
    return os.fspath(model)


def _verdict_in(report: Json) -> Verdict:
    """Read the verdict back from a report. Format 1 has neither continuations nor `compared_with`."""
    scores = [Score(**score) for score in report["models"]["compressed"]["scores"]]
    basis = f"{report['examples']:,} held-out examples"
    return Verdict(basis, scores, report.get("continuations", []), report.get("compared_with", DENSE))


def _model_rows(report: Json, verdict: Verdict) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("Model", "Loss", "Size, MB", "Time, ms")]
    for name, model in report["models"].items():
        title = name.replace(DENSE, verdict.reference).replace("_int8", ", INT8")
        if name == "dense" and report.get("baseline_dtype"):
            title += f", {report['baseline_dtype']}"
        time = "not timed"
        if model["milliseconds"]:
            time = f"{model['milliseconds']:,.1f}"
        loss = model["scores"][0]["loss"]
        rows.append((title, f"{loss:.2%}", f"{model['bytes'] / 1e6:,.1f}", time))
    return rows


def _largest_changes(task: Task, verdict: Verdict) -> list[Json]:
    """Return the examples whose answers have changed most, each with its texts and its two answers."""
    largest = heapq.nlargest(_CHANGES_SHOWN, verdict.answers, key=lambda row: task.change(*row[1:]))
    return [
        {"texts": example.texts, "answers": task.show(dense, own)}
        for example, dense, own in largest
        if task.change(dense, own) > 0
    ]


def _milliseconds(folders: dict[str, Path], job: Job, size: int, length: int) -> tuple[dict[str, float], str]:
    """Return each model's time for a batch of `size` texts, and its runtime. Only the target's counts."""
    if job.format == "onnx":
        provider = _PROVIDERS[job.target]
        graphs = [folder / "model.onnx" for folder in folders.values()]
        timings, _ = time_files(graphs, [size], length, [provider])
        # TensorRT times each file twice: without its sparse kernels, and with them.
        times = [timing.milliseconds for timing in timings if timing.sparsity is not False]
        if len(times) < len(folders):
            return {}, provider
        return dict(zip(folders, times, strict=True)), provider

    if baseline_dtype(job):
        # Paddle would compute a file of half precision in float32, and without sparse kernels.
        return {}, "Paddle"
    batch = {"input_ids": np.full((size, length), job.samples[0]["input_ids"][-1])}

    def run(model: Runner) -> None:
        # Reading a value waits for the device.
        float(model(batch)[0].sum())

    quartiles = time_in_turns({name: partial(run, runner_of(folder)) for name, folder in folders.items()})
    return {name: median for name, (_, median, _) in quartiles.items()}, "Paddle"
