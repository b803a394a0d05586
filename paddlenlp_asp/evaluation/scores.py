"""A model's scores on its own task, beside the dense model's, each with a confidence interval."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from ..data.examples import samples_in
from ..data.samples import batch_indices, batch_of
from ..errors import ASPError
from ..pruning.report import table
from ..tasks.base import Outputs, Task
from ..tasks.metrics import Example, Metric
from .comparison import Batch, Comparison, tokens_of

Runner = Callable[[Batch], Outputs]
_RESAMPLES, _PERCENTILES = 400, (2.5, 97.5)
# If none of n things went wrong, up to 3 in n of others may, at 95% confidence. Resampling cannot see that.
_UNSEEN = 3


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


@paddle.no_grad()
def answers_of(
    task: Task, examples: list[Example], *models: Runner, comparison: Comparison | None = None
) -> list[list[Any]]:
    """Return each model's answer to each example. A `comparison` gets the outputs of two models."""
    samples = samples_in(examples)
    found: list[dict[int, np.ndarray]] = [{} for _ in models]
    for group in tqdm(batch_indices(samples), desc="Scoring", unit=" batches"):
        batch = batch_of([samples[at] for at in group])
        outputs = [model(batch) for model in models]
        if comparison:
            comparison.add(batch, *outputs)
        for own, output in zip(found, outputs, strict=True):
            if not all(paddle.isfinite(values).all() for values in output):
                raise ASPError("One of the models gives NaN or infinite outputs.")
            own.update(zip(group, task.by_sample(output, tokens_of(batch)), strict=True))
    ends = np.cumsum([len(example.samples) for example in examples])
    spans = [
        (example, range(end - len(example.samples), end)) for example, end in zip(examples, ends, strict=True)
    ]
    return [[task.answer(example, [own[at] for at in span]) for example, span in spans] for own in found]


def scores_of(task: Task, examples: list[Example], dense: list[Any], own: list[Any]) -> list[Score]:
    pairs = zip(task.metrics(examples, dense, dense), task.metrics(examples, dense, own), strict=True)
    return [_score(*pair, len(examples)) for pair in pairs]


def _score(dense: Metric, own: Metric, examples: int) -> Score:
    """Resample the same texts for both models, since their difference varies far less than either does."""
    size = len(own.rows)
    draws = [np.arange(size), *np.random.default_rng(0).integers(size, size=(_RESAMPLES, size))]
    before, after = (np.array([one.of_rows(one.rows[draw]) for draw in draws], float) for one in (dense, own))
    losses = (after - before if own.is_cost else before - after) / np.maximum(abs(before), 1e-9)
    # A dense score near 0 would make any gain look huge.
    losses = losses.clip(min=-1)
    (least, most), (low, high) = (
        np.percentile(values[1:], _PERCENTILES).tolist() for values in (after, losses)
    )
    unseen = _UNSEEN / max(examples if own.count is None else own.count, _UNSEEN)
    dense_score, own_score, loss = float(before[0]), float(after[0]), float(losses[0])
    return Score(
        own.name,
        own.title,
        dense_score,
        own_score,
        (least, most),
        loss,
        (min(low, loss), max(high, loss, unseen)),
    )


def describe_scores(scores: list[Score], name: str = "Pruned") -> str:
    rows = [
        (
            score.title,
            figure(score.dense),
            figure(score.pruned),
            loss_in_words(score.loss, score.loss_interval),
        )
        for score in scores
    ]
    return table([("Score", "Dense", name, "Loss (95% interval)"), *rows])


def figure(value: float) -> str:
    return f"{value:.4f}" if abs(value) <= 1 else f"{value:,.2f}"


def loss_in_words(loss: float, interval: tuple[float, float]) -> str:
    return f"{loss:.2%} ({interval[0]:.2%} to {interval[1]:.2%})"
