"""ELECTRA."""

from paddlenlp.transformers import ElectraConfig, PretrainedConfig

from ...files import Json
from ..origin import origin_of
from .base import same
from .encoder import BLOCK_NAMES, WITH_SEGMENTS, Encoder, task_classes


class Electra(Encoder):
    """ELECTRA. PaddleNLP names its two pretraining classes the generator and the discriminator."""

    title = "ELECTRA"
    hf_type = "electra"
    prefix = "electra"
    config_class = ElectraConfig
    classes = task_classes("Electra") | {
        "ElectraForMaskedLM": "ElectraGenerator",
        "ElectraForPreTraining": "ElectraDiscriminator",
    }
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

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        # PaddleNLP's own generator follows this setting in its blocks, but not in its head.
        if class_name == "ElectraGenerator" and not origin_of(config):
            self.check_setting("transformers", "layer_norm_eps", config.layer_norm_eps, [1e-12])
        return super().export_config(config, class_name)
