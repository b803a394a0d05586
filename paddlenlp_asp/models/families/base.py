"""What a model family must provide. Each table maps Hugging Face's terms to PaddleNLP's, for both ways."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import ASPError
from ...storage.weights import Reader

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Buffers that older releases saved, and that a model computes for itself.
_DERIVED = re.compile(r"(position_ids|embeddings\.token_type_ids|inv_freq|\battn\.(masked_)?bias)$")
_TORCH_ONLY = ("transformers_version", "torch_dtype", "dtype", "_name_or_path", "auto_map", "tokenizer_class")
_LABELS = ("id2label", "label2id", "problem_type")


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
    head_names: Mapping[str, Mapping[str, str]] = {}
    """More of those for one class, by the end of PaddleNLP's name for it. They may span the prefix."""
    fused: Mapping[str, tuple[str, ...]] = {}
    """Layers of Hugging Face's that PaddleNLP holds as several, cut along the last axis."""
    same_layout = r"(embeddings|embed_tokens)\.weight$"
    """PaddleNLP's names of the matrices that it stores as PyTorch does. All others are transposed."""
    lm_head = "lm_head.weight"
    """Hugging Face's name of the weight that may be tied to the embedding."""
    lm_bias: str | None = None
    """Its bias while it is tied. An untied head has a bias beside its weight, and uses that one."""
    hf_defaults: Mapping[str, Any] = {}
    """What `transformers` takes for a missing setting, where PaddleNLP would take something else."""
    hf_only: Mapping[str, Any] = {}
    """Settings that PaddleNLP's model ignores, each with the only value that it computes."""
    paddle_only: Mapping[str, Any] = {}
    """Settings that `transformers` lacks, each with the only value that it computes."""
    activations: tuple[str, ...] = ("gelu", "relu", "silu", "swish", "tanh", "sigmoid", "mish")
    """The values of `hidden_act` that mean the same to both."""
    model_inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    """What the family's tokenizers return in `transformers`."""
    runs_in_paddle_inference = True

    def import_config(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        hf_config, owner = {**self.hf_defaults, **hf_config}, f"PaddleNLP's {self.title} model"
        for name, value in {**self.hf_only, "quantization_config": None}.items():
            if hf_config.get(name, value) != value:
                raise cannot_compute(owner, name, hf_config[name])
        kept = [name for name, value in hf_config.items() if name not in _TORCH_ONLY and value is not None]
        classes = [self.classes.get(name, name) for name in hf_config.get("architectures") or ()]
        # A setting that the family translates wins over a stray one of PaddleNLP's name.
        kept.sort(key=self.settings.__contains__)
        config = {self.settings.get(name, name): hf_config[name] for name in kept}
        self._check_activation(config.get("hidden_act"), classes, owner)
        return config | {"model_type": self.config_class.model_type, "architectures": classes}

    def export_config(self, config: PretrainedConfig, kind: str) -> dict[str, Any]:
        """Return the settings that make `transformers` compute what PaddleNLP's class `kind` does."""
        owner = f"The {self.hf_type} model of transformers"
        for name, value in self.paddle_only.items():
            if (found := getattr(config, name, value)) != value:
                raise cannot_compute(owner, name, found)
        self._check_activation(getattr(config, "hidden_act", None), [kind], owner)
        labels = _LABELS if "Classification" in kind else ()
        shared = same("vocab_size", *TOKEN_IDS, "initializer_range", "tie_word_embeddings", *labels)
        result = {
            hf_name: getattr(config, name, None) for hf_name, name in {**shared, **self.settings}.items()
        }
        for name in TOKEN_IDS:
            # Qwen2's default ids lie outside a small vocabulary, which PyTorch's embedding rejects.
            if isinstance(index := result[name], int) and not 0 <= index < config.vocab_size:
                result[name] = None
        if labels:
            result["label2id"] = {label: int(index) for index, label in config.id2label.items()}
        architectures = [inverse(self.classes).get(kind, kind)]
        return {"model_type": self.hf_type, "architectures": architectures, **result, **self.hf_only}

    def activations_of(self, kind: str) -> tuple[str, ...]:
        return self.activations

    def _check_activation(self, activation: Any, kinds: list[str], owner: str) -> None:
        allowed = self.activations_of(kinds[0] if kinds else "")
        if "hidden_act" in self.settings.values() and activation not in (*allowed, None):
            raise cannot_compute(owner, inverse(self.settings)["hidden_act"], activation)

    def match_transformers(self, model: PretrainedModel) -> None:
        """Make an imported model follow the settings that PaddleNLP's own layers ignore."""

    def import_tensors(self, tensors: dict[str, Reader], hf_config: dict[str, Any]) -> dict[str, Reader]:
        """Return the same weights in PaddleNLP's names and layouts, with no backbone prefix."""
        kind, tensors = (self.import_config(hf_config)["architectures"] or [""])[0], dict(tensors)
        if self.is_tied(hf_config):
            tensors.pop(self.lm_head, None)
        if self.lm_bias and (bias := tensors.pop(self.lm_head.replace("weight", "bias"), None)):
            tensors[self.lm_bias] = tensors.get(self.lm_bias, bias) if self.is_tied(hf_config) else bias
        result: dict[str, Reader] = {}
        # The head comes last, because one of its weights may take the place of an unused pooler.
        for saved_name in sorted(tensors, key=lambda name: not name.startswith(f"{self.prefix}.")):
            if _DERIVED.search(saved_name):
                continue
            names, read = self.imported_names(saved_name, kind), tensors[saved_name]
            if len(names) > 1:
                result |= {name: partial(_columns, read, at, len(names)) for at, name in enumerate(names)}
            else:
                result[names[0]] = partial(_transposed, read) if self.is_transposed(names[0]) else read
        return result

    def imported_names(self, saved_name: str, kind: str) -> list[str]:
        """Return the names of the weights that a tensor becomes, which are several if it is fused."""
        name = self.import_name(saved_name, kind)
        layer = next((layer for layer in self.fused if f".{layer}." in name), None)
        return [name.replace(layer, part) for part in self.fused[layer]] if layer else [name]

    def is_tied(self, hf_config: dict[str, Any]) -> bool:
        return bool({**self.hf_defaults, **self.hf_only, **hf_config}.get("tie_word_embeddings"))

    def is_transposed(self, name: str) -> bool:
        """Return whether the weight of this PaddleNLP name has its axes the other way round in PyTorch."""
        return name.endswith(".weight") and not re.search(self.same_layout, name)

    def import_name(self, name: str, kind: str) -> str:
        """Translate a weight's name, and leave out the backbone's prefix."""
        # The original BERT checkpoints call a norm's weights gamma and beta.
        name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
        name = _translate(name, self._head_names(kind))
        return _translate(name.removeprefix(f"{self.prefix}."), self.names)

    def export_name(self, name: str, model: PretrainedModel) -> str | None:
        """Translate the name of one of the model's weights. None leaves the weight out."""
        prefix, fused = f"{model.base_model_prefix}.", {p: n for n, ps in self.fused.items() for p in ps}
        new = _translate(_translate(name.removeprefix(prefix), fused), inverse(self.names))
        new = f"{self.prefix}.{new}" if name.startswith(prefix) else new
        return _translate(new, inverse(self._head_names(type(model).__name__)))

    def export_array(self, name: str, array: np.ndarray, config: PretrainedConfig) -> np.ndarray:
        """Return the weight of this PaddleNLP name as `transformers` needs it."""
        return array.T if self.is_transposed(name) else array

    def _head_names(self, kind: str) -> Mapping[str, str]:
        return next((names for end, names in self.head_names.items() if kind.endswith(end)), {})


def cannot_compute(owner: str, setting: str, value: Any) -> ASPError:
    return ASPError(f"{owner} cannot compute {setting}={value!r}.")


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
