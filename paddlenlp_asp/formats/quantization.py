"""An exported encoder in INT8. Trials on the user's text choose the ranges, and what stays in float."""

import gc
import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from onnxruntime import InferenceSession
from tqdm import tqdm

from ..data.split import hold_out
from ..errors import ASPError, first_few
from ..files import Json
from ..scoring.comparison import NOT_HELD_OUT, Comparison, describe, tokens_of
from ..scoring.scores import Runner
from ..tasks.base import Outputs, Task
from ..tasks.batches import Batch, first_tokens, in_batches
from ..tasks.sample_maker import Sample
from .activation_ranges import CALIBRATIONS, Histogram
from .checking import check_saved
from .graph import scratch_in
from .half import convert_to_half
from .onnx import onnx_runner
from .onnx_draft import Scratch
from .onnx_runtime import run_onnx
from .qdq import QDQGraph, Ranges

_TRIAL_TOKENS = 4096
_TRIAL_BYTES = 2**29
_OVERFLOW_BATCHES = 8
# These two are in the unit of `_loss`.
_GOOD = 0.01
_POOR = 0.05
_POOR_AGREEMENT = 0.95
# A MatMul in float costs speed, so it has to take this share off the squared error.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class _Trial:
    """How far the graph is from float32 with some ranges.

    Attributes:
        loss: See `_loss`.
        squared_error: Of the task's output itself. It ranks trials, because a few borderline samples decide
            a KL divergence.
    """

    loss: float
    squared_error: float


class Quantizer:
    """Calibrates on `samples`, and chooses the ranges of the float32 graph in `path`.

    Attributes:
        reference: Runs the float32 graph.
        graph: Makes the INT8 graph for any ranges.
        calibration: The best of `CALIBRATIONS`.
        ranges: The ranges of that calibration, without those of the activations that hurt too much.
        in_float: The weights whose MatMul the last `write` has left in float.
    """

    def __init__(self, path: Path, task: Task, samples: list[Sample], target: str, scratch: Scratch) -> None:
        self._path = path
        self._task = task
        self._scratch = scratch
        self._batches = in_batches(samples)
        self._sparse_weights = _sparse_weights(path)
        draft = scratch.load(path)
        self.graph = QDQGraph(draft, scratch, for_tensorrt=target == "tensorrt")
        self.reference = onnx_runner(scratch.file_of(draft))
        self._expected = _expected_outputs(self.reference, samples)
        session = scratch.session_for(draft, [*self.graph.weights, *self.graph.outputs])
        self._choose_ranges(_histograms(session, self._batches))

    def _choose_ranges(self, histograms: dict[str, Histogram]) -> None:
        """Take the best calibration. Until its loss is good, try the noisiest activations in float."""
        best = _Trial(math.inf, math.inf)
        for calibration in tqdm(CALIBRATIONS, desc="Trying ranges"):
            ranges = {name: histograms[name].range(calibration) for name in histograms}
            trial = self._try(ranges)
            if trial.squared_error < best.squared_error:
                best = trial
                self.calibration = calibration
                self.ranges = ranges

        noisiest = sorted(histograms, key=lambda name: -histograms[name].noise(self.ranges[name]))
        candidates = noisiest[: len(noisiest) // 4]
        for name in tqdm(candidates, desc="Trying MatMuls in float", disable=best.loss <= _GOOD):
            if best.loss <= _GOOD:
                break
            trial = self._try(self._ranges_without([name]))
            if trial.squared_error < (1 - _LEAST_GAIN) * best.squared_error:
                best = trial
                del self.ranges[name]

    def harm(self) -> dict[str, float]:
        """Return the error that each input adds if it alone is quantized, by the name of its first weight."""
        inputs = self.graph.weights
        least = self._try({}).squared_error
        harm = {}
        for name in tqdm(self.ranges.keys() & inputs, desc="Measuring activations"):
            trial = self._try(self._ranges_without(inputs.keys() - {name}))
            harm[inputs[name][0]] = trial.squared_error - least
        return harm

    def write(self, harm: dict[str, float], share: float) -> None:
        """Replace the file by the INT8 graph, and check that its weights have kept their pattern.

        The `share` of the quantized inputs that do the most `harm` stay in float too.
        """
        weights = self.graph.weights
        inputs = [name for name in self.ranges if name in weights]
        inputs.sort(key=lambda name: -harm.get(weights[name][0], math.inf))
        ranges = self._ranges_without(inputs[: round(share * len(inputs))])
        self.in_float = [weight for name in weights if name not in ranges for weight in weights[name]]

        draft = self.graph.with_ranges(ranges)
        if self.graph.for_tensorrt:
            convert_to_half(draft, self._scratch, self._batches[:_OVERFLOW_BATCHES])
        self._scratch.save(draft, self._path)
        lost = sorted(self._sparse_weights - _sparse_weights(self._path))
        if lost:
            raise ASPError(f"Quantizing lost the pattern of {first_few(lost)}, so the file was not kept.")

    def _ranges_without(self, names: Container[str]) -> Ranges:
        return {name: limit for name, limit in self.ranges.items() if name not in names}

    def _try(self, ranges: Ranges) -> _Trial:
        """Run the graph with these ranges on a few batches, and compare it with float32."""
        model = onnx_runner(self._scratch.file_of(self.graph.with_ranges(ranges)))
        comparison = Comparison(self._task)
        squared_error = 0.0
        for batch, expected in self._expected:
            found = model(batch)
            comparison.add(batch, expected, found)
            tokens = tokens_of(batch)
            difference = self._task.output(found, tokens)[0] - self._task.output(expected, tokens)[0]
            squared_error += float(np.square(tokens.without_padding(difference)).sum())
        return _Trial(_loss(comparison.result()), squared_error)


@contextmanager
def quantizing(path: Path, task: Task, samples: list[Sample], target: str) -> Iterator[Quantizer]:
    """Quantize the file in `path`. Inside, it may be written again with more MatMuls in float."""
    with scratch_in(path.parent) as place:
        quantizer = Quantizer(path, task, samples, target, Scratch(place))
        quantizer.write(harm={}, share=0)
        yield quantizer


def quantize_file(path: Path, task: Task, samples: list[Sample], target: str) -> tuple[Json, str, bool]:
    """Replace the float32 graph in `path` by INT8. Return its scores, a report, and whether it is poor."""
    # The tenth that `Samples.split` holds out of a small file would let many poor graphs pass.
    samples, held_out = hold_out(samples, len(samples) // 4)
    float_size = _megabytes(path)
    comparison = Comparison(task)
    with quantizing(path, task, samples, target) as quantizer:
        quantized = onnx_runner(path)
        for batch in in_batches(held_out or samples):
            comparison.add(batch, quantizer.reference(batch), quantized(batch))
    result = comparison.result()

    size = _megabytes(path)
    total = sum(map(len, quantizer.graph.weights.values()))
    report = (
        f"{path.name} has {size:,.1f} MB, {size / float_size:.2f} of its size in float32.\n"
        f"{total - len(quantizer.in_float)} of {total} MatMuls compute in INT8. "
        f"Choice of ranges: {quantizer.calibration}."
    )
    if quantizer.in_float:
        report += f" Left in float: {', '.join(dict.fromkeys(quantizer.in_float))}."
    kind = "held-out samples" if held_out else NOT_HELD_OUT
    return result, f"{report}\n{describe(result, kind, reference='float32')}", _is_poor(result)


def _megabytes(path: Path) -> float:
    """Return the size of a graph together with its external data."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6


def _sparse_weights(path: Path) -> set[str]:
    """Return the names of the weights in a file that have the pattern."""
    names = {weight.name for weight in check_saved(path, {}).checked if weight.holds}
    # The graph that was read has reference cycles, which would keep its weights in memory.
    gc.collect()
    return names


def _histograms(session: InferenceSession, batches: list[Batch]) -> dict[str, Histogram]:
    """Count the values that each output of `session` takes on the real tokens."""
    histograms = {output.name: Histogram() for output in session.get_outputs()}
    for batch in tqdm(batches, desc="Calibrating", unit=" batches"):
        tokens = tokens_of(batch)
        for histogram, values in zip(histograms.values(), run_onnx(session, batch), strict=True):
            histogram.add(tokens.without_padding(paddle.to_tensor(values)))
    return histograms


def _expected_outputs(model: Runner, samples: list[Sample]) -> list[tuple[Batch, Outputs]]:
    """Return the first few batches with their outputs, and fewer if those span a vocabulary."""
    expected = []
    size = 0
    for batch in reversed(in_batches(first_tokens(samples, _TRIAL_TOKENS))):
        outputs = model(batch)
        expected.append((batch, outputs))
        size += 4 * outputs[0].size
        if size > _TRIAL_BYTES:
            break
    return expected


def _loss(result: Json) -> float:
    """Return the KL divergence of logits, the relative squared error of embeddings, or 1 - r² of scores."""
    if "correlation" in result:
        return 1 - result["correlation"] ** 2
    if "kl" in result:
        return result["kl"]
    return result["squared_error"]


def _is_poor(result: Json) -> bool:
    """Return whether the loss is too high, or the answers agree too rarely."""
    # Allow for chance, by a one-sided test at 95%. Among ten samples, one near-tie would decide.
    margin = 1.645 * (_POOR_AGREEMENT * (1 - _POOR_AGREEMENT) / result["samples"]) ** 0.5
    return not _loss(result) <= _POOR or result.get("top1_agreement", 1) < _POOR_AGREEMENT - margin
