"""A model as the file that would ship, with as few activations in float as the budget allows."""

from functools import partial
from pathlib import Path
from typing import Any

from ...formats.onnx import onnx_runner
from ...formats.onnx_weights import onnx_file
from ...models.offloaded import load_offloaded
from ...models.source import Name
from ...scoring.comparison import predict
from ...scoring.scores import Runner
from ...scoring.verdict import Verdict
from ...storage.journal import Journal, run_stage
from ...storage.output_folder import atomic_folder
from ..export import export
from .budget import decide, excess
from .job import Job

_INT8_SAMPLES = 384
_FLOAT_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


def runner_of(folder: Path) -> Runner:
    graph = onnx_file(folder)
    return onnx_runner(graph) if graph else partial(predict, load_offloaded(folder)[0])


class Shipper:
    def __init__(self, job: Job, journal: Journal) -> None:
        self._job, self._journal = job, journal

    def dense_folder(self, in_int8: bool = False) -> Path:
        """Return the dense model in the same format, to compare with."""

        def write() -> None:
            with atomic_folder(folder, exist_ok=True) as new:
                self._export(self._job.model, new)
                if in_int8:
                    with self._quantizing(new):
                        pass

        run_stage(
            folder := self._journal.folder("dense", self._job.format, in_int8 and self._job.target), write
        )
        return folder

    def ship(self, model: Name, folder: Path, most_in_float: float) -> dict[str, Any]:
        """Write the export, and return what `Attempt` records of it.

        The other remedies go by the loss before INT8. It is measured only if the export misses the budget.
        """
        budget, float_layers = self._job.budget, []
        self._export(model, folder)
        if self._job.format != "onnx":
            verdict = in_float = self._judge(runner_of(folder))
        else:
            with self._quantizing(folder) as quantizer:
                ranges, verdict = quantizer.ranges, self._judge(runner_of(folder))
                in_float = self._judge(quantizer.reference) if excess(verdict, budget) > 1 else verdict
                for share in _FLOAT_SHARES:
                    if share > most_in_float or not excess(in_float, budget) <= 1 < excess(verdict, budget):
                        break
                    # An activation does about the same harm in each attempt, so it is measured once.
                    harm = run_stage(self._journal.folder("activations", self._job.target), quantizer.harm)
                    quantizer.write(ranges := quantizer.without_worst(harm, share))
                    verdict = self._judge(runner_of(folder))
            float_layers = quantizer.left_in_float(ranges)
        loss, least = verdict.scores[0].loss, in_float.scores[0].loss
        return {
            "float_layers": float_layers,
            "loss": loss,
            "claim": verdict.claim() + (f" The loss is {least:.2%} before INT8." if least < loss else ""),
            "is_chosen": excess(verdict, budget) <= 1,
            "is_within_budget": decide(verdict, budget, self._job.choosing.perfect)[0],
            "excess": excess(in_float, budget),
        }

    def _export(self, model: Name, folder: Path) -> None:
        is_dense = model == self._job.model
        if self._job.format == "onnx":
            export(model, format="onnx", dtype="float32", allow_dense=is_dense, output_dir=folder)
        else:
            export(model, format="hf", allow_dense=is_dense, output_dir=folder)

    def _quantizing(self, folder: Path) -> Any:
        from ...formats.quantization import quantizing

        job = self._job
        return quantizing(folder / "model.onnx", job.task, job.samples[:_INT8_SAMPLES], job.target)

    def _judge(self, model: Runner) -> Verdict:
        return self._job.choosing.judge(model)[0]
