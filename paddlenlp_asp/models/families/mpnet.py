"""MPNet."""

from paddlenlp.transformers import MPNetConfig

from .base import SIZES, same
from .encoder import Encoder, task_classes


class MPNet(Encoder):
    title, hf_type, config_class, prefix = "MPNet", "mpnet", MPNetConfig, "mpnet"
    classes = task_classes("MPNet", "ForMultipleChoice", "ForMaskedLM")
    settings = same(*SIZES, "max_position_embeddings", "hidden_act", "layer_norm_eps")
    settings |= same("relative_attention_num_buckets", "hidden_dropout_prob", "attention_probs_dropout_prob")
    names = {
        "embeddings.LayerNorm": "embeddings.layer_norm",
        **{f"attention.attn.{name}": f"attention.{name}" for name in "qkvo"},
        "attention.LayerNorm": "attention.layer_norm",
        "intermediate.dense": "ffn",
        "output.dense": "ffn_output",
        "output.LayerNorm": "layer_norm",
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
    lm_head, lm_bias = "lm_head.decoder.weight", "lm_head.bias"
    hf_defaults = {"layer_norm_eps": 1e-12}
    hf_only = {"tie_word_embeddings": True}
    # transformers counts the positions from this id, whatever the config says.
    paddle_only = {"pad_token_id": 1}

    def activations_of(self, kind: str) -> tuple[str, ...]:
        # The masked-LM head of transformers always uses GELU.
        return ("gelu",) if kind.endswith("MaskedLM") else self.activations
