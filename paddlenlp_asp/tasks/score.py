"""A model that gives a score, as a reranker does for a query and a passage."""

import numpy as np

from ..texts import Pairing
from .base import Outputs, Task, Tokens, Values
from .labels import RowError, number_in
from .metrics import (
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
from .modules import pooled

SCORE_HEADINGS = ("score", "relevance", "similarity")
# With Gaussian noise, a correlation loses half the square of π times the share of pairs that swap.
_ORDER_DOUBT = 2 / np.pi**2
_PARTNERS = 16


class ScoreText(Task):
    """An answer is the score of a text or a pair."""

    measure = "squared_error"
    pairing = Pairing.PAIR
    label_headings = SCORE_HEADINGS
    ranks_by_query = True
    change_tolerance = 10

    @property
    def score_count(self) -> int:
        """How many scores the model gives for one input."""
        return self.config.num_labels

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        scores = [tokens.without_padding(self.output(side, tokens)[0]).ravel() for side in (dense, pruned)]
        return {"pairs": np.stack(scores, 1)}

    def scores(self, values: Values) -> dict[str, float]:
        dense, pruned = values["pairs"].T.astype(float)
        scores = {"squared_error": float(np.square(dense - pruned).mean())}
        if dense.std() and pruned.std():
            scores["correlation"] = float(np.corrcoef(dense, pruned)[0, 1])
        return scores

    def read_label(self, label: str) -> float:
        if self.score_count != 1:
            raise RowError(f"has one label, but the model gives {self.score_count} scores.")
        return number_in(label)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample | None:
        if labels.size > 1 or "Classification" not in self._kind:
            return None
        ids = sample["input_ids"]
        # The ids stand in for the texts. Those before the first separator are the query.
        end = np.argmax(ids == getattr(self.tokenizer, "sep_token_id", None))
        query = ids[:end] if end else ids
        return EncodedExample((query.tobytes().hex(), ids.tobytes().hex()), [sample], labels.item())

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        scores = self.output(outputs, tokens)[0]
        if "Discriminator" in self._kind:
            # It has a score for each token.
            scores = scores.unsqueeze(-1)
        return tokens.by_text(scores)

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        scores = np.concatenate(own)
        queries = _queries(examples, len(scores))
        if examples[0].label is not None:
            labels = labels_of(examples)
            return [*_ranking_metrics(queries, labels, scores), spearman(labels, scores)]
        dense_scores = np.concatenate(dense)
        if queries:
            overlaps = [kept_share(dense_scores[query], scores[query]) for query in queries]
            return [by_query("top_overlap", "Best passages that stay", overlaps, doubt=RANKING_DOUBT)]
        return [_order_agreement(dense_scores, scores)]

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        return abs(dense - own).max()

    def show(self, dense: np.ndarray, own: np.ndarray) -> tuple[str, str]:
        worst = abs(dense - own).argmax()
        return f"{dense[worst]:.3g}", f"{own[worst]:.3g}"


class ScoreByModules(ScoreText):
    """A reranker whose score comes from modules of sentence-transformers, and not from a head of its own."""

    reads_sentences = True
    score_count = 1

    def obstacle(self) -> str:
        sizes = [module.weight.shape[1] for module in self.modules.after_pooling if hasattr(module, "weight")]
        if self.modules.logit_score or sizes[-1:] == [1]:
            return super().obstacle()
        return "the modules of this CrossEncoder do not give one score for a pair."

    def output(self, outputs: Outputs, tokens: Tokens) -> Outputs:
        values = outputs[0]
        real = tokens.weights_of(values)
        ids = self.modules.logit_score
        if not ids:
            return [self.modules.vectors(values.astype("float32"), tokens.ids, real)]
        scores = values[:, :, ids["true_token_id"]].astype("float32")
        if ids.get("false_token_id") is not None:
            scores = scores - values[:, :, ids["false_token_id"]].astype("float32")
        return [pooled("lasttoken", scores.unsqueeze(-1), real)]


def _queries(examples: list[EncodedExample], score_count: int) -> list[list[int]]:
    """Return the indices of each query's passages, or nothing unless the examples are such a ranking."""
    groups = indices_by_query(examples)
    queries = [group for group in groups if len({examples[index].texts for index in group}) > 1]
    # Each passage has one score, and most share their query with another.
    is_ranking = score_count == len(examples) < 2 * sum(map(len, queries))
    return queries if is_ranking else []


def _ranking_metrics(queries: list[list[int]], labels: np.ndarray, scores: np.ndarray) -> list[Metric]:
    """Return nDCG@10 and MRR, over the queries that have a relevant passage."""
    rows = []
    for query in queries:
        gains = labels[query].clip(min=0)
        if gains.any():
            # Ties get the mean of all their orders.
            chance = ndcg(gains, 0 * gains)
            rows.append((ndcg(gains, scores[query]), chance, ranks_of_relevant(gains, scores[query]).min()))
    if not rows:
        return []
    ndcgs, chances, best_ranks = np.transpose(rows)
    return [
        by_query("ndcg_at_10", "nDCG@10", ndcgs, chance=chances.mean()),
        by_query("mrr", "MRR", 1 / best_ranks),
    ]


def _order_agreement(dense: np.ndarray, own: np.ndarray) -> Metric:
    """Return how often a score stays above or below a few random others."""
    others = np.random.default_rng(0).integers(len(dense), size=(_PARTNERS, len(dense)))
    stays = (dense > dense[others]) == (own > own[others])
    return Metric("order_agreement", "Pairs that keep their order", stays.mean(0), doubt=_ORDER_DOUBT)
