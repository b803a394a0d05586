"""Llama."""

from typing import Any

from paddlenlp.transformers import LlamaConfig, PretrainedConfig

from ...errors import ASPError
from .base import SIZES, ModelFamily, same


class Llama(ModelFamily):
    title, hf_type, config_class, prefix = "Llama", "llama", LlamaConfig, "model"
    classes = same("LlamaModel", "LlamaForCausalLM")
    settings = same(*SIZES, "max_position_embeddings", "num_key_value_heads", "rms_norm_eps", "rope_theta")
    hf_only = {"hidden_act": "silu", "use_sliding_window": False, "partial_rotary_factor": 1.0}
    paddle_only = {"alibi": False, "use_long_sequence_strategies": False, "rope_scaling_type": None}
    rope_scalings: tuple[str, ...] = ("llama3",)

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        config = super().import_config(hf_config)
        rope = dict(config.pop("rope_parameters", None) or config.pop("rope_scaling", None) or {})
        config["rope_theta"] = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind in self.rope_scalings:
            config["rope_scaling"] = rope | {"rope_type": kind}
        elif kind != "default":
            raise ASPError(f"Rotary scaling of type {kind!r} cannot be imported.")
        return config

    def export_config(self, config: PretrainedConfig) -> dict[str, Any]:
        scaling = getattr(config, "rope_scaling", None) or {}
        is_computed = scaling.get("rope_type") in self.rope_scalings
        return super().export_config(config) | ({"rope_scaling": scaling} if is_computed else {})
