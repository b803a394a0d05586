"""An exported encoder in INT8. Trials on the user's text choose the ranges, and what stays in float."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..evaluation.comparison import Batch, Comparison, Outputs, describe
from ..masks.arrays import to_host
from ..patches.outputs import predictions
from ..scripting.sample_maker import Sample
from ..scripting.samples import first_tokens, in_batches
from .activation_ranges import CALIBRATIONS, Histogram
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


def quantize(path: Path, model: PretrainedModel, samples: list[Sample]) -> tuple[str, bool]:
    """Replace the float32 graph of `model` in `path` by INT8. Return a report, and whether it is poor."""
    # A table may be sorted by label, and only the first samples serve in trials.
    samples = [samples[at] for at in np.random.default_rng(0).permutation(len(samples))]
    held_out, calibration = samples[: len(samples) // 4], samples[len(samples) // 4 :]
    size, reference = path.stat().st_size, open_session(path)
    graph = QDQGraph(path, {given.name: np.ones((1, 2), np.int64) for given in reference.get_inputs()})
    histograms = _histograms(graph, in_batches(calibration))
    trials = _Trials(graph, model, _expected_outputs(reference, calibration))
    chosen, ranges = _choose(histograms, trials)
    path.write_bytes(graph.with_ranges(ranges))

    quantized, comparison = open_session(path), Comparison(model)
    for batch in in_batches(held_out or calibration):
        comparison.add(batch, _outputs(reference, batch), _outputs(quantized, batch))
    result = comparison.result()
    is_poor = not _loss(result) <= _POOR or _rarely_agrees(result)
    kind = "held-out samples" if held_out else "calibration samples, as the file has no others,"
    new_size = path.stat().st_size
    lines = [
        f"{path.name} has {new_size / 1e6:,.1f} MB, {new_size / size:.2f} of its size in float32.",
        _describe_choice(graph, chosen, ranges),
        describe(result, kind, reference="float32"),
    ]
    return "\n".join(lines), is_poor


def _histograms(graph: QDQGraph, batches: list[Batch]) -> dict[str, Histogram]:
    session = open_session(graph.showing_activations())
    histograms = {output.name: Histogram() for output in session.get_outputs()}
    for batch in tqdm(batches, desc="Calibrating", unit=" batches"):
        for histogram, values in zip(histograms.values(), run_onnx(session, _feed(batch)), strict=True):
            histogram.add(_real_rows(values, batch))
    return histograms


@dataclass(frozen=True)
class _Trial:
    ranges: Ranges
    loss: float
    squared_error: float
    """Of the outputs as they are. It ranks trials, since a few borderline samples decide a KL divergence."""


@dataclass(frozen=True)
class _Trials:
    graph: QDQGraph
    model: PretrainedModel
    expected: list[tuple[Batch, Outputs]]

    def run(self, ranges: Ranges) -> _Trial:
        session, comparison = open_session(self.graph.with_ranges(ranges)), Comparison(self.model)
        squared_error = 0.0
        for batch, expected in self.expected:
            comparison.add(batch, expected, found := _outputs(session, batch))
            squared_error += float(np.square(_real_rows(to_host(found[0] - expected[0]), batch)).sum())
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


def _real_rows(values: np.ndarray, batch: Batch) -> np.ndarray:
    """Leave the padding out, if `values` has an entry for each token."""
    real = _feed(batch)["attention_mask"] > 0
    return values[real] if values.shape[:2] == real.shape else values.reshape(-1, values.shape[-1])


def _outputs(session: Any, batch: Batch) -> Outputs:
    return predictions(list(map(paddle.to_tensor, run_onnx(session, _feed(batch)))))
