"""A model that gives a score, as a reranker does for a query and a passage."""

from itertools import starmap

import numpy as np
from scipy.special import softmax

from .base import Outputs, Task, Tokens, Values
from .labels import RowError, number_in
from .metrics import Example, Metric, by_query, indices_by_text, ndcg, ranks_of_relevant, spearman

SCORE_HEADINGS = ("score", "relevance", "similarity")
# Scores are stretched to this standard deviation, which is about that of a reranker's logits.
_SPREAD = 4
_TOP = 3


class Score(Task):
    measure = "squared_error"
    wants_pairs = True
    has_noisy_output = True
    label_headings = SCORE_HEADINGS
    ranks_by_query = True

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        return {"pairs": np.stack([tokens.without_padding(side[0]).ravel() for side in (dense, pruned)], 1)}

    def scores(self, values: Values) -> dict[str, float]:
        dense, pruned = values["pairs"].T.astype(float)
        scores = {"squared_error": float(np.square(dense - pruned).mean())}
        if dense.std() and pruned.std():
            scores["correlation"] = float(np.corrcoef(dense, pruned)[0, 1])
        return scores

    def read_label(self, label: str) -> float:
        if self.config.num_labels != 1:
            raise RowError(f"has one label, but the model gives {self.config.num_labels} scores.")
        return number_in(label)

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        # A discriminator has a score for each token.
        return tokens.by_text(outputs[0].unsqueeze(-1) if "Discriminator" in self._kind else outputs[0])

    def metrics(
        self, examples: list[Example], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        wanted, found = np.concatenate(dense), np.concatenate(own)
        queries = _queries(examples) if len(found) == len(examples) else []
        if examples[0].label is None:
            title = "Spearman's correlation with the dense model"
            return [
                *_kept_rankings(queries, wanted, found),
                spearman("spearman_with_dense", title, wanted, found),
            ]
        labels = np.array([example.label for example in examples])
        return [
            *_rankings(queries, labels, found),
            spearman("spearman", "Spearman's correlation", labels, found),
        ]

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        return float(abs(dense - own).max())

    def show(self, dense: np.ndarray, own: np.ndarray) -> tuple[str, str]:
        at = abs(dense - own).argmax()
        return f"{dense[at]:.3g}", f"{own[at]:.3g}"


def _queries(examples: list[Example]) -> list[list[int]]:
    """Return the indices of each query's passages, or nothing if most queries have only one."""
    groups = indices_by_text(example.texts[0] for example in examples).values()
    queries = [group for group in groups if len({examples[at].texts for at in group}) > 1]
    return queries if 2 * sum(map(len, queries)) > len(examples) else []


def _rankings(queries: list[list[int]], labels: np.ndarray, found: np.ndarray) -> list[Metric]:
    gains = labels.clip(min=0)
    judged = [(gains[query], found[query]) for query in queries if gains[query].any()]
    if not judged:
        return []
    return [
        by_query("ndcg_at_10", "nDCG@10", list(starmap(ndcg, judged))),
        by_query("mrr", "MRR", [1 / ranks_of_relevant(*query).min() for query in judged]),
    ]


def _kept_rankings(queries: list[list[int]], dense: np.ndarray, found: np.ndarray) -> list[Metric]:
    """A passage's gain is its chance of being the best, by the dense model. So a near-tie costs little."""
    if not queries:
        return []
    logits = _SPREAD * dense / (dense.std() or 1)
    kept = [ndcg(softmax(logits[query]), found[query]) for query in queries]
    tops = [[np.argsort(-scores[query])[:_TOP].tolist() for scores in (dense, found)] for query in queries]
    return [
        by_query("ndcg_against_dense", "nDCG@10 against the dense model", kept),
        Metric(
            "top3_unchanged",
            "Queries with the same first three",
            np.array([a == b for a, b in tops]),
            count=len(tops),
        ),
    ]
