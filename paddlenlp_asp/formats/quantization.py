"""An exported encoder in INT8. Trials on the user's text choose the ranges, and what stays in float."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from ..errors import ASPError, first_few
from ..scoring.comparison import NOT_HELD_OUT, Batch, Comparison, describe, tokens_of
from ..scoring.scores import Runner
from ..tasks.base import Outputs, Task
from ..tasks.batches import first_tokens, in_batches
from ..tasks.sample_maker import Sample
from .activation_ranges import CALIBRATIONS, Histogram
from .checking import check_saved
from .graph import scratch_in
from .half import in_half
from .onnx import onnx_runner
from .onnx_draft import Scratch
from .onnx_runtime import run_onnx
from .qdq import QDQGraph, Ranges

_TRIAL_TOKENS = 4096
_TRIAL_BYTES = 2**29
_OVERFLOW_BATCHES = 8
# In the unit of `_loss`.
_GOOD, _POOR = 0.01, 0.05
_POOR_AGREEMENT = 0.95
# A MatMul in float costs speed, so it has to take this share off the squared error.
_LEAST_GAIN = 0.1


class Quantizer:
    """Calibrates on `samples`, and chooses the `ranges` of the float32 graph in `path`."""

    def __init__(self, path: Path, task: Task, samples: list[Sample], target: str, scratch: Scratch) -> None:
        self._path, self._task, self._scratch, self._in_half = path, task, scratch, target == "tensorrt"
        self._sparse, draft = _with_the_pattern(path), scratch.load(path)
        self._graph = QDQGraph(draft, scratch, for_tensorrt=self._in_half)
        self.weights = self._graph.weights
        """By the name of each MatMul's input, the weights that it is multiplied by."""
        self.reference = onnx_runner(scratch.file_of(draft))
        self._batches, self._expected = in_batches(samples), _expected_outputs(self.reference, samples)
        histograms = _histograms(scratch.showing(draft, [*self.weights, *self._graph.outputs]), self._batches)
        self.calibration, self.ranges = _choose(histograms, self._try)

    def harm(self) -> dict[str, float]:
        """Return the error that each input adds if it alone is quantized, by the name of its first weight."""
        of_outputs = {name: limit for name, limit in self.ranges.items() if name not in self.weights}
        least = self._try({}).squared_error
        return {
            self.weights[name][0]: self._try(of_outputs | {name: self.ranges[name]}).squared_error - least
            for name in tqdm(self.ranges.keys() & self.weights, desc="Measuring activations")
        }

    def without_worst(self, harm: dict[str, float], share: float) -> Ranges:
        """Return the ranges without the `share` of the inputs that do the most `harm`."""
        inputs = [name for name in self.ranges if name in self.weights]
        inputs.sort(key=lambda name: -harm.get(self.weights[name][0], math.inf))
        return {
            name: limit
            for name, limit in self.ranges.items()
            if name not in inputs[: round(share * len(inputs))]
        }

    def left_in_float(self, ranges: Ranges) -> list[str]:
        return [weight for name, weights in self.weights.items() if name not in ranges for weight in weights]

    def write(self, ranges: Ranges) -> None:
        """Replace the file by the INT8 graph, and check that its weights have kept their pattern."""
        draft = self._graph.with_ranges(ranges)
        if self._in_half:
            draft = in_half(draft, self._scratch, self._batches[:_OVERFLOW_BATCHES])[0]
        self._scratch.save(draft, self._path)
        if lost := sorted(self._sparse - _with_the_pattern(self._path)):
            raise ASPError(f"Quantizing lost the pattern of {first_few(lost)}, so the file was not kept.")

    def _try(self, ranges: Ranges) -> "_Trial":
        model = onnx_runner(self._scratch.file_of(self._graph.with_ranges(ranges)))
        comparison, squared_error = Comparison(self._task), 0.0
        for batch, expected in self._expected:
            comparison.add(batch, expected, found := model(batch))
            tokens = tokens_of(batch)
            ours, theirs = (self._task.output(outputs, tokens)[0] for outputs in (found, expected))
            squared_error += float(np.square(tokens.without_padding(ours - theirs)).sum())
        return _Trial(ranges, _loss(comparison.result()), squared_error)


@contextmanager
def quantizing(path: Path, task: Task, samples: list[Sample], target: str) -> Iterator[Quantizer]:
    """Quantize the file in `path`. Inside, it may be written again with other ranges."""
    with scratch_in(path.parent) as place:
        quantizer = Quantizer(path, task, samples, target, Scratch(place))
        quantizer.write(quantizer.ranges)
        yield quantizer


def quantize_file(
    path: Path, task: Task, samples: list[Sample], target: str
) -> tuple[dict[str, Any], str, bool]:
    """Replace the float32 graph in `path` by INT8. Return its scores, a report, and whether it is poor."""
    held_out, calibration = samples[: len(samples) // 4], samples[len(samples) // 4 :]
    size, comparison = bytes_of(path), Comparison(task)
    with quantizing(path, task, calibration, target) as quantizer:
        quantized = onnx_runner(path)
        for batch in in_batches(held_out or calibration):
            comparison.add(batch, quantizer.reference(batch), quantized(batch))
    result, new_size = comparison.result(), bytes_of(path)
    is_poor = not _loss(result) <= _POOR or _rarely_agrees(result)
    lines = [
        f"{path.name} has {new_size / 1e6:,.1f} MB, {new_size / size:.2f} of its size in float32.",
        _describe_choice(quantizer),
        describe(result, "held-out samples" if held_out else NOT_HELD_OUT, reference="float32"),
    ]
    return result, "\n".join(lines), is_poor


def bytes_of(path: Path) -> int:
    """Return the size of a graph together with its external data."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def _with_the_pattern(path: Path) -> set[str]:
    return {weight.name for weight in check_saved(path, {}).checked if weight.holds}


def _histograms(session: Any, batches: list[Batch]) -> dict[str, Histogram]:
    histograms = {output.name: Histogram() for output in session.get_outputs()}
    for batch in tqdm(batches, desc="Calibrating", unit=" batches"):
        for histogram, values in zip(histograms.values(), run_onnx(session, batch), strict=True):
            histogram.add(tokens_of(batch).without_padding(paddle.to_tensor(values)))
    return histograms


@dataclass(frozen=True)
class _Trial:
    ranges: Ranges
    loss: float
    squared_error: float
    """Of the task's output itself. It ranks trials, since a few borderline samples decide a KL divergence."""


def _expected_outputs(model: Runner, samples: list[Sample]) -> list[tuple[Batch, Outputs]]:
    """Return the first few batches with their outputs, and fewer if those span a vocabulary."""
    expected, size = [], 0
    for batch in reversed(in_batches(first_tokens(samples, _TRIAL_TOKENS))):
        expected.append((batch, outputs := model(batch)))
        if (size := size + 4 * int(outputs[0].size)) > _TRIAL_BYTES:
            break
    return expected


def _choose(histograms: dict[str, Histogram], try_ranges: Callable[[Ranges], _Trial]) -> tuple[str, Ranges]:
    """Return the best calibration and its ranges, less those of the activations that hurt too much."""
    tried = {
        calibration: try_ranges(
            {name: histogram.range(calibration) for name, histogram in histograms.items()}
        )
        for calibration in tqdm(CALIBRATIONS, desc="Trying ranges")
    }
    chosen, best = min(tried.items(), key=lambda item: item[1].squared_error)
    noise = {name: histograms[name].noise(limit) for name, limit in best.ranges.items()}
    noisiest = sorted(noise, key=noise.__getitem__, reverse=True)[: len(noise) // 4]
    for name in tqdm(noisiest, desc="Trying MatMuls in float", disable=best.loss <= _GOOD):
        if best.loss <= _GOOD:
            break
        trial = try_ranges({other: limit for other, limit in best.ranges.items() if other != name})
        if trial.squared_error < (1 - _LEAST_GAIN) * best.squared_error:
            best = trial
    return chosen, best.ranges


def _loss(result: dict[str, Any]) -> float:
    """Return the KL divergence of logits, the relative squared error of embeddings, or 1 - r² of scores."""
    if "correlation" in result:
        return 1 - result["correlation"] ** 2
    return result["kl"] if "kl" in result else result["squared_error"]


def _rarely_agrees(result: dict[str, Any]) -> bool:
    """Allow for chance, by a one-sided test at 95%. Among ten samples, one near-tie would decide."""
    margin = 1.645 * (_POOR_AGREEMENT * (1 - _POOR_AGREEMENT) / result["samples"]) ** 0.5
    return result.get("top1_agreement", 1) < _POOR_AGREEMENT - margin


def _describe_choice(quantizer: Quantizer) -> str:
    total, left = sum(map(len, quantizer.weights.values())), quantizer.left_in_float(quantizer.ranges)
    line = (
        f"{total - len(left)} of {total} MatMuls compute in INT8. Choice of ranges: {quantizer.calibration}."
    )
    return f"{line} Left in float: {', '.join(dict.fromkeys(left))}." if left else line
