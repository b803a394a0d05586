"""The kinds of label that a text may have, each with its loss, its metrics and its predictions."""

import json

import numpy as np
import paddle
from paddle.nn import functional
from paddlenlp.trainer import EvalPrediction
from scipy.stats import pearsonr

from ..errors import parse_choice
from ..runtime.outputs import IGNORED_LABEL
from ..tasks.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from ..tasks.metrics import f1_by_class, f1_rows, macro_f1, rank_correlation, ratio
from ..tasks.tag import entity_spans, in_iobes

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

    def target(self, label: tuple[int, ...]) -> object:
        """Return an example's label as the loss takes it."""
        return label

    def in_words(self, logits: np.ndarray) -> str:
        """Return the prediction for one text."""
        return self.labels[logits.argmax()]

    def metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        """Score an evaluation. This is a Trainer's `compute_metrics`."""
        values = self._measure(prediction.label_ids, prediction.predictions.astype("float32"))
        return dict(zip(self.metric_names, map(float, values), strict=True))

    def metric_named(self, name: str) -> str:
        """Return the metric that `metric_for_best_model` means, or raise if there is none."""
        name = name.removeprefix("eval_")
        name = _OTHER_SPELLINGS.get(name, name)
        return parse_choice(["loss", *self.metric_names], "metric_for_best_model", name)

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        from sklearn.metrics import matthews_corrcoef

        rows = np.column_stack([labels, logits.argmax(-1)])
        # With two classes, GLUE reports the F1 of the second.
        f1 = np.nan_to_num(f1_by_class(rows)[1]) if len(self.labels) == 2 else macro_f1(rows)
        return [np.equal(*rows.T).mean(), f1, matthews_corrcoef(*rows.T)]


class _MultiLabel(Problem):
    metric_names = ("f1", "accuracy")

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return functional.binary_cross_entropy_with_logits(logits.astype("float32"), labels.astype("float32"))

    def target(self, label: tuple[int, ...]) -> object:
        return [float(index in label) for index in range(len(self.labels))]

    def in_words(self, logits: np.ndarray) -> str:
        return json.dumps([self.labels[index] for index in np.flatnonzero(logits > 0)], ensure_ascii=False)

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        rows = f1_rows(map(np.flatnonzero, labels), map(np.flatnonzero, logits > 0))
        return [ratio(rows), np.equal(*rows.T).mean()]


class _Regression(Problem):
    metric_names: tuple[str, ...] = ("pearson", "spearman", "mse")
    loss = staticmethod(functional.mse_loss)

    def forward(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return self.loss(logits.astype("float32").flatten(), labels.astype("float32").flatten())

    def in_words(self, logits: np.ndarray) -> str:
        return f"{logits.item():.4f}"

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        rows = np.column_stack([labels, logits])
        pearson = pearsonr(*rows.T).statistic if np.ptp(rows, 0).all() else 0
        return [pearson, rank_correlation(rows), np.square(np.diff(rows)).mean()]


class Relevance(_Regression):
    """A reranker's one logit, whose sigmoid is the chance that the label is 1."""

    metric_names = ("auc", "spearman")
    loss = staticmethod(functional.binary_cross_entropy_with_logits)

    def _measure(self, labels: np.ndarray, logits: np.ndarray) -> list[float]:
        from sklearn.metrics import roc_auc_score

        rows = np.column_stack([labels, logits])
        auc = roc_auc_score(*rows.T) if np.ptp(labels) else 0.5
        return [auc, rank_correlation(rows)]


PROBLEMS = {SINGLE_LABEL: Problem, MULTI_LABEL: _MultiLabel, REGRESSION: _Regression}


def entity_f1(tags: list[str], prediction: EvalPrediction) -> float:
    """Score a tagger by its entities, as `compare` does, in any scheme of tags.

    Args:
        tags: The name of each label id.
        prediction: What a Trainer gives to `compute_metrics`. Tokens with the label -100 do not count.

    Returns:
        The F1 over all entities, from 0 to 1.
    """
    tags = in_iobes(tags)
    wanted = []
    found = []
    for labels, logits in zip(prediction.label_ids, prediction.predictions, strict=True):
        scored = labels != IGNORED_LABEL
        wanted.append(entity_spans(tags, labels[scored]))
        found.append(entity_spans(tags, logits[scored].argmax(-1)))
    return float(ratio(f1_rows(wanted, found)))
