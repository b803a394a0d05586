"""What a model is for. Calibration, distillation, `compare` and INT8 all ask its task, so they agree."""

from typing import Any

from ..metadata import config_of
from ..models.config import is_backbone, is_causal
from .answer import Answer
from .base import Task
from .classify import Classify, MultiLabel
from .embed import Embed
from .fill_mask import FillMask
from .generate import Generate
from .modules import Modules
from .score import ScoreByModules, ScoreText
from .tag import Tag


def task_of(model: Any, tokenizer: Any = None) -> Task:
    """Return the task of a model, by its modules of sentence-transformers or the name of its class."""
    kind, config = type(model).__name__, config_of(model)
    modules = Modules(model, tokenizer)
    if modules.logit_score or (modules.is_reranker and is_backbone(model)):
        return ScoreByModules(model, tokenizer)
    if is_backbone(model):
        return Embed(model, tokenizer)
    if is_causal(model):
        return Generate(model, tokenizer)
    if kind.endswith(("MaskedLM", "Pretraining", "Generator")):
        return FillMask(model, tokenizer)
    is_regression = (
        "Classification" in kind
        and config
        and (config.num_labels == 1 or config.problem_type == "regression")
    )
    if is_regression or kind.endswith(("MultipleChoice", "Discriminator")):
        return ScoreText(model, tokenizer)
    if kind.endswith("SequenceClassification"):
        is_multi = getattr(config, "problem_type", None) == "multi_label_classification"
        return (MultiLabel if is_multi else Classify)(model, tokenizer)
    if kind.endswith("TokenClassification"):
        return Tag(model, tokenizer)
    return (Answer if kind.endswith("QuestionAnswering") else Task)(model, tokenizer)
