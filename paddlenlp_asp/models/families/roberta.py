"""RoBERTa and XLM-RoBERTa."""

from paddlenlp.transformers import RobertaConfig, XLMRobertaConfig

from .encoder import Encoder, task_classes


class Roberta(Encoder):
    """RoBERTa, which has BERT's blocks."""

    title = "RoBERTa"
    hf_type = "roberta"
    prefix = "roberta"
    config_class = RobertaConfig
    classes = task_classes("Roberta")
    lm_head = "lm_head.decoder.weight"
    lm_bias = "lm_head.bias"
    hf_defaults = Encoder.hf_defaults | {"pad_token_id": 1}


class XLMRoberta(Roberta):
    """XLM-RoBERTa, whose weights have the same names in both libraries."""

    title = "XLM-RoBERTa"
    hf_type = "xlm-roberta"
    config_class = XLMRobertaConfig
    classes = task_classes("XLMRoberta")
    names = {}
    head_names = {}
    same_layout = r"embeddings\.weight$"
    paddle_only = {"pooler_act": "tanh", **Roberta.hf_only}
