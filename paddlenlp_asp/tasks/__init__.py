"""What a model is for. Calibration, distillation, `compare` and INT8 all ask its task, so they agree."""

from typing import Any

from ..metadata import config_of
from ..models.config import is_backbone, is_causal
from .base import Task
from .embed import Embed
from .fill_mask import FillMask
from .generate import Generate
from .score import Score


def task_of(model: Any, tokenizer: Any = None) -> Task:
    """Return the task of a model. One that classifies, tags or answers has the plain `Task`."""
    kind, config = type(model).__name__, config_of(model)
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
        return Score(model, tokenizer)
    return Task(model, tokenizer)
