"""The three kinds of label that a text may have, each with its loss, its metrics and its predictions."""

import json
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional
from scipy import stats
from sklearn import metrics

from ..errors import parse_choice

SINGLE_LABEL, MULTI_LABEL, REGRESSION = (
    "single_label_classification",
    "multi_label_classification",
    "regression",
)
_OTHER_SPELLINGS = {
    "spearmanr": "spearman",
    "matthews": "matthews_correlation",
    "mcc": "matthews_correlation",
}


class Problem(paddle.nn.Layer):
    """One class for each text. As a layer it is the loss, because some models compute none themselves."""

    metric_names: tuple[str, ...] = ("accuracy", "f1", "matthews_correlation")

    def __init__(self, labels: list[str]) -> None:
        super().__init__()
        self.labels = labels

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return functional.cross_entropy(logits.astype("float32"), labels)

    def target(self, label: Any) -> Any:
        """Return an example's label as the loss takes it."""
        return label

    def in_words(self, logits: np.ndarray) -> str:
        return self.labels[logits.argmax()]

    def metrics(self, prediction: Any) -> dict[str, float]:
        values = self._measure(prediction.label_ids, prediction.predictions.astype("float32"))
        return dict(zip(self.metric_names, map(float, values), strict=True))

    def metric_named(self, name: str) -> str:
        name = name.removeprefix("eval_")
        return parse_choice(
            ["loss", *self.metric_names], "metric_for_best_model", _OTHER_SPELLINGS.get(name, name)
        )

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        pair = labels, logits.argmax(-1)
        f1 = metrics.f1_score(*pair, average="binary" if len(self.labels) == 2 else "macro", zero_division=0)
        return [metrics.accuracy_score(*pair), f1, metrics.matthews_corrcoef(*pair)]


class _MultiLabel(Problem):
    metric_names = ("f1", "accuracy")

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return functional.binary_cross_entropy_with_logits(logits.astype("float32"), labels.astype("float32"))

    def target(self, label: Any) -> Any:
        return [float(index in label) for index in range(len(self.labels))]

    def in_words(self, logits: np.ndarray) -> str:
        return json.dumps([self.labels[index] for index in np.flatnonzero(logits > 0)], ensure_ascii=False)

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        pair = labels > 0, logits > 0
        return [metrics.f1_score(*pair, average="micro", zero_division=0), metrics.accuracy_score(*pair)]


class _Regression(Problem):
    metric_names: tuple[str, ...] = ("pearson", "spearman", "mse")

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return functional.mse_loss(logits.astype("float32").flatten(), labels.astype("float32").flatten())

    def in_words(self, logits: np.ndarray) -> str:
        return f"{logits.item():.4f}"

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        pair = labels.ravel(), logits.ravel()
        varies = all(map(np.ptp, pair))
        correlations = [stats.pearsonr(*pair)[0], stats.spearmanr(*pair)[0]] if varies else [0, 0]
        return [*correlations, metrics.mean_squared_error(*pair)]


class Relevance(_Regression):
    """A reranker's one logit, whose sigmoid is the chance that the label is 1."""

    metric_names = ("auc", "spearman")

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        pair = logits.astype("float32").flatten(), labels.astype("float32").flatten()
        return functional.binary_cross_entropy_with_logits(*pair)

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        auc = metrics.roc_auc_score(labels.ravel(), logits.ravel()) if np.ptp(labels) else 0.5
        return [auc, super()._measure(labels, logits)[1]]


PROBLEMS = {SINGLE_LABEL: Problem, MULTI_LABEL: _MultiLabel, REGRESSION: _Regression}
