"""A model that gives a score, as a reranker does for a query and a passage."""

from itertools import starmap

import numpy as np

from ..texts import Pairing
from .base import Outputs, Task, Tokens, Values
from .labels import RowError, number_in
from .metrics import (
    RANKING_DOUBT,
    EncodedExample,
    Metric,
    by_query,
    indices_by_text,
    kept_share,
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
    measure = "squared_error"
    pairing = Pairing.PAIR
    has_noisy_output = True
    label_headings = SCORE_HEADINGS
    ranks_by_query = True
    change_tolerance = 10

    @property
    def score_count(self) -> int:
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
        query = ids[: np.argmax(ids == getattr(self.tokenizer, "sep_token_id", None)) or None]
        return EncodedExample((query.tobytes().hex(), ids.tobytes().hex()), [sample], labels.item())

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        scores = self.output(outputs, tokens)[0]
        # A discriminator has a score for each token.
        return tokens.by_text(scores.unsqueeze(-1) if "Discriminator" in self._kind else scores)

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        wanted, found = np.concatenate(dense), np.concatenate(own)
        queries = _queries(examples) if len(found) == len(examples) else []
        if examples[0].label is None:
            return [_kept_rankings(queries, wanted, found) if queries else _kept_order(wanted, found)]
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
        values, real, ids = outputs[0], tokens.weights_of(outputs[0]), self.modules.logit_score
        if not ids:
            return [self.modules.vectors(values.astype("float32"), tokens.ids, real)]
        scores = values[:, :, ids["true_token_id"]].astype("float32")
        if ids.get("false_token_id") is not None:
            scores = scores - values[:, :, ids["false_token_id"]].astype("float32")
        return [pooled("lasttoken", scores.unsqueeze(-1), real)]


def _queries(examples: list[EncodedExample]) -> list[list[int]]:
    """Return the indices of each query's passages, or nothing if most queries have only one."""
    groups = indices_by_text(example.texts[0] for example in examples).values()
    queries = [group for group in groups if len({examples[at].texts for at in group}) > 1]
    return queries if 2 * sum(map(len, queries)) > len(examples) else []


def _rankings(queries: list[list[int]], labels: np.ndarray, found: np.ndarray) -> list[Metric]:
    gains = labels.clip(min=0)
    judged = [(gains[query], found[query]) for query in queries if gains[query].any()]
    if not judged:
        return []
    # Ties get the mean of all their orders.
    chance = np.mean([ndcg(gains, 0 * scores) for gains, scores in judged])
    return [
        by_query("ndcg_at_10", "nDCG@10", list(starmap(ndcg, judged)), chance=chance),
        by_query("mrr", "MRR", [1 / ranks_of_relevant(*query).min() for query in judged]),
    ]


def _kept_rankings(queries: list[list[int]], dense: np.ndarray, found: np.ndarray) -> Metric:
    kept = [kept_share(dense[query], found[query]) for query in queries]
    return by_query("top_overlap", "Best passages that stay", kept, doubt=RANKING_DOUBT)


def _kept_order(dense: np.ndarray, found: np.ndarray) -> Metric:
    """Compare each score with a few random others."""
    others = np.random.default_rng(0).integers(len(dense), size=(_PARTNERS, len(dense)))
    stays = (dense > dense[others]) == (found > found[others])
    return Metric("order_agreement", "Pairs that keep their order", stays.mean(0), doubt=_ORDER_DOUBT)
