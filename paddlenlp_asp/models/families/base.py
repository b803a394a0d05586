"""What a model family must provide. Each table maps Hugging Face's terms to PaddleNLP's, for both ways."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedConfig

from ...checkpoint.weights import Reader
from ...errors import ASPError

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Buffers that older releases saved, and that a model computes for itself.
_DERIVED = re.compile(r"(position_ids|inv_freq|\battn\.(masked_)?bias)$")
_TORCH_ONLY = ("transformers_version", "torch_dtype", "dtype", "_name_or_path", "auto_map", "tokenizer_class")


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


class ModelFamily:
    """A family sets the attributes, and overrides a method only for what no table can say."""

    title: str
    hf_type: str
    config_class: type[PretrainedConfig]
    prefix: str
    """What a Hugging Face task model calls its backbone."""
    classes: Mapping[str, str]
    """The model classes that can be exported."""
    settings: Mapping[str, str]
    """The config's settings, besides the vocabulary's."""
    names: Mapping[str, str] = {}
    """Runs of components in a weight's name that differ."""
    fused: Mapping[str, tuple[str, ...]] = {}
    """Layers of Hugging Face's that PaddleNLP holds as several, cut along the last axis."""
    transposed = r"(_proj|linear[12]|dense|transform|classifier|score|seq_relationship)\.weight$"
    """PaddleNLP's names of the weights that PyTorch stores as `[out, in]`."""
    hf_only: Mapping[str, Any] = {}
    """Settings that PaddleNLP's model ignores, each with the only value that it computes."""
    paddle_only: Mapping[str, Any] = {}
    """Settings that `transformers` lacks, each with the only value that it computes."""

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        paddle_type = self.config_class.model_type
        for name, value in {**self.hf_only, "quantization_config": None}.items():
            if hf_config.get(name, value) != value:
                raise ASPError(f"PaddleNLP's {paddle_type} model cannot compute {name}={hf_config[name]!r}.")
        kept = [name for name, value in hf_config.items() if name not in _TORCH_ONLY and value is not None]
        classes = [self.classes.get(name, name) for name in hf_config.get("architectures") or ()]
        config = {self.settings.get(name, name): hf_config[name] for name in kept}
        return config | {"model_type": paddle_type, "architectures": classes}

    def export_config(self, config: PretrainedConfig) -> dict[str, Any]:
        for name, value in self.paddle_only.items():
            if (found := getattr(config, name, value)) != value:
                raise ASPError(f"The {self.hf_type} model of transformers cannot compute {name}={found!r}.")
        settings = {**same("vocab_size", *TOKEN_IDS, "initializer_range"), **self.settings}
        result: dict[str, Any] = {hf_name: getattr(config, name, None) for hf_name, name in settings.items()}
        for name in TOKEN_IDS:
            # Qwen2's default ids lie outside a small vocabulary, which PyTorch's embedding rejects.
            if isinstance(result[name], int) and not 0 <= result[name] < config.vocab_size:
                result[name] = None
        return {"model_type": self.hf_type, **result, **self.hf_only}

    def import_name(self, name: str) -> str:
        """Translate a weight's name, which has no backbone prefix."""
        return _translate(name, self.names)

    def export_name(self, name: str, class_name: str) -> str | None:
        """Translate a weight's name, which has no backbone prefix. None leaves the weight out."""
        fused = {part: layer for layer, parts in self.fused.items() for part in parts}
        return _translate(_translate(name, fused), inverse(self.names))

    def import_tensors(self, tensors: dict[str, Reader], hf_config: dict[str, Any]) -> dict[str, Reader]:
        """Return the same weights in PaddleNLP's names and layouts, with no backbone prefix."""
        head_is_tied = hf_config.get("tie_word_embeddings", self.hf_only.get("tie_word_embeddings"))
        result: dict[str, Reader] = {}
        for saved_name, read in tensors.items():
            if _DERIVED.search(saved_name) or (saved_name == "lm_head.weight" and head_is_tied):
                continue
            name = self.import_name(saved_name.removeprefix(f"{self.prefix}."))
            if layer := next((layer for layer in self.fused if f".{layer}." in name), None):
                for index, part in enumerate(parts := self.fused[layer]):
                    result[name.replace(layer, part)] = partial(_columns, read, index, len(parts))
            elif re.search(self.transposed, name) or name == "lm_head.weight":
                result[name] = partial(_transposed, read)
            else:
                result[name] = read
        return result


def inverse(table: Mapping[str, str]) -> dict[str, str]:
    return {paddle: hf for hf, paddle in table.items()}


def _translate(name: str, table: Mapping[str, str]) -> str:
    """Replace complete components of a dotted name in one pass, taking the longest match at each place."""
    choices = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.sub(rf"\b({choices})\b", lambda match: table[match[0]], name) if table else name


def _transposed(read: Reader) -> np.ndarray:
    return read().T


def _columns(read: Reader, index: int, count: int) -> np.ndarray:
    return np.array_split(read(), count, axis=-1)[index]
