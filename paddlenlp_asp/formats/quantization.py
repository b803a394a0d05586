"""An exported encoder in INT8. Trials on the user's text choose the ranges, and what stays in float."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from ..data.sample_maker import Sample
from ..data.samples import first_tokens, in_batches
from ..errors import ASPError, first_few
from ..evaluation.comparison import NOT_HELD_OUT, Batch, Comparison, describe, tokens_of
from ..evaluation.scores import Runner
from ..tasks.base import Outputs, Task
from .activation_ranges import CALIBRATIONS, Histogram
from .checking import check_saved
from .onnx import feed_of, onnx_runner, open_session, run_onnx
from .qdq import QDQGraph

Ranges = dict[str, float]
"""The range of each activation that is quantized. The others stay in float."""

_TRIAL_TOKENS = 4096
_TRIAL_BYTES = 2**29
# In the unit of `_loss`.
_GOOD, _POOR = 0.01, 0.05
_POOR_AGREEMENT = 0.95
# A MatMul in float costs speed, so it has to take this share off the squared error.
_LEAST_GAIN = 0.1


class Quantizer:
    """Calibrates on `samples`, and chooses the `ranges` of the float32 graph in `path`."""

    def __init__(self, path: Path, task: Task, samples: list[Sample]) -> None:
        self.reference = onnx_runner(path)
        self._graph = QDQGraph(path, feed_of({"input_ids": np.ones((1, 2), np.int64)}))
        histograms = _histograms(self._graph, in_batches(samples))
        self._trials = _Trials(self._graph, task, _expected_outputs(self.reference, samples))
        self.calibration, self.ranges = _choose(histograms, self._trials)
        self.weights = self._graph.weights
        """By the name of each activation, the weights that it is multiplied by."""

    def harm(self) -> dict[str, float]:
        """Return the error that each quantized activation adds by itself, by the name of its first weight."""
        least = self._trials.run({}).squared_error
        return {
            self.weights[name][0]: self._trials.run({name: limit}).squared_error - least
            for name, limit in tqdm(self.ranges.items(), desc="Measuring activations")
        }

    def left_in_float(self, ranges: Ranges) -> list[str]:
        return [weight for name, weights in self.weights.items() if name not in ranges for weight in weights]

    def write(self, path: Path, ranges: Ranges) -> None:
        """Write the INT8 graph, and check that its weights have kept their pattern."""
        sparse = _with_the_pattern(path)
        path.write_bytes(self._graph.with_ranges(ranges))
        if lost := sorted(sparse - _with_the_pattern(path)):
            raise ASPError(f"Quantizing lost the pattern of {first_few(lost)}, so the file was not kept.")


def _with_the_pattern(path: Path) -> set[str]:
    return {weight.name for weight in check_saved(path, {}).checked if weight.holds}


def quantize_file(path: Path, task: Task, samples: list[Sample]) -> tuple[dict[str, Any], str, bool]:
    """Replace the float32 graph in `path` by INT8. Return its scores, a report, and whether it is poor."""
    held_out, calibration = samples[: len(samples) // 4], samples[len(samples) // 4 :]
    size, quantizer = path.stat().st_size, Quantizer(path, task, calibration)
    quantizer.write(path, quantizer.ranges)
    quantized, comparison = onnx_runner(path), Comparison(task)
    for batch in in_batches(held_out or calibration):
        comparison.add(batch, quantizer.reference(batch), quantized(batch))
    result = comparison.result()
    is_poor = not _loss(result) <= _POOR or _rarely_agrees(result)
    kind = "held-out samples" if held_out else NOT_HELD_OUT
    new_size = path.stat().st_size
    lines = [
        f"{path.name} has {new_size / 1e6:,.1f} MB, {new_size / size:.2f} of its size in float32.",
        _describe_choice(quantizer),
        describe(result, kind, reference="float32"),
    ]
    return result, "\n".join(lines), is_poor


def _histograms(graph: QDQGraph, batches: list[Batch]) -> dict[str, Histogram]:
    session = open_session(graph.showing_activations())
    histograms = {output.name: Histogram() for output in session.get_outputs()}
    for batch in tqdm(batches, desc="Calibrating", unit=" batches"):
        for histogram, values in zip(histograms.values(), run_onnx(session, feed_of(batch)), strict=True):
            histogram.add(tokens_of(batch).without_padding(paddle.to_tensor(values)))
    return histograms


@dataclass(frozen=True)
class _Trial:
    ranges: Ranges
    loss: float
    squared_error: float
    """Of the task's output itself. It ranks trials, since a few borderline samples decide a KL divergence."""


@dataclass(frozen=True)
class _Trials:
    graph: QDQGraph
    task: Task
    expected: list[tuple[Batch, Outputs]]

    def run(self, ranges: Ranges) -> _Trial:
        model, comparison = onnx_runner(self.graph.with_ranges(ranges)), Comparison(self.task)
        squared_error = 0.0
        for batch, expected in self.expected:
            comparison.add(batch, expected, found := model(batch))
            tokens = tokens_of(batch)
            ours, theirs = (self.task.output(outputs, tokens)[0] for outputs in (found, expected))
            squared_error += float(np.square(tokens.without_padding(ours - theirs)).sum())
        return _Trial(ranges, _loss(comparison.result()), squared_error)


def _expected_outputs(model: Runner, samples: list[Sample]) -> list[tuple[Batch, Outputs]]:
    """Return the first few batches with their outputs, and fewer if those span a vocabulary."""
    expected, size = [], 0
    for batch in reversed(in_batches(first_tokens(samples, _TRIAL_TOKENS))):
        expected.append((batch, outputs := model(batch)))
        if (size := size + 4 * int(outputs[0].size)) > _TRIAL_BYTES:
            break
    return expected


def _choose(histograms: dict[str, Histogram], trials: _Trials) -> tuple[str, Ranges]:
    """Return the best calibration and its ranges, less those of the activations that hurt too much."""
    tried = {
        calibration: trials.run(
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
        trial = trials.run({other: limit for other, limit in best.ranges.items() if other != name})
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
