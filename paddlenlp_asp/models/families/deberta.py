"""DeBERTa-v2, and DeBERTa-v3, which is the same model trained another way."""

from paddlenlp.transformers import DebertaV2Config, PretrainedConfig

from ...files import Json
from .base import same
from .encoder import BLOCK_SETTINGS, Encoder, task_classes


class Deberta(Encoder):
    """DeBERTa-v2, whose weights have the same names in both libraries."""

    title = "DeBERTa-v2 and v3"
    hf_type = "deberta-v2"
    prefix = "deberta"
    config_class = DebertaV2Config
    classes = task_classes("DebertaV2", without=("ForMultipleChoice", "ForMaskedLM"))
    settings = BLOCK_SETTINGS | same(
        "pooler_dropout",
        "pos_att_type",
        "relative_attention",
        "max_relative_positions",
        "position_biased_input",
    )
    names = {}
    head_names = {}
    same_layout = r"(embeddings|conv)\.weight$"
    hf_defaults = {}
    hf_only = {"type_vocab_size": 0, "pooler_hidden_act": "gelu"}
    paddle_only = {"type_vocab_size": 0}
    activations = ("gelu",)
    # The predictor's default passes for oneDNN crash on its relative positions.
    runs_in_paddle_inference = False

    def import_config(self, hf_config: Json) -> Json:
        config = super().import_config(hf_config)
        if config.get("conv_kernel_size"):
            # PaddleNLP's convolution always uses GELU.
            self.check_setting("PaddleNLP", "conv_act", config.get("conv_act", "tanh"), ["gelu"])
        return {"pooler_hidden_size": config.get("hidden_size")} | config | {"output_hidden_states": False}

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        settings = super().export_config(config, class_name)
        if getattr(config, "conv_kernel_size", 0):
            settings["conv_act"] = "gelu"
        return settings
