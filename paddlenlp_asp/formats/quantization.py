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
from ..runtime.outputs import predictions
from ..tasks.base import Outputs, Task
from .activation_ranges import CALIBRATIONS, Histogram
from .checking import check_saved
from .onnx import open_session, run_onnx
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


def quantize_file(
    path: Path, task: Task, samples: list[Sample], pruned: list[str]
) -> tuple[dict[str, Any], str, bool]:
    """Replace the float32 graph in `path` by INT8. Return its scores, a report, and whether it is poor."""
    held_out, calibration = samples[: len(samples) // 4], samples[len(samples) // 4 :]
    size, reference = path.stat().st_size, open_session(path)
    graph = QDQGraph(path, {given.name: np.ones((1, 2), np.int64) for given in reference.get_inputs()})
    histograms = _histograms(graph, in_batches(calibration))
    trials = _Trials(graph, task, _expected_outputs(reference, calibration))
    chosen, ranges = _choose(histograms, trials)
    path.write_bytes(graph.with_ranges(ranges))
    checked = check_saved(path, {}).checked if pruned else []
    if lost := [weight.name for weight in checked if weight.name in pruned and not weight.holds]:
        raise ASPError(f"Quantizing lost the pattern of {first_few(lost)}, so the file was not kept.")

    quantized, comparison = open_session(path), Comparison(task)
    for batch in in_batches(held_out or calibration):
        comparison.add(batch, _outputs(reference, batch), _outputs(quantized, batch))
    result = comparison.result()
    is_poor = not _loss(result) <= _POOR or _rarely_agrees(result)
    kind = "held-out samples" if held_out else NOT_HELD_OUT
    new_size = path.stat().st_size
    lines = [
        f"{path.name} has {new_size / 1e6:,.1f} MB, {new_size / size:.2f} of its size in float32.",
        _describe_choice(graph, chosen, ranges),
        describe(result, kind, reference="float32"),
    ]
    return result, "\n".join(lines), is_poor


def _histograms(graph: QDQGraph, batches: list[Batch]) -> dict[str, Histogram]:
    session = open_session(graph.showing_activations())
    histograms = {output.name: Histogram() for output in session.get_outputs()}
    for batch in tqdm(batches, desc="Calibrating", unit=" batches"):
        for histogram, values in zip(histograms.values(), run_onnx(session, _feed(batch)), strict=True):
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
        session, comparison = open_session(self.graph.with_ranges(ranges)), Comparison(self.task)
        squared_error = 0.0
        for batch, expected in self.expected:
            comparison.add(batch, expected, found := _outputs(session, batch))
            tokens = tokens_of(batch)
            ours, theirs = (self.task.output(outputs, tokens)[0] for outputs in (found, expected))
            squared_error += float(np.square(tokens.without_padding(ours - theirs)).sum())
        return _Trial(ranges, _loss(comparison.result()), squared_error)


def _expected_outputs(session: Any, samples: list[Sample]) -> list[tuple[Batch, Outputs]]:
    """Return the first few batches with their outputs, and fewer if those span a vocabulary."""
    expected, size = [], 0
    for batch in reversed(in_batches(first_tokens(samples, _TRIAL_TOKENS))):
        expected.append((batch, outputs := _outputs(session, batch)))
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


def _describe_choice(graph: QDQGraph, calibration: str, ranges: Ranges) -> str:
    total = sum(map(len, graph.weights.values()))
    left = [weight for name, weights in graph.weights.items() if name not in ranges for weight in weights]
    line = f"{total - len(left)} of {total} MatMuls compute in INT8. Choice of ranges: {calibration}."
    return f"{line} Left in float: {', '.join(dict.fromkeys(left))}." if left else line


def _feed(batch: Batch) -> Batch:
    """Add what the graph needs although a tokenizer leaves it out. A batch without a mask has no padding."""
    ones = np.ones_like(batch["input_ids"])
    return {"attention_mask": ones, "token_type_ids": 0 * ones} | batch


def _outputs(session: Any, batch: Batch) -> Outputs:
    return predictions(list(map(paddle.to_tensor, run_onnx(session, _feed(batch)))))
