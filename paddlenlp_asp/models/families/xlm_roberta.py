"""XLM-RoBERTa, whose weights have the same names in both libraries."""

from paddlenlp.transformers import XLMRobertaConfig

from .base import same
from .encoder import task_classes
from .roberta import Roberta


class XLMRoberta(Roberta):
    title, hf_type, config_class = "XLM-RoBERTa", "xlm-roberta", XLMRobertaConfig
    classes = task_classes("XLMRoberta", "ForMultipleChoice", "ForMaskedLM")
    names, head_names = same(), {}
    same_layout = r"embeddings\.weight$"
    paddle_only = {"pooler_act": "tanh", **Roberta.hf_only}
