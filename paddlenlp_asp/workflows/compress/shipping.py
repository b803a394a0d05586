"""A model as the file that would ship, with as few activations in float as the budget allows."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ...evaluation.comparison import predict
from ...evaluation.scores import Runner, Score
from ...formats.onnx import onnx_runner
from ...formats.onnx_weights import onnx_file
from ...models.offloaded import load_offloaded
from ...models.source import Name
from ..export import export
from .budget import excess
from .job import Job
from .work import Work, once

_INT8_SAMPLES = 384
_FLOAT_SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


def runner_of(folder: Path) -> Runner:
    graph = onnx_file(folder)
    return onnx_runner(graph) if graph else partial(predict, load_offloaded(folder)[0])


class Shipper:
    def __init__(self, job: Job, work: Work) -> None:
        self._job, self._work = job, work

    def dense_folder(self, in_int8: bool = False) -> Path:
        """Return the dense model in the same format, to compare with."""

        def write(folder: Path) -> dict[str, Any]:
            self._export(self._job.model, folder / "model")
            if in_int8:
                with self._quantizing(folder / "model") as quantizer:
                    return {"float_layers": quantizer.left_in_float(quantizer.ranges)}
            return {}

        once(folder := self._work.folder("dense", self._job.format, in_int8 and self._job.target), write)
        return folder / "model"

    def ship(self, model: Name, folder: Path, most_in_float: float) -> dict[str, Any]:
        """Return the export's `score`, its `float_layers`, and a score `before_int8` for other remedies.

        That one is measured only where the export misses the budget.
        """
        budget = self._job.budget
        self._export(model, folder)
        if self._job.format != "onnx":
            found = asdict(self._score(runner_of(folder)))
            return {"score": found, "float_layers": [], "before_int8": found}
        with self._quantizing(folder) as quantizer:
            ranges, score = quantizer.ranges, self._score(runner_of(folder))
            least = self._score(quantizer.reference) if excess(score, budget) > 1 else score
            for share in _FLOAT_SHARES:
                if share > most_in_float or not excess(least, budget) <= 1 < excess(score, budget):
                    break
                # An activation does about the same harm in each attempt, so it is measured once.
                harm = once(self._work.folder("activations", self._job.target), lambda _: quantizer.harm())
                quantizer.write(ranges := quantizer.without_worst(harm, share))
                score = self._score(runner_of(folder))
        return {
            "score": asdict(score),
            "float_layers": quantizer.left_in_float(ranges),
            "before_int8": asdict(least),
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

    def _score(self, model: Runner) -> Score:
        return self._job.choosing.scores(self._job.choosing.answers(model))[0]
