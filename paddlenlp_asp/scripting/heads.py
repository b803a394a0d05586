"""Keeping a trained classification head, whose outputs have an order that a table's labels must follow."""

from contextlib import suppress

from paddlenlp.transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PretrainedConfig,
    PretrainedModel,
)
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..data.labels import LabelledData
from ..errors import ASPError, tell_once
from ..models.config import load_config
from ..models.pretrained import load_pretrained
from ..models.source import find_folder
from ..storage.weights import open_weights
from ..tasks.labels import REGRESSION, SINGLE_LABEL

_Loaded = tuple[PretrainedModel, PretrainedTokenizerBase, LabelledData]
_OTHER_HEADS = ("TokenClassification", "QuestionAnswering", "MultipleChoice")
_NEW_HEAD = "To replace the head with a random one, pass --new_head true."


def load_classifier(
    name: str, data: LabelledData, new_head: bool = False, checkpoint: str | None = None
) -> _Loaded:
    """Load a sentence classifier for `data`. A trained head is kept, with its labels in their order.

    Args:
        name: A model's folder or hub name.
        data: The examples that it will learn from.
        new_head: Whether to replace a trained head with a random one.
        checkpoint: The checkpoint that will be resumed, if any. It brings a head of its own.

    Returns:
        The model, its tokenizer, and `data` with the label ids of the model's head.
    """
    if checkpoint:
        # If the labels are not the checkpoint's, `check_same_model` says so.
        with suppress(ASPError):
            data = _for_head(data, load_config(checkpoint), checkpoint)
    elif not new_head:
        config = _config_of_trained_head(name)
        if config:
            data = _for_head(data, config, name)
    return _load(name, AutoModelForSequenceClassification, data, new_head, problem_type=data.problem_type)


def load_tagger(name: str, data: LabelledData, checkpoint: str | None = None) -> _Loaded:
    """Load a tagger for `data`. A trained head is kept if it has all the tags, and replaced if it does not.

    Args:
        name: A model's folder or hub name.
        data: The sentences that it will learn from.
        checkpoint: The checkpoint that will be resumed, if any. It brings a head of its own.

    Returns:
        The model, its tokenizer, and `data` with the tag ids of the model's head.
    """
    config = load_config(checkpoint or name)
    new_head = False
    if "TokenClassification" in str(config.architectures):
        try:
            data = data.for_head(config)
        except ASPError:
            tell_once(f"The head of {checkpoint or name} lacks some of the tags, so it is replaced.")
            new_head = True
    if all(tag.removeprefix("LABEL_").isdecimal() for tag in data.labels):
        raise ASPError(
            "The tags are numbers, and nothing says which is O. Give their names, or a Parquet file that "
            "`datasets` has saved."
        )
    return _load(name, AutoModelForTokenClassification, data, new_head)


def _load(name: str, model_class: type, data: LabelledData, new_head: bool, **config: str) -> _Loaded:
    model, tokenizer = load_pretrained(
        name,
        model_class,
        id2label=dict(enumerate(data.labels)),
        label2id={label: index for index, label in enumerate(data.labels)},
        **config,
    )
    if new_head:
        _reset_head(model)
    return model, tokenizer, data


def is_classifier(config: PretrainedConfig) -> bool:
    """Return whether a config is that of a model with a head for sentences."""
    return "SequenceClassification" in str(config.architectures)


def problem_type_of(config: PretrainedConfig) -> str:
    """Return the kind of label that a classifier's head is for."""
    if config.num_labels == 1:
        return REGRESSION
    return config.problem_type or SINGLE_LABEL


def _config_of_trained_head(name: str) -> PretrainedConfig | None:
    """Return a model's config if it has a head for sentences, and raise if it has another head."""
    config = load_config(name)
    if config.architectures:
        for kind in config.architectures:
            if kind.endswith(_OTHER_HEADS):
                raise ASPError(f"{name} is a {kind}, and its head classifies no sentences. {_NEW_HEAD}")
        return config if is_classifier(config) else None
    # Then only the weights show whether there is a head, and its size.
    folder = find_folder(name)
    shape = open_weights(folder).shapes.get("classifier.bias") if folder else None
    if not shape:
        return None
    # The config keeps its names if it has as many.
    config.num_labels = shape[0]
    return config


def _for_head(data: LabelledData, config: PretrainedConfig, name: str) -> LabelledData:
    problem_type = problem_type_of(config)
    if problem_type != data.problem_type or (problem_type == REGRESSION and config.num_labels > 1):
        raise ASPError(
            f"The trained head of {name} is for {problem_type} with num_labels {config.num_labels}, "
            f"which does not fit the labels. {_NEW_HEAD}"
        )
    try:
        return data.for_head(config)
    except ASPError as error:
        raise ASPError(f"{error} {_NEW_HEAD}") from None


def _reset_head(model: PretrainedModel) -> None:
    """Give random values to the weights that a task model adds to its backbone."""
    backbone = set(model.base_model.parameters())
    for weight in model.parameters():
        if weight not in backbone:
            spread = model.config.initializer_range if weight.ndim > 1 else 0
            weight.set_value(weight.detach().clone().normal_() * spread)
