"""The scores that a task's users report. Each keeps a row for every text, so that it can be resampled."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata, spearmanr
from sklearn.metrics import ndcg_score

DEPTH = 10
"""How far down a ranking counts."""


@dataclass(frozen=True)
class Example:
    """A row of a user's text, with the model's inputs for it. `label` is None if the text has no labels."""

    texts: tuple[str, ...]
    samples: list[dict[str, np.ndarray]]
    label: Any = None


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    rows: np.ndarray
    """One row for each text or query."""
    of_rows: Callable[[np.ndarray], Any] = np.mean
    count: int | None = None
    """How many things could have gone wrong, such as entities. The default is the number of examples."""
    is_cost: bool = False
    """Whether lower is better."""


def by_query(name: str, title: str, values: Any) -> Metric:
    """One wrong order takes about a third off a query's score, so a query counts as three chances."""
    return Metric(name, title, np.array(values), count=3 * len(values))


def ratio(rows: np.ndarray) -> float:
    """Divide the sum of the first column by that of the second. With nothing to count, all is right."""
    part, whole = rows.sum(0)
    return part / whole if whole else 1.0


def f1_of_sets(name: str, title: str, wanted: Sequence[set[Any]], found: Sequence[set[Any]]) -> Metric:
    """Return the micro-averaged F1, in which finding nothing scores 0 however rare the things are."""
    rows = [(2 * len(a & b), len(a) + len(b)) for a, b in zip(wanted, found, strict=True)]
    return Metric(name, title, np.array(rows), ratio, count=sum(map(len, wanted)))


def spearman(name: str, title: str, wanted: Any, found: Any) -> Metric:
    def of_rows(rows: np.ndarray) -> float:
        return spearmanr(*rows.T).statistic if np.ptp(rows, 0).all() else 0.0

    return Metric(name, title, np.stack([wanted, found], 1), of_rows)


def ndcg(gains: np.ndarray, scores: np.ndarray) -> float:
    return ndcg_score(gains[None], scores[None], k=DEPTH) if len(gains) > 1 else 1.0


def ranks_of_relevant(gains: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Ranks count from 1, and a tie gets its worst one."""
    return rankdata(-scores, "max")[gains > 0]


def indices_by_text(texts: Iterable[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for at, text in enumerate(texts):
        indices[text].append(at)
    return indices
