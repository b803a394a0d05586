"""BERT."""

from typing import Any

from paddlenlp.transformers import BertConfig

from .base import SIZES, ModelFamily, same

_WITH_POOLER = ("BertModel", "BertForSequenceClassification", "BertForMultipleChoice")
_WITHOUT_POOLER = ("BertForTokenClassification", "BertForQuestionAnswering", "BertForMaskedLM")


class Bert(ModelFamily):
    title, hf_type, config_class, prefix = "BERT", "bert", BertConfig, "bert"
    classes = same(*_WITH_POOLER, *_WITHOUT_POOLER) | {"BertForPreTraining": "BertForPretraining"}
    settings = same(*SIZES, "max_position_embeddings", "hidden_act", "type_vocab_size", "layer_norm_eps")
    settings |= same("classifier_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob")
    names = {
        "embeddings.LayerNorm": "embeddings.layer_norm",
        "encoder.layer": "encoder.layers",
        "attention.self.query": "self_attn.q_proj",
        "attention.self.key": "self_attn.k_proj",
        "attention.self.value": "self_attn.v_proj",
        "attention.output.dense": "self_attn.out_proj",
        "attention.output.LayerNorm": "norm1",
        "intermediate.dense": "linear1",
        "output.dense": "linear2",
        "output.LayerNorm": "norm2",
        "predictions.transform.dense": "predictions.transform",
        "predictions.transform.LayerNorm": "predictions.layer_norm",
        "predictions.bias": "predictions.decoder_bias",
    }
    hf_only = {"position_embedding_type": "absolute", "is_decoder": False}
    paddle_only = {"pool_act": "tanh", "fuse": False}

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        # With use_cache, PaddleNLP's encoder would add its key-value caches to every prediction.
        return {"tie_word_embeddings": True} | super().import_config(hf_config) | {"use_cache": False}

    def import_name(self, name: str) -> str:
        # The original checkpoints call a norm's weights gamma and beta.
        name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
        return super().import_name(name.replace("qa_outputs", "classifier"))

    def export_name(self, name: str, class_name: str) -> str | None:
        if name.startswith("pooler.") and class_name in _WITHOUT_POOLER:
            return None
        if class_name == "BertForQuestionAnswering":
            name = name.replace("classifier", "qa_outputs")
        name = name.replace("decoder.bias", "decoder_bias").replace("decoder_weight", "decoder.weight")
        return super().export_name(name, class_name)
