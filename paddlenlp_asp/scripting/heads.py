"""Keeping a trained classification head, whose outputs have an order that a table's labels must follow."""

from dataclasses import replace
from typing import Any

from paddlenlp.transformers import AutoModelForSequenceClassification

from ..errors import ASPError, first_few
from ..models.config import load_config
from ..models.pretrained import load_pretrained
from ..models.source import find_folder
from ..storage.weights import open_weights
from ..tasks.labels import Classes, label_key
from .labelled_data import LabelledData
from .problems import REGRESSION, SINGLE_LABEL

_OTHER_HEADS = ("TokenClassification", "QuestionAnswering", "MultipleChoice")
_NEW_HEAD = "To replace the head with a random one, pass --new_head true."


def load_classifier(
    name: str, data: LabelledData, new_head: bool = False, checkpoint: str | None = None
) -> tuple[Any, Any, LabelledData]:
    """Return a sentence classifier for `data`, its tokenizer, and `data` with the label ids of its head.

    A trained head is kept, with its labels in their order, unless `new_head` is set. A `checkpoint` that
    will be resumed brings a head of its own.
    """
    if checkpoint:
        data = _in_order_of(load_config(checkpoint), data) or data
    elif not new_head:
        data = _for_head_of(load_config(name), data, name)
    model, tokenizer = load_pretrained(
        name,
        AutoModelForSequenceClassification,
        id2label=dict(enumerate(data.labels)),
        label2id={label: index for index, label in enumerate(data.labels)},
        problem_type=data.problem_type,
    )
    if new_head:
        _reset_head(model)
    return model, tokenizer, data


def _for_head_of(config: Any, data: LabelledData, model_name: str) -> LabelledData:
    if other := next((name for name in config.architectures or () if name.endswith(_OTHER_HEADS)), None):
        raise ASPError(f"{model_name} is a {other}, and its head classifies no sentences. {_NEW_HEAD}")
    if config.architectures:
        if not any("SequenceClassification" in name for name in config.architectures):
            return data
    elif not (outputs := _saved_outputs(model_name)):
        return data
    elif outputs != config.num_labels:
        config.num_labels = outputs
    if (own := problem_type_of(config)) != data.problem_type or (own == REGRESSION and config.num_labels > 1):
        kind = "one output" if config.num_labels == 1 else f"{config.num_labels} outputs for {own}"
        raise ASPError(
            f"The trained head of {model_name} has {kind}, which does not fit the labels. {_NEW_HEAD}"
        )
    if relabelled := _in_order_of(config, data):
        return relabelled
    raise ASPError(
        f"The trained head of {model_name} has the labels {first_few(Classes(config).names, 10)}, "
        f"but the data has {first_few(data.labels, 10)}. Use those names, or the ids from 0, in the data. "
        + _NEW_HEAD
    )


def _saved_outputs(model_name: str) -> int:
    """Return the size of the head among the saved weights, or 0 if they have none."""
    shapes = open_weights(folder).shapes if (folder := find_folder(model_name)) else {}
    return shapes.get("classifier.bias", (0,))[0]


def problem_type_of(config: Any) -> str:
    return REGRESSION if config.num_labels == 1 else config.problem_type or SINGLE_LABEL


def _in_order_of(config: Any, data: LabelledData) -> LabelledData | None:
    """Return `data` with the config's labels, which it gives by name or by id. None if it has others."""
    classes = Classes(config)
    if data.problem_type == REGRESSION:
        return replace(data, labels=classes.names) if config.num_labels == 1 else None
    if not all(label_key(label) in classes.ids for label in data.labels):
        return None
    return data.in_order(classes.names, list(map(classes.id_of, data.labels)))


def _reset_head(model: Any) -> None:
    """Give random values to the weights that a task model adds to its backbone."""
    backbone = set(map(id, model.base_model.parameters()))
    for weight in model.parameters():
        if id(weight) not in backbone:
            spread = model.config.initializer_range if weight.ndim > 1 else 0
            weight.set_value(weight.detach().clone().normal_() * spread)
