"""How far a pruned model's outputs are from the dense model's, on text without labels."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError, explaining
from ..files import Json
from ..runtime.layers import evaluating_with
from ..runtime.offload import fetched
from ..runtime.outputs import predictions
from ..runtime.tensors import as_inputs, on_current_device
from ..tasks.base import Outputs, Task, Tokens
from ..tasks.batches import Batch

NOT_HELD_OUT = "calibration samples, as the file has no others,"
NOT_FINITE = "One of the models gives NaN or infinite outputs."
_LINES = {
    "kl": "KL divergence from the {reference} model: {kl:.4f}",
    "top1_agreement": "Top-1 agreement: {top1_agreement:.1%}",
    "cosine": "Mean cosine to the {reference} embeddings: {cosine:.4f}",
    "squared_error": "Squared error: {squared_error:.4g}",
    "correlation": "Correlation with the {reference} scores: {correlation:.4f}",
    "dense_perplexity": "Perplexity: {dense_perplexity:,.2f} {reference}, {pruned_perplexity:,.2f} pruned",
}


@paddle.no_grad()
def predict(
    model: PretrainedModel, batch: Batch, provide: Callable[[paddle.Tensor], paddle.Tensor] = fetched
) -> Outputs:
    """Run an offloaded model. `provide` returns the value to compute with for each of its weights."""
    inputs = as_inputs(batch)
    with (
        evaluating_with(model, provide),
        explaining("The model cannot run on this text", TypeError, ValueError, IndexError),
    ):
        return predictions(model(**inputs))


def tokens_of(batch: Batch) -> Tokens:
    """Return the tokens of a batch. Without an attention mask, none of them is padding."""
    return Tokens.in_inputs(as_inputs(batch), None)


class Comparison:
    """Collects the differences between two models' outputs, batch by batch."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)
        self._samples = 0
        self._tokens = 0

    @paddle.no_grad()
    def add(self, batch: Batch, dense: Outputs, pruned: Outputs) -> None:
        """Compare both models' outputs for one batch. The `dense` ones may be on the host."""
        if [output.shape for output in dense] != [output.shape for output in pruned]:
            raise ASPError(f"The models' outputs differ in shape: {dense[0].shape} and {pruned[0].shape}.")
        tokens = tokens_of(batch)
        for name, values in self._task.compare(list(map(on_current_device, dense)), pruned, tokens).items():
            self._values[name].append(values)
        self._samples += len(tokens.real)
        self._tokens += int(tokens.real.sum())

    def distance(self) -> float:
        """Return the task's measure of the distance between the models. It may be NaN."""
        return self._scores()[self._task.measure]

    def result(self) -> Json:
        """Return all scores, with the numbers of samples and of tokens."""
        scores = self._scores()
        if not all(map(math.isfinite, scores.values())):
            raise ASPError(NOT_FINITE)
        # Rounding can make a KL divergence slightly negative.
        measure = self._task.measure
        scores[measure] = max(scores[measure], 0.0)
        return scores | {"samples": self._samples, "tokens": self._tokens}

    def _scores(self) -> dict[str, float]:
        return self._task.scores({name: np.concatenate(parts) for name, parts in self._values.items()})


def describe(result: Json, kind: str = "samples", reference: str = "dense") -> str:
    """Return a `Comparison`'s result in words. `kind` names its samples, and `reference` the first model."""
    if result["samples"] == 1:
        kind = kind.replace("samples", "sample")
    lines = [line.format(**result, reference=reference) for name, line in _LINES.items() if name in result]
    return "\n  ".join([f"On {result['samples']:,} {kind} with {result['tokens']:,} tokens:", *lines])
