"""Hugging Face's names, layouts and settings in PaddleNLP's terms.

Only families whose logits have been compared with `transformers` are here: a wrong guess would load in
silence.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ASPError
from ..files import read_json
from .weights import Reader


@dataclass(frozen=True)
class Family:
    paddle_type: str
    config_class: str
    prefix: str
    """What a Hugging Face task model calls its backbone."""
    renames: dict[str, str] = field(default_factory=dict)
    """Regular expressions, applied in order."""
    required: dict[str, Any] = field(default_factory=dict)
    """Settings that PaddleNLP's model ignores, with the only value that it computes."""
    transposed: str = r"(_proj|linear[12]|dense|transform|classifier|score|seq_relationship)\.weight$"
    """PaddleNLP's names of the weights that PyTorch stores as `[out, in]`."""


_DECODER = {"hidden_act": "silu", "use_sliding_window": False, "partial_rotary_factor": 1.0}
FAMILIES = {
    "llama": Family("llama", "LlamaConfig", "model", required=_DECODER),
    "qwen2": Family("qwen2", "Qwen2Config", "model", required=_DECODER),
    "bert": Family(
        "bert",
        "BertConfig",
        "bert",
        renames={
            r"\.gamma$": ".weight",
            r"\.beta$": ".bias",
            r"^encoder\.layer\.": "encoder.layers.",
            r"attention\.self\.(q|k|v)(?:uery|ey|alue)": r"self_attn.\1_proj",
            r"attention\.output\.dense": "self_attn.out_proj",
            r"attention\.output\.LayerNorm": "norm1",
            r"intermediate\.dense": "linear1",
            r"output\.dense": "linear2",
            r"output\.LayerNorm": "norm2",
            r"transform\.dense": "transform",
            r"(transform\.)?LayerNorm": "layer_norm",
            r"^cls\.predictions\.bias": "cls.predictions.decoder_bias",
            r"^qa_outputs": "classifier",
        },
        required={"position_embedding_type": "absolute", "is_decoder": False},
    ),
    "gpt2": Family(
        "gpt",
        "GPTConfig",
        "transformer",
        renames={
            r"^wte": "embeddings.word_embeddings",
            r"^wpe": "embeddings.position_embeddings",
            r"^ln_f": "decoder.norm",
            r"^h\.": "decoder.layers.",
            r"ln_([12])": r"norm\1",
            r"attn\.c_proj": "self_attn.out_proj",
            r"attn\.c_attn": "self_attn.c_attn",
            r"mlp\.c_fc": "linear1",
            r"mlp\.c_proj": "linear2",
        },
        required={
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "tie_word_embeddings": True,
        },
        # GPT-2's own Conv1D layers are [in, out] already.
        transposed=r"(classifier|score)\.weight$",
    ),
}

# Buffers that older releases saved, and that a model computes for itself.
_DERIVED = re.compile(r"(position_ids|inv_freq|\battn\.(masked_)?bias)$")
_TORCH_ONLY = ("transformers_version", "torch_dtype", "dtype", "_name_or_path", "auto_map", "tokenizer_class")


def settings_in(folder: Path | None, from_torch: bool | None) -> dict[str, Any] | None:
    """The folder's config.json if it is Hugging Face's. `from_torch` is what its weights say, if anything."""
    if folder is None or from_torch is False or not (folder / "config.json").is_file():
        return None
    saved = read_json(folder / "config.json")
    is_paddle = "paddlenlp_version" in saved or "init_class" in saved
    return saved if from_torch or (not is_paddle and str(saved.get("model_type")) in FAMILIES) else None


def family_of(config: dict[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ASPError(
            f"Hugging Face models of type {model_type!r} cannot be imported, only {', '.join(FAMILIES)}. "
            "A checkpoint in PaddleNLP's format may be of any type."
        )
    return FAMILIES[model_type]


def paddle_config(config: dict[str, Any]) -> dict[str, Any]:
    family = family_of(config)
    for name, value in (family.required | {"quantization_config": None}).items():
        if config.get(name, value) != value:
            raise ASPError(f"PaddleNLP's {family.paddle_type} model cannot compute {name}={config[name]!r}.")
    result = {name: value for name, value in config.items() if name not in _TORCH_ONLY and value is not None}
    result["model_type"] = family.paddle_type
    result["architectures"] = [
        name.replace("GPT2LMHeadModel", "GPTForCausalLM").replace("GPT2", "GPT").replace("PreTr", "Pretr")
        for name in config.get("architectures") or ()
    ]
    adjust: dict[str, Callable[[dict[str, Any]], None]] = {"bert": _adjust_bert, "gpt": _adjust_gpt}
    adjust.get(family.paddle_type, _adjust_rotary)(result)
    return result


def _adjust_bert(config: dict[str, Any]) -> None:
    # PaddleNLP's encoder would add its key-value caches to every prediction.
    config["use_cache"] = False
    config.setdefault("tie_word_embeddings", True)


def _adjust_gpt(config: dict[str, Any]) -> None:
    config.pop("activation_function", None)
    config["hidden_size"] = config.pop("n_embd", 768)
    config["intermediate_size"] = config.pop("n_inner", 4 * config["hidden_size"])
    config["max_position_embeddings"] = config.pop("n_positions", 1024)
    config["hidden_dropout_prob"] = config.pop("resid_pdrop", 0.1)
    config["attention_probs_dropout_prob"] = config.pop("attn_pdrop", 0.1)
    # PaddleNLP's default of 0 would leave the token "!" out of the loss.
    config["ignore_index"] = -100


def _adjust_rotary(config: dict[str, Any]) -> None:
    rope = dict(config.pop("rope_parameters", None) or config.pop("rope_scaling", None) or {})
    config["rope_theta"] = float(rope.pop("rope_theta", config.get("rope_theta", 10000.0)))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3" and config["model_type"] == "llama":
        config["rope_scaling"] = rope | {"rope_type": kind}
    elif kind != "default":
        raise ASPError(f"Rotary scaling of type {kind!r} cannot be imported.")


def paddle_tensors(tensors: dict[str, Reader], config: dict[str, Any]) -> dict[str, Reader]:
    """The same weights under PaddleNLP's names, with no backbone prefix, and in its layouts."""
    family = family_of(config)
    head_is_tied = config.get("tie_word_embeddings", family.paddle_type == "gpt")
    result: dict[str, Reader] = {}
    for saved_name, read in tensors.items():
        name = saved_name.removeprefix(f"{family.prefix}.")
        if _DERIVED.search(name) or (name == "lm_head.weight" and head_is_tied):
            continue
        for old, new in family.renames.items():
            name = re.sub(old, new, name)
        if ".c_attn." in name:
            for third, letter in enumerate("qkv"):
                result[name.replace("c_attn", f"{letter}_proj")] = partial(_third, read, third)
        elif re.search(family.transposed, name) or name == "lm_head.weight":
            result[name] = partial(_transposed, read)
        else:
            result[name] = read
    return result


def _transposed(read: Reader) -> np.ndarray:
    return read().T


def _third(read: Reader, index: int) -> np.ndarray:
    return np.array_split(read(), 3, axis=-1)[index]
