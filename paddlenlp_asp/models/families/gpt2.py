"""GPT-2, which PaddleNLP calls GPT."""

from paddlenlp.transformers import GPTConfig, PretrainedConfig

from ...files import Json
from .base import ModelFamily


class GPT2(ModelFamily):
    """GPT-2. PaddleNLP holds its fused attention as three layers."""

    title = "GPT-2"
    hf_type = "gpt2"
    prefix = "transformer"
    config_class = GPTConfig
    classes = {"GPT2Model": "GPTModel", "GPT2LMHeadModel": "GPTForCausalLM"}
    settings = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "resid_pdrop": "hidden_dropout_prob",
        "attn_pdrop": "attention_probs_dropout_prob",
    }
    names = {
        "wte": "embeddings.word_embeddings",
        "wpe": "embeddings.position_embeddings",
        "h": "decoder.layers",
        "ln_1": "norm1",
        "ln_2": "norm2",
        "ln_f": "decoder.norm",
        "attn": "self_attn",
        "attn.c_proj": "self_attn.out_proj",
        "mlp.c_fc": "linear1",
        "mlp.c_proj": "linear2",
    }
    fused = {"c_attn": ("q_proj", "k_proj", "v_proj")}
    # GPT-2's own Conv1D layers are [in, out] already.
    same_layout = r"(embeddings|decoder)\."
    hf_only = {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    paddle_only = {
        "normalize_before": True,
        "scale_qk_coeff": 1.0,
        "hidden_activation": "gelu",
        "use_long_sequence_strategies": False,
    }

    def import_config(self, hf_config: Json) -> Json:
        # transformers reads only n_inner.
        config = super().import_config(hf_config | {"intermediate_size": None})
        config.pop("activation_function", None)
        config["architectures"] = [name.replace("GPT2", "GPT") for name in config["architectures"]]
        defaults = {"intermediate_size": 4 * config.get("hidden_size", 768), "max_position_embeddings": 1024}
        # PaddleNLP's ignore_index of 0 would leave the token "!" out of the loss.
        return defaults | config | {"ignore_index": -100}

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        return super().export_config(config, class_name) | {"embd_pdrop": config.hidden_dropout_prob}
