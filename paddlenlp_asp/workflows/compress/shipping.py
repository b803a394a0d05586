"""A model as the file that would ship, with as few activations in float as the budget allows."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...files import Json
from ...formats.onnx import onnx_runner
from ...formats.onnx_weights import onnx_file
from ...models.offloaded import load_offloaded
from ...models.source import Name
from ...scoring.comparison import predict
from ...scoring.scores import Runner
from ...storage.journal import run_stage
from ...storage.output_folder import atomic_folder
from ..export import export
from ..options import Dtype
from .budget import decide, excess
from .job import Job

if TYPE_CHECKING:
    from ...formats.quantization import Quantizer

_INT8_SAMPLES = 384
_FLOAT_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


def runner_of(folder: Path) -> Runner:
    """Return a function that runs the export in `folder` on a batch."""
    graph = onnx_file(folder)
    if graph:
        return onnx_runner(graph)
    return partial(predict, load_offloaded(folder)[0])


def export_dense(job: Job, in_int8: bool = False) -> Path:
    """Export the job's own model in the format to ship, to compare with. Return its folder."""
    folder = job.journal.folder("dense", job.format, job.target, in_int8)

    def write() -> None:
        with atomic_folder(folder, exist_ok=True) as new:
            _export(job, job.model, new)
            if in_int8:
                with _quantizing(job, new):
                    pass

    run_stage(folder, write)
    return folder


def export_and_score(job: Job, model: Name, folder: Path, most_in_float: float) -> Json:
    """Export `model` to `folder`, and return what an `Attempt` records of it.

    If INT8 alone misses the budget, more and more activations stay in float, up to the share `most_in_float`.
    The other remedies go by the loss before INT8, which is measured only if the export misses the budget.
    """
    budget = job.budget
    judge = job.choosing.judge
    float_layers = []
    _export(job, model, folder)
    if job.format == "hf":
        verdict = before_int8 = judge(runner_of(folder))
    else:
        with _quantizing(job, folder) as quantizer:
            verdict = before_int8 = judge(runner_of(folder))
            if excess(verdict, budget) > 1:
                before_int8 = judge(quantizer.reference)
            for share in _FLOAT_SHARES:
                int8_is_the_cause = excess(before_int8, budget) <= 1 < excess(verdict, budget)
                if share > most_in_float or not int8_is_the_cause:
                    break
                # An activation does about the same harm in each attempt, so it is measured once.
                harm = run_stage(job.journal.folder("activations", job.target), quantizer.harm)
                quantizer.write(harm, share)
                verdict = judge(runner_of(folder))
        float_layers = quantizer.in_float

    claim = verdict.claim()
    loss = verdict.scores[0].loss
    loss_before_int8 = before_int8.scores[0].loss
    if loss_before_int8 < loss:
        claim += f" The loss is {loss_before_int8:.2%} before INT8."
    return {
        "float_layers": float_layers,
        "loss": loss,
        "claim": claim,
        "is_chosen": excess(verdict, budget) <= 1,
        "is_within_budget": decide(verdict, budget, job.choosing.dense_verdict)[0],
        "excess": excess(before_int8, budget),
    }


def _export(job: Job, model: Name, folder: Path) -> None:
    """Export without quantizing. The quantizer starts from float32."""
    dtype: Dtype | None = "float32" if job.format == "onnx" else None
    export(model, format=job.format, dtype=dtype, allow_dense=model == job.model, output_dir=folder)


def _quantizing(job: Job, folder: Path) -> AbstractContextManager[Quantizer]:
    # The packages for ONNX are optional.
    from ...formats.quantization import quantizing

    return quantizing(folder / "model.onnx", job.task, job.samples[:_INT8_SAMPLES], job.target)
