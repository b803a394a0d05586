"""A model as the file that would ship, with as few activations in float as the budget allows."""

import math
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
                self._quantize(folder / "model")
            return {}

        once(folder := self._work.folder("dense", self._job.format, in_int8), write)
        return folder / "model"

    def ship(self, model: Name, folder: Path, most_in_float: float) -> dict[str, Any]:
        """Return the export's `score`, its `float_layers`, and the `excess` left for other remedies."""
        job, float_layers = self._job, []
        self._export(model, folder)
        quantizer = self._quantize(folder) if job.format == "onnx" else None
        score = least = self._score(runner_of(folder))
        if quantizer:
            ranges = quantizer.ranges
            if excess(score, job.budget) > 1:
                least = self._score(quantizer.reference)
            for share in _FLOAT_SHARES:
                if share > most_in_float or not excess(least, job.budget) <= 1 < excess(score, job.budget):
                    break
                # An activation does about the same harm in each attempt, so it is measured once.
                harm = once(self._work.folder("activations"), lambda _: quantizer.harm())
                in_order = sorted(
                    quantizer.ranges, key=lambda name: -harm.get(quantizer.weights[name][0], math.inf)
                )
                ranges = {name: quantizer.ranges[name] for name in in_order[round(share * len(in_order)) :]}
                quantizer.write(folder / "model.onnx", ranges)
                score = self._score(runner_of(folder))
            float_layers = quantizer.left_in_float(ranges)
        return {"score": asdict(score), "float_layers": float_layers, "excess": excess(least, job.budget)}

    def _export(self, model: Name, folder: Path) -> None:
        is_dense = model == self._job.model
        if self._job.format == "onnx":
            export(model, format="onnx", dtype="float32", allow_dense=is_dense, output_dir=folder)
        else:
            export(model, format="hf", allow_dense=is_dense, output_dir=folder)

    def _quantize(self, folder: Path) -> Any:
        from ...formats.quantization import Quantizer

        quantizer = Quantizer(folder / "model.onnx", self._job.task, self._job.samples[:_INT8_SAMPLES])
        quantizer.write(folder / "model.onnx", quantizer.ranges)
        return quantizer

    def _score(self, model: Runner) -> Score:
        return self._job.choosing.scores(self._job.choosing.answers(model))[0]
