"""PaddleNLP's BERT, Llama, Qwen2 and GPT under the names, layouts and settings of `transformers`."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from glob import escape
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from safetensors.numpy import save_file

from ...errors import ASPError
from ...masks.arrays import to_host
from ...pruning.record import KEY, as_stored
from ...pruning.selection import Selection, select
from ...pruning.settings import Settings
from ..huggingface import FAMILIES, Family

_SHARD_BYTES = 5 * 10**9
_BERT_TASKS = (
    "SequenceClassification",
    "TokenClassification",
    "QuestionAnswering",
    "MultipleChoice",
    "MaskedLM",
)
_SAME_CLASSES = (
    *("BertModel", "LlamaModel", "LlamaForCausalLM", "Qwen2Model", "Qwen2ForCausalLM"),
    *(f"BertFor{task}" for task in _BERT_TASKS),
    "Qwen2ForSequenceClassification",
)
_CLASSES = {name: name for name in _SAME_CLASSES} | {
    "BertForPretraining": "BertForPreTraining",
    "GPTModel": "GPT2Model",
    "GPTForCausalLM": "GPT2LMHeadModel",
}
_UNTIED_HEADS = ("lm_head.weight", "cls.predictions.decoder.weight")
_WITHOUT_POOLER = ("BertForTokenClassification", "BertForQuestionAnswering", "BertForMaskedLM")
# The inverse of the import's, for a name without its backbone's prefix. Applied in order.
_RENAMES = {
    "bert": {
        r"^encoder\.layers\.": "encoder.layer.",
        r"self_attn\.q_proj": "attention.self.query",
        r"self_attn\.k_proj": "attention.self.key",
        r"self_attn\.v_proj": "attention.self.value",
        r"self_attn\.out_proj": "attention.output.dense",
        r"norm1": "attention.output.LayerNorm",
        r"linear1": "intermediate.dense",
        r"linear2": "output.dense",
        r"norm2": "output.LayerNorm",
        r"predictions\.transform": "predictions.transform.dense",
        r"predictions\.layer_norm": "predictions.transform.LayerNorm",
        r"layer_norm": "LayerNorm",
        r"predictions\.decoder[._]bias": "predictions.bias",
        r"predictions\.decoder_weight": "predictions.decoder.weight",
    },
    "gpt2": {
        r"^embeddings\.word_embeddings": "wte",
        r"^embeddings\.position_embeddings": "wpe",
        r"^decoder\.norm": "ln_f",
        r"^decoder\.layers\.": "h.",
        r"norm([12])": r"ln_\1",
        r"self_attn\.[qkv]_proj": "attn.c_attn",
        r"self_attn\.out_proj": "attn.c_proj",
        r"linear1": "mlp.c_fc",
        r"linear2": "mlp.c_proj",
    },
}
_TOKENS = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id", "initializer_range")
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_DECODER = (*_TOKENS, *_SIZES, "num_key_value_heads", "rms_norm_eps", "rope_theta")
_SAME_SETTINGS = {
    "bert": (
        *(*_TOKENS, *_SIZES, "hidden_act", "type_vocab_size", "layer_norm_eps"),
        *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"),
    ),
    "llama": _DECODER,
    "qwen2": _DECODER,
    "gpt2": _TOKENS,
}
_GPT2_SETTINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "resid_pdrop": "hidden_dropout_prob",
    "embd_pdrop": "hidden_dropout_prob",
    "attn_pdrop": "attention_probs_dropout_prob",
}
# PaddleNLP's settings that transformers lacks, with the only value that it computes.
_PADDLE_ONLY: dict[str, dict[str, Any]] = {
    "bert": {"pool_act": "tanh", "fuse": False},
    "llama": {"alibi": False, "use_long_sequence_strategies": False, "rope_scaling_type": None},
    "qwen2": {},
    "gpt2": {"normalize_before": True, "hidden_activation": "gelu", "use_long_sequence_strategies": False},
}


def write_hf(
    model: PretrainedModel, folder: Path, dtype: str, sparse: tuple[Selection, Settings] | None
) -> None:
    kind = type(model).__name__
    if kind not in _CLASSES:
        raise ASPError(f"A {kind} cannot be exported as hf, only BERT, Llama, Qwen2 and GPT models.")
    model_type = next(name for name, one in FAMILIES.items() if one.paddle_type == model.config.model_type)
    sources = _sources(model, model_type)
    config = _config(model.config, model_type) | {
        "architectures": [_CLASSES[kind]],
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    config["tie_word_embeddings"] = not any(name in sources for name in _UNTIED_HEADS)
    if "Classification" in kind:
        config |= _labels(model.config)
    if sparse:
        config[KEY] = _record(*sparse, sources)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _write_weights(_arrays(model, sources, FAMILIES[model_type], dtype), folder)


def _sources(model: PretrainedModel, model_type: str) -> dict[str, list[str]]:
    """For each tensor in transformers, the names of those that it is made of. A tied one comes once."""
    prefix, kind = f"{model.base_model_prefix}.", type(model).__name__
    sources: dict[str, list[str]] = {}
    for name, _ in sorted(
        model.named_parameters(), key=lambda item: "qkv".find(item[0].rpartition("_proj")[0][-1:])
    ):
        new = name.removeprefix(prefix)
        if new.startswith("pooler.") and kind in _WITHOUT_POOLER:
            continue
        for old, replacement in _RENAMES.get(model_type, {}).items():
            new = re.sub(old, replacement, new)
        if kind == "BertForQuestionAnswering":
            new = new.replace("classifier", "qa_outputs")
        sources.setdefault(
            f"{FAMILIES[model_type].prefix}.{new}" if name.startswith(prefix) else new, []
        ).append(name)
    return sources


def _arrays(
    model: PretrainedModel, sources: dict[str, list[str]], family: Family, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    weights = dict(model.named_parameters())
    for new, names in sorted(sources.items()):
        array = np.concatenate([to_host(weights[name]) for name in names], -1)
        is_head = new in _UNTIED_HEADS
        if re.search(family.transposed, names[0]) or (is_head and array.shape[0] == model.config.hidden_size):
            array = array.T
        yield new, np.ascontiguousarray(array, ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def _write_weights(arrays: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / f"shard-{len(shards)}", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, array in arrays:
        if pending and sum(one.nbytes for one in pending.values()) + array.nbytes > _SHARD_BYTES:
            flush()
        pending[name] = array
        total += array.nbytes
    flush()
    files = [f"model-{at + 1:05}-of-{len(shards):05}.safetensors" for at in range(len(shards))]
    for at, file in enumerate(files):
        (folder / f"shard-{at}").rename(folder / (file if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": where}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _config(config: PretrainedConfig, model_type: str) -> dict[str, Any]:
    for name, value in _PADDLE_ONLY[model_type].items():
        if getattr(config, name, value) != value:
            raise ASPError(
                f"The {model_type} model of transformers cannot compute {name}={getattr(config, name)!r}."
            )
    result = {name: getattr(config, name, None) for name in _SAME_SETTINGS[model_type]}
    if model_type == "gpt2":
        result |= {new: getattr(config, old) for new, old in _GPT2_SETTINGS.items()}
    scaling = getattr(config, "rope_scaling", None)
    if model_type == "llama" and scaling and scaling.get("rope_type") == "llama3":
        result["rope_scaling"] = scaling
    # Qwen2's default ids lie outside a small vocabulary, which PyTorch's embedding refuses.
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if isinstance(index := result[name], int) and not 0 <= index < config.vocab_size:
            result[name] = None
    return {"model_type": model_type, **result, **FAMILIES[model_type].required}


def _labels(config: PretrainedConfig) -> dict[str, Any]:
    names = {int(index): label for index, label in config.id2label.items()}
    return {
        "id2label": names,
        "label2id": {label: index for index, label in names.items()},
        "problem_type": config.problem_type,
    }


def _record(selection: Selection, settings: Settings, sources: dict[str, list[str]]) -> dict[str, Any]:
    """Globs on PaddleNLP's names would match nothing, so the weights that they decided are listed."""
    reasons = {one.name: one.reason for one in selection.candidates}
    plain = {one.name for one in select(selection.model, replace(settings, include=(), exclude=())).chosen}
    matrices = {escape(new): names for new, names in sources.items() if names[0] in reasons}
    pruned = {new for new, names in matrices.items() if not any(reasons[name] for name in names)}
    usual = {new for new, names in matrices.items() if names[0] in plain}
    return as_stored(replace(settings, include=tuple(pruned - usual), exclude=tuple(usual - pruned)))
