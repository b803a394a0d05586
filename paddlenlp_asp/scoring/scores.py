"""A model's scores on its own task, beside the dense model's, each with a confidence interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from ..errors import ASPError
from ..tasks.base import Outputs, Task
from ..tasks.batches import Batch, batch_indices, batch_of, samples_in
from ..tasks.metrics import EncodedExample, Metric
from .comparison import NOT_FINITE, Comparison, tokens_of

Runner = Callable[[Batch], Outputs]
"""A model as a function, whether it is a Paddle layer or an ONNX file."""
_RESAMPLES = 400
# If none of n things went wrong, up to 3 in n of others may, at 95% confidence. Resampling cannot see that.
_UNSEEN = 3
# The error of the estimate itself. In benchmarks/label_free.py, it is mostly below this factor.
_RULE_ERROR = 1.5
# A score that has not gone this share of the way from chance to perfect has learned nothing.
_LEAST_SKILL = 0.05
ESTIMATE = "estimated_score"
WORST_CLASS = "worst_class"


@dataclass(frozen=True)
class Score:
    """One metric of the dense model and of the pruned one, and the loss between them."""

    metric: str
    title: str
    dense: float
    pruned: float
    interval: tuple[float, float]
    """The 95% interval of `pruned`."""
    loss: float
    """The share of the dense score that is gone, or for a cost the share that is added."""
    loss_interval: tuple[float, float]
    margin: float = 0
    """How much higher the loss may well be on another text, which is about one standard error."""
    is_cost: bool = False
    beats_chance: bool = True
    """Whether the dense model clearly does."""

    def loss_in_words(self) -> str:
        """Return the loss and its interval in percent."""
        low, high = self.loss_interval
        return f"{self.loss:.2%} ({low:.2%} to {high:.2%})"


def answers_of(
    task: Task, examples: list[EncodedExample], *models: Runner, comparison: Comparison | None = None
) -> list[list[Any]]:
    """Return each model's answer to each example. A `comparison` gets the outputs of two models."""
    samples = samples_in(examples)
    found: list[dict[int, np.ndarray]] = [{} for _ in models]
    for group in tqdm(batch_indices(samples), desc="Scoring", unit=" batches", delay=2):
        batch = batch_of([samples[at] for at in group])
        outputs = [model(batch) for model in models]
        if comparison:
            comparison.add(batch, *outputs)
        for own, output in zip(found, outputs, strict=True):
            if not all(paddle.isfinite(values).all() for values in output):
                raise ASPError(NOT_FINITE)
            own.update(zip(group, task.by_sample(output, tokens_of(batch)), strict=True))
    answers = []
    for own in found:
        in_order = (own[at] for at in sorted(own))
        answers.append([task.answer(one, list(islice(in_order, len(one.samples)))) for one in examples])
    return answers


def scores_between(dense: list[Metric], own: list[Metric]) -> list[Score]:
    """Return a score for each metric, with the main one first.

    Of the classes, only the one that has lost most gets a score. A share of answers that stay comes after
    the estimate that is made from it.
    """
    scores = []
    classes = []
    for before, after in zip(dense, own, strict=True):
        score = _score(before, after)
        if after.is_of_class:
            classes.append(replace(score, metric=WORST_CLASS, title=f"{score.title} (the worst class)"))
        elif after.doubt is None:
            scores.append(score)
        else:
            scores += [_estimate(score, after.doubt, _unseen(after)), score]
    # A class of two examples may have lost more, but not as clearly.
    classes.sort(key=lambda score: (max(score.loss_interval[0], 0), score.loss))
    return scores + classes[-1:]


def _score(dense: Metric, own: Metric) -> Score:
    """Compare one metric of two models by a bootstrap.

    Both get the same resampled texts, since their difference varies far less than either does.
    """
    size = len(own.rows)
    draws = [np.arange(size), *np.random.default_rng(0).integers(size, size=(_RESAMPLES, size))]
    before = np.array([dense.of_rows(dense.rows[draw]) for draw in draws], float)
    after = np.array([own.of_rows(own.rows[draw]) for draw in draws], float)
    worse_by = after - before if own.is_cost else before - after
    # A dense score near 0 would make any gain look huge.
    losses = (worse_by / np.maximum(abs(before), 1e-9)).clip(min=-1)

    loss = float(losses[0])
    low, high = _interval(losses)
    unseen = _unseen(own)
    if own.is_of_class:
        low = min(low, 1 - unseen)
    high = max(high, loss, min(loss, 0) + unseen)
    is_skilled = _interval(before)[0] > dense.chance + _LEAST_SKILL * (1 - dense.chance)
    return Score(
        own.name,
        own.title,
        dense=float(before[0]),
        pruned=float(after[0]),
        interval=_interval(after),
        loss=loss,
        loss_interval=(min(low, loss), high),
        margin=(high - loss) / 2,
        is_cost=own.is_cost,
        beats_chance=own.is_cost or own.doubt is not None or bool(is_skilled),
    )


def _interval(values: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval of a score's resampled values. The first value is that of all rows."""
    return tuple(np.percentile(values[1:], (2.5, 97.5)).tolist())


def _unseen(metric: Metric) -> float:
    """Return the share of mistakes that so few examples may well have missed."""
    count = len(metric.rows) if metric.count is None else metric.count
    return _UNSEEN / max(count, _UNSEEN)


def _estimate(agreement: Score, doubt: float, unseen: float) -> Score:
    """Estimate the loss that labels would show, from the share of answers that have changed.

    Small noise turns only near-ties, of which about half were wrong before. So the loss goes with the square
    of that share. It is never more than the share itself.
    """
    changed = np.array([agreement.loss, *agreement.loss_interval])
    loss, low, high = (changed**2 / np.maximum(changed, doubt + 1e-9)).tolist()
    high = max(high, unseen)
    margin = (high - loss) / 2
    # The error of the rule and that of the sample are independent.
    low = max(loss - math.hypot(loss - low, loss - loss / _RULE_ERROR), 0)
    high = min(loss + math.hypot(high - loss, loss * _RULE_ERROR - loss), 1)
    title = "Score by labels, estimated"
    return Score(ESTIMATE, title, 1.0, 1 - loss, (1 - high, 1 - low), loss, (low, high), margin)


def figure(value: float) -> str:
    """Return a share with four decimals, or a larger number such as a perplexity with two."""
    return f"{value:.4f}" if abs(value) <= 1 else f"{value:,.2f}"
