"""Llama."""

from typing import Any

from paddlenlp.transformers import LlamaConfig, PretrainedConfig

from ...errors import ASPError
from ...patches.head_size import head_size
from .base import SIZES, ModelFamily, cannot_compute, same


class Llama(ModelFamily):
    title, hf_type, config_class, prefix = "Llama", "llama", LlamaConfig, "model"
    classes = same("LlamaModel", "LlamaForCausalLM")
    settings = same(*SIZES, "max_position_embeddings", "num_key_value_heads", "rms_norm_eps", "rope_theta")
    hf_only: dict[str, Any] = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    paddle_only = {"alibi": False, "use_long_sequence_strategies": False, "rope_scaling_type": None}
    rope_scalings: tuple[str, ...] = ("llama3",)

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        config = super().import_config(hf_config)
        rope = dict(config.pop("rope_parameters", None) or config.pop("rope_scaling", None) or {})
        config["rope_theta"] = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
        if (fraction := rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))) != 1:
            raise cannot_compute(f"PaddleNLP's {self.title} model", "partial_rotary_factor", fraction)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind in self.rope_scalings:
            config["rope_scaling"] = rope | {"rope_type": kind}
        elif kind != "default":
            raise ASPError(f"Rotary scaling of type {kind!r} cannot be imported.")
        return config

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        scaling = getattr(config, "rope_scaling", None) or {}
        scaling = scaling if scaling.get("rope_type") in self.rope_scalings else None
        return super().export_config(config, kind) | {
            "head_dim": head_size(config),
            "partial_rotary_factor": 1.0,
            # Release 4 of transformers reads the first, and release 5 the second.
            "rope_scaling": scaling,
            "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": config.rope_theta},
        }
