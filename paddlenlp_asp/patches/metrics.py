"""PaddleNLP's Trainer gives `compute_metrics` only the first column of labels, and UIE's needs both."""

from collections.abc import Callable

from paddlenlp.trainer.trainer_utils import EvalPrediction

from ..runtime.call_stack import callers_variable


def with_all_labels(
    compute_metrics: Callable[[EvalPrediction], object], prediction: EvalPrediction
) -> object:
    """Call `compute_metrics` with all columns, which only a variable of the evaluation loop still holds."""
    return compute_metrics(
        prediction._replace(label_ids=callers_variable("all_labels", prediction.label_ids))
    )
