"""Qwen2, which has Llama's names and settings."""

from typing import Any

from paddlenlp.transformers import PretrainedConfig, Qwen2Config

from .base import same
from .llama import Llama


class Qwen2(Llama):
    title, hf_type, config_class = "Qwen2", "qwen2", Qwen2Config
    classes = same("Qwen2Model", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification")
    settings = Llama.settings | same("hidden_act")
    hf_only = {"use_sliding_window": False}
    paddle_only = {}
    rope_scalings = ()

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        layer_types = ["full_attention"] * config.num_hidden_layers
        return super().export_config(config, kind) | {"layer_types": layer_types}
