"""Qwen2 and Qwen3, which have Llama's names and settings."""

from typing import Any

from paddlenlp.transformers import PretrainedConfig, Qwen2Config

from ..qwen3 import Qwen3Config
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


class Qwen3(Qwen2):
    title, hf_type, config_class = "Qwen3", "qwen3", Qwen3Config
    classes = same("Qwen3Model", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification")
    hf_only = Qwen2.hf_only | {"attention_bias": False}
    hf_defaults = {"head_dim": 128}
