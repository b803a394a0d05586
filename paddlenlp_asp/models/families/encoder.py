"""What the families of encoders share."""

from paddlenlp.transformers import PretrainedModel

from ...files import Json
from ...patches.imported import fix_norms_and_padding
from ..origin import origin_of
from .base import SIZES, ModelFamily, same

HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForMaskedLM",
)
WITH_SEGMENTS = ("input_ids", "token_type_ids", "attention_mask")
BLOCK_SETTINGS = same(
    *SIZES,
    "max_position_embeddings",
    "hidden_act",
    "layer_norm_eps",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)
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


def task_classes(stem: str, *, without: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the table of a backbone, such as `BertModel` for `Bert`, and of its classes with `HEADS`."""
    return same(*(stem + ending for ending in ("Model", *HEADS) if ending not in without))


class Encoder(ModelFamily):
    """The base of the BERT-like families. Its tables are those of BERT's backbone."""

    settings = BLOCK_SETTINGS | same("type_vocab_size", "classifier_dropout")
    names = BLOCK_NAMES
    head_names = {"QuestionAnswering": {"qa_outputs": "classifier"}}
    same_layout = r"(embeddings|decoder|relative_attention_bias)\.weight$"
    hf_defaults: Json = {"tie_word_embeddings": True, "type_vocab_size": 2}
    hf_only: Json = {"position_embedding_type": "absolute", "is_decoder": False}

    def import_config(self, hf_config: Json) -> Json:
        # With use_cache, PaddleNLP's encoder would add its key-value caches to every prediction.
        return {"num_choices": 2} | super().import_config(hf_config) | {"use_cache": False}

    def match_transformers(self, model: PretrainedModel) -> None:
        fix_norms_and_padding(model)

    def export_name(self, name: str, model: PretrainedModel) -> str | None:
        # PaddleNLP gives every class a pooler. One that is neither used nor loaded is random.
        is_unused_pooler = ".pooler." in name and type(model).__name__.endswith(_WITHOUT_POOLER)
        if is_unused_pooler and not origin_of(model.config).get("has_pooler"):
            return None
        return super().export_name(name, model)
