"""What a model family must provide. Each table maps Hugging Face's terms to PaddleNLP's, for both ways."""

import re
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import ASPError
from ...files import Json
from ...storage.weights import Reader
from ..origin import origin_of

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Buffers that older releases saved, and that a model computes for itself.
_DERIVED = re.compile(r"(position_ids|embeddings\.token_type_ids|inv_freq|\battn\.(masked_)?bias)$")
_TORCH_ONLY = ("transformers_version", "torch_dtype", "dtype", "_name_or_path", "auto_map", "tokenizer_class")


def same(*names: str) -> dict[str, str]:
    """Return a table for names that are the same in both libraries."""
    return {name: name for name in names}


def inverse(table: Mapping[str, str]) -> dict[str, str]:
    """Return a table from PaddleNLP's names to Hugging Face's."""
    return {paddle: hf for hf, paddle in table.items()}


class ModelFamily:
    """Translates the configs and the weights of one `model_type` between PaddleNLP and `transformers`.

    A family sets the attributes, and overrides a method only for what no table can say. In the methods,
    `class_name` is PaddleNLP's name for the model's class.
    """

    title: str
    """The family's name in messages."""
    hf_type: str
    """Its `model_type` in `transformers`."""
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
    hf_defaults: Json = {}
    """What `transformers` takes for a missing setting, where PaddleNLP would take something else."""
    hf_only: Json = {}
    """Settings that PaddleNLP's model ignores, each with the only value that it computes."""
    paddle_only: Json = {}
    """Settings that `transformers` lacks, each with the only value that it computes."""
    ignored_unless_imported: Json = {}
    """Settings that a model follows only after `match_transformers`, with the value that it uses before."""
    activations: tuple[str, ...] = ("gelu", "relu", "silu", "swish", "tanh", "sigmoid", "mish")
    """The values of `hidden_act` that mean the same to both."""
    masked_lm_needs_gelu = False
    """Whether one library's masked-LM head uses GELU, whatever `hidden_act` says."""
    model_inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    """What the family's tokenizers return in `transformers`."""
    runs_in_paddle_inference = True

    def import_config(self, hf_config: Json) -> Json:
        """Return the settings that make PaddleNLP compute what `transformers` does with `hf_config`."""
        hf_config = self.hf_defaults | hf_config
        for name, value in (self.hf_only | {"quantization_config": None}).items():
            self.check_setting("PaddleNLP", name, hf_config.get(name, value), [value])
        usable = {name: value for name, value in hf_config.items() if value is not None}
        config = {name: usable[name] for name in usable if name not in (*_TORCH_ONLY, *self.settings)}
        # A setting that the family translates wins over a stray one of PaddleNLP's name.
        config |= {name: usable[hf_name] for hf_name, name in self.settings.items() if hf_name in usable}
        classes = [self.classes.get(name, name) for name in usable.get("architectures", ())]
        self._check_activation("PaddleNLP", config.get("hidden_act"), next(iter(classes), ""))
        return config | {"model_type": self.config_class.model_type, "architectures": classes}

    def export_config(self, config: PretrainedConfig, class_name: str) -> Json:
        """Return the settings that make `transformers` compute what PaddleNLP does with `config`."""
        for name, value in self.paddle_only.items():
            self.check_setting("transformers", name, getattr(config, name, value), [value])
        self._check_activation("transformers", getattr(config, "hidden_act", None), class_name)
        result: Json = {
            "model_type": self.hf_type,
            "architectures": [inverse(self.classes).get(class_name, class_name)],
        }
        common = same("vocab_size", *TOKEN_IDS, "initializer_range", "tie_word_embeddings")
        for hf_name, name in {**common, **self.settings}.items():
            result[hf_name] = getattr(config, name, None)
        for name in TOKEN_IDS:
            # Qwen2's default ids lie outside a small vocabulary, which PyTorch's embedding rejects.
            if isinstance(result[name], int) and result[name] not in range(config.vocab_size):
                result[name] = None
        if "Classification" in class_name:
            label2id = {label: int(index) for index, label in config.id2label.items()}
            result.update(id2label=config.id2label, label2id=label2id, problem_type=config.problem_type)
        if not origin_of(config):
            result |= self.ignored_unless_imported
        return result | self.hf_only

    def check_setting(self, library: str, name: str, value: object, allowed: Collection[object]) -> None:
        """Raise unless the setting has one of the values that `library` can compute."""
        if value not in allowed:
            raise ASPError(f"The {self.title} model of {library} cannot compute {name}={value!r}.")

    def _check_activation(self, library: str, activation: str | None, class_name: str) -> None:
        allowed = self.activations
        if self.masked_lm_needs_gelu and class_name.endswith("MaskedLM"):
            allowed = ("gelu",)
        hf_name = inverse(self.settings).get("hidden_act")
        if hf_name and activation is not None:
            self.check_setting(library, hf_name, activation, allowed)

    def match_transformers(self, model: PretrainedModel) -> None:
        """Make an imported model follow the settings that PaddleNLP's own layers ignore."""

    def import_tensors(
        self, tensors: dict[str, Reader], hf_config: Json, class_name: str
    ) -> dict[str, Reader]:
        """Empty `tensors`, and return them in PaddleNLP's names and layouts, with no backbone prefix."""
        is_tied = self.is_tied(hf_config)
        if is_tied:
            tensors.pop(self.lm_head, None)
        own_bias = self.lm_head.replace("weight", "bias")
        if self.lm_bias and own_bias in tensors:
            bias = tensors.pop(own_bias)
            if not is_tied or self.lm_bias not in tensors:
                tensors[self.lm_bias] = bias
        result: dict[str, Reader] = {}
        # The head comes last, because one of its weights may take the place of an unused pooler.
        for saved_name in sorted(tensors, key=lambda name: not name.startswith(f"{self.prefix}.")):
            read = tensors.pop(saved_name)
            if _DERIVED.search(saved_name):
                continue
            names = self.imported_names(saved_name, class_name)
            for index, name in enumerate(names):
                result[name] = partial(self._read_part, read, names, index)
        return result

    def _read_part(self, read: Reader, names: list[str], index: int) -> np.ndarray:
        """Read the weight `names[index]` from the saved tensor that holds all of `names`."""
        array = read()
        if len(names) > 1:
            return np.array_split(array, len(names), axis=-1)[index]
        return array.T if self.is_transposed(names[0]) else array

    def imported_names(self, saved_name: str, class_name: str) -> list[str]:
        """Return the names, with no backbone prefix, of the weights that a saved tensor becomes.

        They are several if the tensor is fused.
        """
        # The original BERT checkpoints call a norm's weights gamma and beta.
        name = saved_name.replace(".gamma", ".weight").replace(".beta", ".bias")
        name = _translate(name, self._head_names(class_name))
        name = _translate(name.removeprefix(f"{self.prefix}."), self.names)
        for layer, parts in self.fused.items():
            if f".{layer}." in name:
                return [name.replace(layer, part) for part in parts]
        return [name]

    def is_tied(self, hf_config: Json) -> bool:
        """Return whether the language-model head is the embedding in `transformers`."""
        return bool((self.hf_defaults | self.hf_only | hf_config).get("tie_word_embeddings"))

    def is_transposed(self, name: str) -> bool:
        """Return whether the weight of this PaddleNLP name has its axes the other way round in PyTorch."""
        return name.endswith(".weight") and not re.search(self.same_layout, name)

    def export_name(self, name: str, model: PretrainedModel) -> str | None:
        """Translate the name of one of the model's weights. None leaves the weight out."""
        prefix = f"{model.base_model_prefix}."
        fused_layers = {part: layer for layer, parts in self.fused.items() for part in parts}
        hf_name = _translate(name.removeprefix(prefix), inverse(self.names) | fused_layers)
        if name.startswith(prefix):
            hf_name = f"{self.prefix}.{hf_name}"
        return _translate(hf_name, inverse(self._head_names(type(model).__name__)))

    def export_array(self, name: str, array: np.ndarray, config: PretrainedConfig) -> np.ndarray:
        """Return the weight of this PaddleNLP name as `transformers` needs it."""
        return array.T if self.is_transposed(name) else array

    def _head_names(self, class_name: str) -> Mapping[str, str]:
        for ending, names in self.head_names.items():
            if class_name.endswith(ending):
                return names
        return {}


def _translate(name: str, table: Mapping[str, str]) -> str:
    """Replace complete components of a dotted name in one pass, taking the longest match at each place."""
    if not table:
        return name
    choices = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.sub(rf"\b({choices})\b", lambda match: table[match[0]], name)
