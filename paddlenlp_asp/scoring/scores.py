"""A model's scores on its own task, beside the dense model's, each with a confidence interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from ..errors import ASPError
from ..tasks.base import Outputs, Task
from ..tasks.batches import Batch, batch_indices, batch_of, samples_in
from ..tasks.metrics import EncodedExample, Metric
from .comparison import Comparison, tokens_of

Runner = Callable[[Batch], Outputs]
_RESAMPLES, _PERCENTILES = 400, (2.5, 97.5)
# If none of n things went wrong, up to 3 in n of others may, at 95% confidence. Resampling cannot see that.
_UNSEEN = 3
# The error of the estimate itself. In benchmarks/label_free.py, it is mostly below this factor.
_RULE_ERROR = 1.5
# A score that has not gone this share of the way from chance to perfect has learned nothing.
_LEAST_SKILL = 0.05
ESTIMATE, WORST_CLASS = "estimated_score", "worst_class"


@dataclass(frozen=True)
class Score:
    """`loss` is the share of the dense score that is gone, or for a cost the share that is added."""

    metric: str
    title: str
    dense: float
    pruned: float
    interval: tuple[float, float]
    """The 95% interval of `pruned`."""
    loss: float
    loss_interval: tuple[float, float]
    margin: float = 0
    """How much higher the loss may well be on another text, which is about one standard error."""
    is_cost: bool = False
    beats_chance: bool = True
    """Whether the dense model clearly does."""

    def loss_in_words(self) -> str:
        low, high = self.loss_interval
        return f"{self.loss:.2%} ({low:.2%} to {high:.2%})"


@paddle.no_grad()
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
                raise ASPError("One of the models gives NaN or infinite outputs.")
            own.update(zip(group, task.by_sample(output, tokens_of(batch)), strict=True))
    ends = np.cumsum([len(example.samples) for example in examples], dtype=int)
    spans = [
        (example, range(end - len(example.samples), end)) for example, end in zip(examples, ends, strict=True)
    ]
    return [[task.answer(example, [own[at] for at in span]) for example, span in spans] for own in found]


def scores_between(dense: list[Metric], own: list[Metric]) -> list[Score]:
    """Return a score for each metric, with the main one first.

    Of the classes, only the one that has lost most gets a score. A share of answers that stay comes after
    the estimate that is made from it.
    """
    scores, classes = [], []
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
    """Resample the same texts for both models, since their difference varies far less than either does."""
    size = len(own.rows)
    draws = [np.arange(size), *np.random.default_rng(0).integers(size, size=(_RESAMPLES, size))]
    before, after = (np.array([one.of_rows(one.rows[draw]) for draw in draws], float) for one in (dense, own))
    losses = (after - before if own.is_cost else before - after) / np.maximum(abs(before), 1e-9)
    # A dense score near 0 would make any gain look huge.
    losses = losses.clip(min=-1)
    (least, _), interval, (low, high) = (
        tuple(np.percentile(values[1:], _PERCENTILES).tolist()) for values in (before, after, losses)
    )
    loss, unseen = float(losses[0]), _unseen(own)
    if own.is_of_class:
        low = min(low, 1 - unseen)
    low, high = min(low, loss), max(high, loss, min(loss, 0) + unseen)
    is_skilled = own.doubt is not None or least > dense.chance + _LEAST_SKILL * (1 - dense.chance)
    values = float(before[0]), float(after[0]), interval, loss, (low, high), (high - loss) / 2
    return Score(own.name, own.title, *values, own.is_cost, own.is_cost or bool(is_skilled))


def _unseen(metric: Metric) -> float:
    return _UNSEEN / max(len(metric.rows) if metric.count is None else metric.count, _UNSEEN)


def _estimate(kept: Score, doubt: float, unseen: float) -> Score:
    """Estimate the loss that labels would show, from the share of answers that have changed.

    Small noise turns only near-ties, of which about half were wrong before. So the loss goes with the square
    of that share. It is never more than the share itself.
    """
    changed = np.array([kept.loss, *kept.loss_interval])
    loss, low, high = (changed**2 / np.maximum(changed, doubt + 1e-9)).tolist()
    high = max(high, unseen)
    margin = (high - loss) / 2
    # The error of the rule and that of the sample are independent.
    low = max(loss - math.hypot(loss - low, loss - loss / _RULE_ERROR), 0)
    high = min(loss + math.hypot(high - loss, loss * _RULE_ERROR - loss), 1)
    title = "Score by labels, estimated"
    return Score(ESTIMATE, title, 1.0, 1 - loss, (1 - high, 1 - low), loss, (low, high), margin)


def figure(value: float) -> str:
    return f"{value:.4f}" if abs(value) <= 1 else f"{value:,.2f}"
