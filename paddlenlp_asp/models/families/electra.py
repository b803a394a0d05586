"""ELECTRA."""

from typing import Any

from paddlenlp.transformers import ElectraConfig, PretrainedConfig

from ..origin import origin_of
from .base import cannot_compute, same
from .encoder import BLOCK_NAMES, WITH_SEGMENTS, Encoder, task_classes


class Electra(Encoder):
    title, hf_type, config_class, prefix = "ELECTRA", "electra", ElectraConfig, "electra"
    classes = task_classes("Electra", "ForMultipleChoice")
    classes |= {"ElectraForMaskedLM": "ElectraGenerator", "ElectraForPreTraining": "ElectraDiscriminator"}
    settings = Encoder.settings | same("embedding_size")
    names = BLOCK_NAMES | {
        "generator_predictions.LayerNorm": "generator_predictions.layer_norm",
        "generator_lm_head.bias": "generator_lm_head_bias",
        "sequence_summary.summary": "sequence_summary.dense",
    }
    lm_head = "generator_lm_head.weight"
    hf_only = Encoder.hf_only | {
        "tie_word_embeddings": True,
        "summary_type": "first",
        "summary_use_proj": True,
        "summary_activation": "gelu",
    }
    # The heads follow the setting in PaddleNLP, and use GELU in transformers.
    activations = ("gelu",)
    model_inputs = WITH_SEGMENTS

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        # PaddleNLP's own generator follows this setting in its blocks, but not in its head.
        if kind == "ElectraGenerator" and config.layer_norm_eps != 1e-12 and not origin_of(config):
            raise cannot_compute("The electra model of transformers", "layer_norm_eps", config.layer_norm_eps)
        return super().export_config(config, kind)
