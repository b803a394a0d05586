"""MPNet."""

from paddlenlp.transformers import MPNetConfig

from .base import same
from .encoder import BLOCK_SETTINGS, Encoder, task_classes


class MPNet(Encoder):
    """MPNet, which has blocks of its own in PaddleNLP."""

    title = "MPNet"
    hf_type = "mpnet"
    prefix = "mpnet"
    config_class = MPNetConfig
    classes = task_classes("MPNet")
    settings = BLOCK_SETTINGS | same("relative_attention_num_buckets")
    names = {
        "embeddings.LayerNorm": "embeddings.layer_norm",
        **{f"attention.attn.{name}": f"attention.{name}" for name in "qkvo"},
        "attention.LayerNorm": "attention.layer_norm",
        "intermediate.dense": "ffn",
        "output.dense": "ffn_output",
        "output.LayerNorm": "layer_norm",
        # So that the way back does not take it for a block's norm.
        "lm_head.layer_norm": "lm_head.layer_norm",
        "lm_head.bias": "lm_head.decoder_bias",
    }
    # PaddleNLP's pooler computes what the first layer of this head does.
    head_names = {
        "SequenceClassification": {
            "classifier.dense": "mpnet.pooler.dense",
            "classifier.out_proj": "classifier",
        }
    }
    lm_head = "lm_head.decoder.weight"
    lm_bias = "lm_head.bias"
    hf_defaults = {"layer_norm_eps": 1e-12}
    hf_only = {"tie_word_embeddings": True}
    # transformers counts the positions from this id, whatever the config says.
    paddle_only = {"pad_token_id": 1}
    # In transformers.
    masked_lm_needs_gelu = True
