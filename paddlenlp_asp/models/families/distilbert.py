"""DistilBERT."""

from typing import Any

from paddlenlp.transformers import DistilBertConfig, PretrainedConfig

from ...storage.weights import Reader
from .encoder import Encoder, task_classes


class DistilBert(Encoder):
    title, hf_type, config_class, prefix = "DistilBERT", "distilbert", DistilBertConfig, "distilbert"
    classes = task_classes("DistilBert", "ForMaskedLM")
    settings = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "max_position_embeddings": "max_position_embeddings",
        "activation": "hidden_act",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "seq_classif_dropout": "classifier_dropout",
    }
    names = {
        "embeddings.LayerNorm": "embeddings.layer_norm",
        "transformer.layer": "encoder.layers",
        "attention.q_lin": "self_attn.q_proj",
        "attention.k_lin": "self_attn.k_proj",
        "attention.v_lin": "self_attn.v_proj",
        "attention.out_lin": "self_attn.out_proj",
        "sa_layer_norm": "norm1",
        "ffn.lin1": "linear1",
        "ffn.lin2": "linear2",
        "output_layer_norm": "norm2",
    }
    lm_head = "vocab_projector.weight"
    hf_defaults = {"tie_word_embeddings": True}
    hf_only = {}

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        # Neither library reads this setting.
        return super().import_config(hf_config) | {"layer_norm_eps": 1e-12}

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        settings = super().export_config(config, kind)
        if settings["seq_classif_dropout"] is None:
            settings["seq_classif_dropout"] = config.hidden_dropout_prob
        return settings

    def activations_of(self, kind: str) -> tuple[str, ...]:
        # PaddleNLP's masked-LM head always uses GELU.
        return ("gelu",) if kind.endswith("MaskedLM") else self.activations

    def import_tensors(self, tensors: dict[str, Reader], hf_config: dict[str, Any]) -> dict[str, Reader]:
        result = super().import_tensors(tensors, hf_config)
        embedding = result.get("embeddings.word_embeddings.weight")
        if embedding and self.is_tied(hf_config) and "vocab_projector.bias" in result:
            # PaddleNLP cannot tie this head, so it gets a copy.
            result[self.lm_head] = lambda: embedding().T
        return result
