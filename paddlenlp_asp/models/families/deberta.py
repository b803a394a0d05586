"""DeBERTa-v2, and DeBERTa-v3, which is the same model trained another way."""

from typing import Any

from paddlenlp.transformers import DebertaV2Config, PretrainedConfig

from .base import SIZES, cannot_compute, same
from .encoder import Encoder, task_classes


class Deberta(Encoder):
    title, hf_type, config_class, prefix = "DeBERTa-v2 and v3", "deberta-v2", DebertaV2Config, "deberta"
    classes = task_classes("DebertaV2")
    settings = same(*SIZES, "max_position_embeddings", "hidden_act", "layer_norm_eps", "pooler_dropout")
    settings |= same("hidden_dropout_prob", "attention_probs_dropout_prob", "pos_att_type")
    settings |= same("relative_attention", "max_relative_positions", "position_biased_input")
    names, head_names = same(), {}
    same_layout = r"(embeddings|conv)\.weight$"
    hf_defaults = {}
    hf_only = {"type_vocab_size": 0, "pooler_hidden_act": "gelu"}
    paddle_only = {"type_vocab_size": 0}
    activations = ("gelu",)
    # The predictor's default passes for oneDNN crash on its relative positions.
    runs_in_paddle_inference = False

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        config = super().import_config(hf_config)
        # PaddleNLP's convolution always uses GELU.
        if config.get("conv_kernel_size") and (activation := config.get("conv_act", "tanh")) != "gelu":
            raise cannot_compute("PaddleNLP's DeBERTa-v2 model", "conv_act", activation)
        return {"pooler_hidden_size": config.get("hidden_size")} | config | {"output_hidden_states": False}

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        conv = {"conv_act": "gelu"} if getattr(config, "conv_kernel_size", 0) else {}
        return super().export_config(config, kind) | conv
