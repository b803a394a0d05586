"""The scores of a search by embeddings. An example's answer is the vector of its text, or those of a pair."""

import numpy as np

from ..errors import ASPError
from .metrics import (
    DEPTH,
    RANKING_DOUBT,
    EncodedExample,
    Metric,
    by_query,
    indices_by_query,
    kept_share,
    labels_of,
    ndcg,
    ranks_of_relevant,
    spearman,
)


def search_metrics(examples: list[EncodedExample], answers: list[np.ndarray]) -> list[Metric]:
    """Score a search by the labels, in which each query searches the passages of all pairs.

    Labels of more than two values, on pairs that mostly have a query of their own, are graded similarities.
    """
    labels = labels_of(examples)
    queries = indices_by_query(examples)
    if len(set(labels)) > 2 and len(queries) > len(examples) / 2:
        similarities = [query @ passage for query, passage in answers]
        return [spearman(labels, similarities)]
    passages, places = _corpus(examples, answers)
    rows = []
    for pairs in queries:
        scores = passages @ answers[pairs[0]][0]
        gains = np.zeros(len(passages))
        gains[places[pairs]] = labels[pairs].clip(min=0)
        if gains.any():
            rows.append((ndcg(gains, scores), np.mean(ranks_of_relevant(gains, scores) <= DEPTH)))
    if not rows:
        raise ASPError("No pair has a label above 0, so no query has a passage to find.")
    of_ndcg, of_recall = np.array(rows).T
    return [by_query("ndcg_at_10", "nDCG@10", of_ndcg), Metric("recall_at_10", "Recall@10", of_recall)]


def neighbour_metrics(
    examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
) -> list[Metric]:
    """Score how many nearest neighbours stay. Each text searches the others, and each query the passages."""
    dense_passages, places = _corpus(examples, dense)
    own_passages = _corpus(examples, own)[0]
    shares = []
    for at, *_ in indices_by_query(examples):
        before = dense_passages @ dense[at][0]
        after = own_passages @ own[at][0]
        if len(examples[at].texts) == 1:
            # A text is not its own neighbour.
            before[places[at]] = after[places[at]] = -np.inf
        shares.append(kept_share(before, after))
    return [by_query("neighbour_overlap", "Nearest neighbours that stay", shares, doubt=RANKING_DOUBT)]


def _corpus(examples: list[EncodedExample], answers: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the vector of each distinct passage, and the index among them of each example's own."""
    texts = np.array([example.texts[-1] for example in examples], object)
    _, firsts, places = np.unique(texts, return_index=True, return_inverse=True)
    return np.array([answers[at][-1] for at in firsts]), places
