"""DistilBERT."""

from paddlenlp.transformers import DistilBertConfig, PretrainedConfig

from ...files import Json
from ...storage.weights import Reader
from .encoder import Encoder, task_classes


class DistilBert(Encoder):
    """DistilBERT, whose settings and layers have names of their own in `transformers`."""

    title = "DistilBERT"
    hf_type = "distilbert"
    prefix = "distilbert"
    config_class = DistilBertConfig
    classes = task_classes("DistilBert", without=("ForMultipleChoice",))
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
    # In PaddleNLP.
    masked_lm_needs_gelu = True

    def import_config(self, hf_config: Json) -> Json:
        # Neither library reads this setting.
        return super().import_config(hf_config) | {"layer_norm_eps": 1e-12}

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        settings = super().export_config(config, class_name)
        if settings["seq_classif_dropout"] is None:
            settings["seq_classif_dropout"] = config.hidden_dropout_prob
        return settings

    def import_tensors(
        self, tensors: dict[str, Reader], hf_config: Json, class_name: str
    ) -> dict[str, Reader]:
        result = super().import_tensors(tensors, hf_config, class_name)
        embedding = result.get("embeddings.word_embeddings.weight")
        if embedding and self.is_tied(hf_config) and "vocab_projector.bias" in result:
            # PaddleNLP cannot tie this head, so it gets a copy.
            result[self.lm_head] = lambda: embedding().T
        return result
