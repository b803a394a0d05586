"""The scores that a task's users report. Each keeps a row for every text, so that it can be resampled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata, spearmanr

DEPTH = 10
"""How far down a ranking counts."""
# These four are fitted by benchmarks/label_free.py.
RANKING_DOUBT = 1.0
_NEAR_TIE = 0.6
_DOUBT_FACTOR = 3
_DOUBT_POWER = 1.3

_Find = TypeVar("_Find", int, tuple[str, int, str])
"""What a model finds in a text: a class, or an entity."""


@dataclass(frozen=True)
class EncodedExample:
    """A row of a user's text, with the model's inputs for it."""

    texts: tuple[str, ...]
    samples: list[dict[str, np.ndarray]]
    label: Any = None
    """Each task has its own type of label. It is None if the text has no labels."""
    scored: np.ndarray | slice = field(default_factory=lambda: slice(None))
    """An index of the tokens that count, such as the first of each word, or a chat's answers."""


@dataclass(frozen=True)
class Metric:
    """One model's score on some texts."""

    name: str
    title: str
    rows: np.ndarray
    """One row for each text or query."""
    of_rows: Callable[[np.ndarray], float] = np.mean
    """Computes the score from any choice of the rows."""
    count: int | None = None
    """How many things could have gone wrong, such as entities. The default is the number of rows."""
    is_cost: bool = False
    """Whether lower is better."""
    chance: float = 0
    """What answers that ignore the text would score."""
    doubt: float | None = None
    """Set for the share of the dense model's answers that stay. The higher, the less a change costs."""
    is_of_class: bool = False
    """Whether it is the recall of one class or entity type."""


def by_query(name: str, title: str, values: Sequence[float] | np.ndarray, **fields: Any) -> Metric:
    """Return the mean of a score over queries.

    One wrong order takes about a third off a query's score, so a query counts as three chances to go wrong.
    """
    return Metric(name, title, np.array(values), count=3 * len(values), **fields)


def margins_in(logits: np.ndarray) -> np.ndarray:
    """Return by how much the highest value of each row is above the next."""
    return np.ptp(np.sort(logits)[:, -2:], 1)


def doubt_of(margins: Sequence[float] | np.ndarray) -> float:
    """Return a model's doubt, given by how much each of its answers has beaten the next best.

    A model with many near-ties is often wrong, so many of the answers that change were wrong before. A
    near-tie is judged by the model's own median margin, so its probabilities need not be calibrated.
    """
    if not len(margins):
        return 0.0
    near_ties = np.mean(np.less(margins, _NEAR_TIE * np.median(margins)))
    return _DOUBT_FACTOR * near_ties**_DOUBT_POWER


def ratio(rows: np.ndarray) -> float:
    """Divide the sum of the first column by that of the second. With nothing to count, all is right."""
    part, whole = rows.sum(0)
    return part / whole if whole else 1.0


def hit_rows(wanted: list[np.ndarray], found: list[np.ndarray]) -> np.ndarray:
    """Return a row for each text, whose `ratio` is the share of the `wanted` choices that were `found`."""
    return np.array([((a == b).sum(), len(a)) for a, b in zip(wanted, found, strict=True)])


def f1_by_class(rows: np.ndarray) -> np.ndarray:
    """Return the F1 of each class, or NaN if it does not occur. Each row has a label and a chosen class.

    scikit-learn's would take a second for the resamples of each interval.
    """
    counts = np.bincount(rows.ravel(), minlength=2)
    hits = np.bincount(rows[:, 0], rows[:, 0] == rows[:, 1], len(counts))
    return 2 * hits / np.where(counts, counts, np.nan)


def macro_f1(rows: np.ndarray) -> float:
    """Return the mean F1 of the classes that occur. Each row has a label and a chosen class."""
    scores = f1_by_class(rows)
    return scores[~np.isnan(scores)].mean()


def f1_rows(wanted: Iterable[Collection[object]], found: Iterable[Collection[object]]) -> np.ndarray:
    """Return a row for each text, whose `ratio` is the micro-averaged F1."""
    return np.array([(2 * len(set(a) & set(b)), len(a) + len(b)) for a, b in zip(wanted, found, strict=True)])


def f1_of_sets(
    name: str,
    title: str,
    wanted: Sequence[Collection[_Find]],
    found: Sequence[Collection[_Find]],
    doubt: float | None = None,
) -> Metric:
    """Return the micro-averaged F1, in which finding nothing scores 0 however rare the things are."""
    shuffled = [found[index] for index in np.random.default_rng(0).permutation(len(found))]
    chance = ratio(f1_rows(wanted, shuffled))
    count = sum(map(len, wanted))
    return Metric(name, title, f1_rows(wanted, found), ratio, count, chance=chance, doubt=doubt)


def recalls(
    wanted: Iterable[Collection[_Find]],
    found: Iterable[Collection[_Find]],
    class_of: Callable[[_Find], str],
    credit: float = 0,
) -> list[Metric]:
    """Return the recall of each class that is `wanted`. Any other find counts as `credit` of a hit."""
    hits = defaultdict(list)
    extras = Counter[str]()
    for right, answer in zip(wanted, found, strict=True):
        extras.update(class_of(find) for find in answer if find not in right)
        for find in sorted(right):
            hits[class_of(find)].append(find in answer)
    metrics = []
    for name, rows in hits.items():
        credited = np.add(rows, credit * extras[name] / len(rows))
        metrics.append(Metric(f"recall_{name}", f"Recall of {name}", credited, is_of_class=True))
    return metrics


def kept_share(before: np.ndarray, after: np.ndarray) -> float:
    """Return the share of the ten highest scores that stay so. Of a short list, its better half counts."""
    depth = np.clip(len(before) // 2, 1, DEPTH)
    wanted, found = np.argsort([-before, -after], kind="stable")[:, :depth]
    return np.isin(wanted, found).mean()


def rank_correlation(rows: np.ndarray) -> float:
    """Return Spearman's correlation of two columns, or 0 if one is constant."""
    return spearmanr(*rows.T).statistic if np.ptp(rows, 0).all() else 0.0


def spearman(wanted: ArrayLike, found: ArrayLike) -> Metric:
    """Return Spearman's correlation between labels and scores."""
    return Metric("spearman", "Spearman's correlation", np.stack([wanted, found], 1), rank_correlation)


def ndcg(gains: np.ndarray, scores: np.ndarray) -> float:
    """Return the nDCG@10 of one query's passages."""
    from sklearn.metrics import ndcg_score

    return ndcg_score(gains[None], scores[None], k=DEPTH) if len(gains) > 1 else 1.0


def ranks_of_relevant(gains: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the ranks of the passages that have a gain. They count from 1, and a tie gets its worst one."""
    return rankdata(-scores, "max")[gains > 0]


def labels_of(examples: list[EncodedExample]) -> np.ndarray:
    """Return the label of each example, if that is a class or a score."""
    return np.array([example.label for example in examples])


def indices_by_query(examples: list[EncodedExample]) -> list[list[int]]:
    """Return for each distinct first text the indices of its examples."""
    indices = defaultdict(list)
    for index, example in enumerate(examples):
        indices[example.texts[0]].append(index)
    return list(indices.values())
