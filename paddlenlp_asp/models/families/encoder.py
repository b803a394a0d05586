"""What the families of encoders share."""

from typing import Any

from paddlenlp.transformers import PretrainedModel

from ...patches.imported import embed_padding, set_norm_epsilon
from ..origin import origin_of
from .base import SIZES, ModelFamily, same

TASKS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
WITH_SEGMENTS = ("input_ids", "token_type_ids", "attention_mask")
# Hugging Face's names for the blocks of a BERT, and those of Paddle's TransformerEncoder.
BLOCK_NAMES = {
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
}
_WITHOUT_POOLER = ("ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM")


def task_classes(family: str, *more: str) -> dict[str, str]:
    return same(*(family + task for task in (*TASKS, *more)))


class Encoder(ModelFamily):
    settings = same(*SIZES, "max_position_embeddings", "hidden_act", "type_vocab_size", "layer_norm_eps")
    settings |= same("classifier_dropout", "hidden_dropout_prob", "attention_probs_dropout_prob")
    names = BLOCK_NAMES
    head_names = {"QuestionAnswering": {"qa_outputs": "classifier"}}
    same_layout = r"(embeddings|decoder|relative_attention_bias)\.weight$"
    hf_defaults: dict[str, Any] = {"tie_word_embeddings": True, "type_vocab_size": 2}
    hf_only: dict[str, Any] = {"position_embedding_type": "absolute", "is_decoder": False}

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        # With use_cache, PaddleNLP's encoder would add its key-value caches to every prediction.
        return {"num_choices": 2} | super().import_config(hf_config) | {"use_cache": False}

    def match_transformers(self, model: PretrainedModel) -> None:
        set_norm_epsilon(model, model.config.layer_norm_eps)
        embed_padding(model)

    def export_name(self, name: str, model: PretrainedModel) -> str | None:
        # PaddleNLP gives every class a pooler. One that is neither used nor loaded is random.
        is_unused = ".pooler." in name and type(model).__name__.endswith(_WITHOUT_POOLER)
        if is_unused and not ((origin := origin_of(model.config)) and origin.has_pooler):
            return None
        return super().export_name(name, model)
