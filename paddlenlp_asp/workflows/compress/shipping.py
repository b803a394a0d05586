"""A model as the file that would ship, and that file's score."""

from functools import partial
from pathlib import Path

from ...files import Json
from ...formats.onnx import onnx_runner
from ...formats.onnx_weights import onnx_file
from ...models.offloaded import load_offloaded
from ...models.source import Name
from ...runtime.offload import keep_on_device
from ...scoring.comparison import predict
from ...scoring.scores import Runner
from ...storage.journal import run_stage
from ...storage.output_folder import atomic_folder
from ..export import export
from ..options import Dtype
from .budget import decide, excess
from .job import Job


def runner_of(folder: Path) -> Runner:
    """Return a function that runs the export in `folder` on a batch."""
    graph = onnx_file(folder)
    if graph:
        return onnx_runner(graph)
    model, _ = load_offloaded(folder)
    keep_on_device([model])
    return partial(predict, model)


def ships_int8(job: Job) -> bool:
    """Return whether the file to ship is quantized."""
    return job.format == "onnx" and not job.wanted.dtype


def baseline_dtype(job: Job) -> Dtype | None:
    """Return the type of the dense model that the result has to beat. On a GPU, that is float16."""
    if job.target == "tensorrt":
        return "float16"
    return None


def export_dense(job: Job, in_int8: bool = False) -> Path:
    """Export the job's own model in the format to ship, to compare with. Return its folder."""
    folder = job.journal.folder("dense", job.format, job.target, in_int8)

    def write() -> None:
        with atomic_folder(folder, exist_ok=True) as new:
            if in_int8:
                _export(job, job.model, new, None)
                _quantize(job, new)
            else:
                _export(job, job.model, new, baseline_dtype(job))

    run_stage(folder, write)
    return folder


def export_and_score(job: Job, model: Name, folder: Path) -> Json:
    """Export `model` to `folder`, and return what an `Attempt` records of it."""
    _export(job, model, folder, job.wanted.dtype)
    if ships_int8(job):
        _quantize(job, folder)
    verdict = job.choosing.judge(runner_of(folder))
    is_within_budget, claim = decide(verdict, job.budget, job.choosing.dense_verdict)
    return {
        "loss": verdict.scores[0].loss,
        "claim": claim,
        "is_within_budget": is_within_budget,
        "excess": excess(verdict, job.budget),
    }


def _export(job: Job, model: Name, folder: Path, dtype: Dtype | None) -> None:
    """Export without quantizing. A graph is in float32 by default, which the quantizer starts from."""
    if job.format == "onnx":
        dtype = dtype or "float32"
    export(model, format=job.format, dtype=dtype, allow_dense=model == job.model, output_dir=folder)


def _quantize(job: Job, folder: Path) -> None:
    # The packages for ONNX are optional.
    from ...formats.quantization import quantize_file

    quantize_file(folder / "model.onnx", job.samples, job.target)
