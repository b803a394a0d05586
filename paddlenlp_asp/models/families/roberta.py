"""RoBERTa and XLM-RoBERTa."""

from paddlenlp.transformers import RobertaConfig, XLMRobertaConfig

from .base import same
from .encoder import Encoder, task_classes


class Roberta(Encoder):
    title, hf_type, config_class, prefix = "RoBERTa", "roberta", RobertaConfig, "roberta"
    classes = task_classes("Roberta", "ForMultipleChoice", "ForMaskedLM")
    lm_head, lm_bias = "lm_head.decoder.weight", "lm_head.bias"
    hf_defaults = Encoder.hf_defaults | {"pad_token_id": 1}


class XLMRoberta(Roberta):
    title, hf_type, config_class = "XLM-RoBERTa", "xlm-roberta", XLMRobertaConfig
    classes = task_classes("XLMRoberta", "ForMultipleChoice", "ForMaskedLM")
    names, head_names = same(), {}
    same_layout = r"embeddings\.weight$"
    paddle_only = {"pooler_act": "tanh", **Roberta.hf_only}
