"""What a model is for. Calibration, distillation, `compare` and INT8 all ask its task, so they agree."""

from paddle import nn
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..metadata import config_of
from ..models.config import is_backbone, is_causal
from .answer import Answer
from .base import Task
from .classify import Classify, MultiLabel
from .embed import Embed
from .fill_mask import FillMask
from .generate import Generate
from .labels import MULTI_LABEL, REGRESSION
from .modules import Modules
from .score import ScoreByModules, ScoreText
from .tag import Tag


def task_of(model: nn.Layer, tokenizer: PretrainedTokenizerBase | None = None) -> Task:
    """Return the task of a model, by its modules of sentence-transformers or the name of its class."""
    modules = Modules(model, tokenizer)
    return _task_class(model, modules)(model, tokenizer, modules)


def _task_class(model: nn.Layer, modules: Modules) -> type[Task]:
    if modules.logit_score:
        return ScoreByModules
    if is_backbone(model):
        return ScoreByModules if modules.is_reranker else Embed
    if is_causal(model):
        return Generate
    name = type(model).__name__
    if name.endswith(("MaskedLM", "Pretraining", "Generator")):
        return FillMask
    if name.endswith(("MultipleChoice", "Discriminator")):
        return ScoreText
    config = config_of(model)
    problem = getattr(config, "problem_type", None)
    if "Classification" in name and config and (config.num_labels == 1 or problem == REGRESSION):
        return ScoreText
    if name.endswith("SequenceClassification"):
        return MultiLabel if problem == MULTI_LABEL else Classify
    if name.endswith("TokenClassification"):
        return Tag
    if name.endswith("QuestionAnswering"):
        return Answer
    return Task
