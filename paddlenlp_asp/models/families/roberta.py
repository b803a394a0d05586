"""RoBERTa."""

from paddlenlp.transformers import RobertaConfig

from .encoder import Encoder, task_classes


class Roberta(Encoder):
    title, hf_type, config_class, prefix = "RoBERTa", "roberta", RobertaConfig, "roberta"
    classes = task_classes("Roberta", "ForMultipleChoice", "ForMaskedLM")
    lm_head, lm_bias = "lm_head.decoder.weight", "lm_head.bias"
    hf_defaults = Encoder.hf_defaults | {"pad_token_id": 1}
