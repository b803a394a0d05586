"""The scores that a task's users report. Each keeps a row for every text, so that it can be resampled."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import rankdata, spearmanr
from sklearn.metrics import ndcg_score

DEPTH = 10
"""How far down a ranking counts."""
RANKING_DOUBT = 1.0
# These three and the one above are fitted by benchmarks/label_free.py.
_NEAR_TIE, _DOUBT_FACTOR, _DOUBT_POWER = 0.6, 3, 1.3


@dataclass(frozen=True)
class EncodedExample:
    """A row of a user's text, with the model's inputs for it. `label` is None if the text has no labels."""

    texts: tuple[str, ...]
    samples: list[dict[str, np.ndarray]]
    label: Any = None
    scored: Any = field(default_factory=lambda: slice(None))
    """An index of the tokens that count, such as the first of each word, or a chat's answers."""


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    rows: np.ndarray
    """One row for each text or query."""
    of_rows: Callable[[np.ndarray], Any] = np.mean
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


def by_query(name: str, title: str, values: Any, **fields: Any) -> Metric:
    """One wrong order takes about a third off a query's score, so a query counts as three chances."""
    return Metric(name, title, np.array(values), count=3 * len(values), **fields)


def margins_in(logits: np.ndarray) -> np.ndarray:
    """Return by how much the highest value of each row is above the next."""
    return np.ptp(np.sort(logits)[:, -2:], 1)


def doubt_of(margins: Any) -> float:
    """Return a model's doubt, given by how much each of its answers has beaten the next best.

    A model with many near-ties is often wrong, so many of the answers that change were wrong before. A
    near-tie is judged by the model's own median margin, so its probabilities need not be calibrated.
    """
    if not len(margins):
        return 0.0
    near_ties = np.mean(np.less(margins, _NEAR_TIE * np.median(margins)))
    return float(_DOUBT_FACTOR * near_ties**_DOUBT_POWER)


def ratio(rows: np.ndarray) -> float:
    """Divide the sum of the first column by that of the second. With nothing to count, all is right."""
    part, whole = rows.sum(0)
    return part / whole if whole else 1.0


def f1_of_sets(name: str, title: str, wanted: Sequence[Any], found: Sequence[Any], **fields: Any) -> Metric:
    """Return the micro-averaged F1, in which finding nothing scores 0 however rare the things are."""

    def rows_for(answers: Sequence[Any]) -> np.ndarray:
        pairs = zip(wanted, answers, strict=True)
        return np.array([(2 * len(set(a) & set(b)), len(a) + len(b)) for a, b in pairs])

    chance = ratio(rows_for([found[at] for at in np.random.default_rng(0).permutation(len(found))]))
    return Metric(name, title, rows_for(found), ratio, sum(map(len, wanted)), chance=chance, **fields)


def recalls(
    wanted: Iterable[Any], found: Iterable[Any], class_of: Callable[[Any], str], credit: float = 0
) -> list[Metric]:
    """Return the recall of each class that is `wanted`. Each text has a collection of things with a class.

    A thing that is found but not wanted counts as `credit` of a hit.
    """
    hits, others = defaultdict(list), Counter[str]()
    for things, answer in zip(wanted, found, strict=True):
        others.update(class_of(thing) for thing in answer if thing not in things)
        for thing in sorted(things):
            hits[class_of(thing)].append(thing in answer)
    return [
        Metric(
            f"recall_{name}",
            f"Recall of {name}",
            np.add(rows, credit * others[name] / len(rows)),
            is_of_class=True,
        )
        for name, rows in hits.items()
    ]


def kept_share(before: np.ndarray, after: np.ndarray) -> float:
    """Return the share of the ten highest scores that stay so. Of a short list, its better half counts."""
    depth = np.clip(len(before) // 2, 1, DEPTH)
    wanted, found = (np.argsort(-scores, kind="stable")[:depth] for scores in (before, after))
    return np.isin(wanted, found).mean()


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
