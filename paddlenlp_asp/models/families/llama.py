"""Llama."""

from paddlenlp.transformers import LlamaConfig, PretrainedConfig

from ...files import Json
from ...patches.head_size import head_size
from .base import SIZES, ModelFamily, same


class Llama(ModelFamily):
    """Llama, and the base of the other decoders with rotary positions."""

    title = "Llama"
    hf_type = "llama"
    prefix = "model"
    config_class = LlamaConfig
    classes = same("LlamaModel", "LlamaForCausalLM")
    settings = same(*SIZES, "max_position_embeddings", "num_key_value_heads", "rms_norm_eps", "rope_theta")
    hf_only: Json = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    paddle_only = {"alibi": False, "use_long_sequence_strategies": False, "rope_scaling_type": None}
    rope_scalings: tuple[str, ...] = ("llama3",)
    """The kinds of scaled rotary positions that PaddleNLP's model computes."""

    def import_config(self, hf_config: Json) -> Json:
        config = super().import_config(hf_config)
        rope = dict(config.pop("rope_parameters", None) or config.pop("rope_scaling", None) or {})
        config["rope_theta"] = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
        fraction = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        self.check_setting("PaddleNLP", "partial_rotary_factor", fraction, [1])
        rope_type = rope.setdefault("rope_type", rope.get("type", "default"))
        if rope_type != "default":
            self.check_setting("PaddleNLP", "rope_type", rope_type, self.rope_scalings)
            config["rope_scaling"] = rope
        return config

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        scaling = getattr(config, "rope_scaling", None) or {}
        if scaling.get("rope_type") not in self.rope_scalings:
            scaling = {}
        return super().export_config(config, class_name) | {
            "head_dim": head_size(config),
            "partial_rotary_factor": 1.0,
            # Release 4 of transformers reads the first, and release 5 the second.
            "rope_scaling": scaling or None,
            "rope_parameters": {"rope_type": "default", **scaling, "rope_theta": config.rope_theta},
        }
