"""Qwen2 and Qwen3, which have Llama's names and settings."""

from paddlenlp.transformers import PretrainedConfig, Qwen2Config

from ...files import Json
from ..qwen3 import Qwen3Config
from .base import same
from .llama import Llama


class Qwen2(Llama):
    """Qwen2, with full attention in every block."""

    title = "Qwen2"
    hf_type = "qwen2"
    config_class = Qwen2Config
    classes = same("Qwen2Model", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification")
    settings = Llama.settings | same("hidden_act")
    hf_only = {"use_sliding_window": False}
    paddle_only = {}
    rope_scalings = ()

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        layer_types = ["full_attention"] * config.num_hidden_layers
        return super().export_config(config, class_name) | {"layer_types": layer_types}


class Qwen3(Qwen2):
    """Qwen3, whose model classes are in this package."""

    title = "Qwen3"
    hf_type = "qwen3"
    config_class = Qwen3Config
    classes = same("Qwen3Model", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification")
    hf_only = Qwen2.hf_only | {"attention_bias": False}
