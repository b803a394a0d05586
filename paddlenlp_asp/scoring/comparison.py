"""How far a pruned model's outputs are from the dense model's, on text without labels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel

from ..errors import ASPError, summary
from ..runtime.layers import evaluating_with
from ..runtime.offload import fetched
from ..runtime.outputs import predictions
from ..runtime.tensors import as_inputs, on_current_device
from ..tasks.base import Outputs, Task, Tokens, Values
from ..tasks.batches import Batch

NOT_HELD_OUT = "calibration samples, as the file has no others,"


@paddle.no_grad()
def predict(model: PretrainedModel, batch: Batch, provide: Callable[[Any], Any] = fetched) -> Outputs:
    """Run an offloaded model, whose weights come from `provide`."""
    inputs = as_inputs(batch)
    with evaluating_with(model, provide):
        try:
            return predictions(model(**inputs))
        except (TypeError, ValueError, IndexError) as error:
            raise ASPError(f"The model cannot run on this text: {summary(error)}") from error


def tokens_of(batch: Batch) -> Tokens:
    """A batch without a mask has no padding."""
    return Tokens.in_inputs(as_inputs(batch), None)


class Comparison:
    """Collects the differences between two models' outputs, batch by batch."""

    def __init__(self, task: Task) -> None:
        self._task, self._values = task, list[Values]()
        self._samples = self._tokens = 0

    @paddle.no_grad()
    def add(self, batch: Batch, dense: Outputs, pruned: Outputs) -> None:
        if [output.shape for output in dense] != [output.shape for output in pruned]:
            raise ASPError(f"The models' outputs differ in shape: {dense[0].shape} and {pruned[0].shape}.")
        tokens = tokens_of(batch)
        self._values.append(self._task.compare(list(map(on_current_device, dense)), pruned, tokens))
        self._samples, self._tokens = self._samples + len(tokens.real), self._tokens + int(tokens.real.sum())

    def distance(self) -> float:
        return self._scores()[self._task.measure]

    def result(self) -> dict[str, Any]:
        if not all(map(math.isfinite, (scores := self._scores()).values())):
            raise ASPError("One of the models gives NaN or infinite outputs.")
        # Rounding can make a KL divergence slightly negative.
        distance = {self._task.measure: max(scores[self._task.measure], 0.0)}
        return scores | distance | {"samples": self._samples, "tokens": self._tokens}

    def _scores(self) -> dict[str, float]:
        names = self._values[0]
        return self._task.scores({name: np.concatenate([v[name] for v in self._values]) for name in names})


_LINES = {
    "kl": "KL divergence from the {reference} model: {kl:.4f}",
    "top1_agreement": "Top-1 agreement: {top1_agreement:.1%}",
    "cosine": "Mean cosine to the {reference} embeddings: {cosine:.4f}",
    "squared_error": "Squared error: {squared_error:.4g}",
    "correlation": "Correlation with the {reference} scores: {correlation:.4f}",
    "dense_perplexity": "Perplexity: {dense_perplexity:,.2f} {reference}, {pruned_perplexity:,.2f} pruned",
}


def describe(result: dict[str, Any], kind: str = "samples", reference: str = "dense") -> str:
    lines = [line.format(**result, reference=reference) for name, line in _LINES.items() if name in result]
    kind = kind.replace("samples", "sample") if result["samples"] == 1 else kind
    return "\n  ".join([f"On {result['samples']:,} {kind} with {result['tokens']:,} tokens:", *lines])
