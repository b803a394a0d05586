"""A checkpoint's model config, and the class that it calls for."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from paddle import nn
from paddlenlp import transformers
from paddlenlp.transformers import AutoConfig, PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..config import DTYPES
from ..errors import ASPError, explaining, nearest
from ..files import Json, read_optional_json
from ..metadata import set_metadata
from ..patches.kernels import fix_kernel_switches
from .families import family_of, fix_arithmetic, hf_config_in, imported_config
from .families.base import SIZES
from .families.encoder import WITH_SEGMENTS
from .origin import origin_of
from .source import Name, check_has_config, find_folder
from .tokenizer import PROBE, tokenizer_in

# Two configs that differ in one of these describe different models or tasks.
_IDENTITY = (
    "model_type",
    "vocab_size",
    *SIZES,
    "num_key_value_heads",
    "head_dim",
    "rope_theta",
    "hidden_act",
    "id2label",
)


def load_config(name_or_path: Name) -> PretrainedConfig:
    """Load the config of a PaddleNLP or Hugging Face model, without downloading its weights.

    Args:
        name_or_path: The model's folder, or its name on Hugging Face or on PaddleNLP's hub.

    Returns:
        PaddleNLP's config for the model, set to float32 and to one process.
    """
    folder = find_folder(name_or_path, weights=False)
    return override(saved_config(name_or_path, folder), {})


def saved_config(name: Name, folder: Path | None, from_torch: bool | None = None) -> PretrainedConfig:
    """Read the config of the model `name` from its folder, or without one from PaddleNLP's hub.

    `from_torch` is whether PyTorch wrote the weights, if that is known.
    """
    config_class = AutoConfig
    if folder:
        check_has_config(name, folder)
        hf_config = hf_config_in(folder, from_torch)
        if hf_config:
            return imported_config(hf_config)
        config_class = _config_class(read_optional_json(folder / "config.json"))
    with explaining(f"Cannot read the config of {name}", OSError, ValueError, AssertionError):
        config = config_class.from_pretrained(str(folder or name))
    if not isinstance(config, PretrainedConfig):
        raise ASPError(f"The config of {name} names no model_type.")
    return config


def _config_class(saved: Json) -> type[PretrainedConfig]:
    """Find the class for a `config.json`. `AutoConfig` does not know all of PaddleNLP's own families."""
    # Several families may have one model_type, so the saved class comes first.
    for cls in sorted(_model_classes(), key=lambda cls: [cls.__name__] != saved.get("architectures")):
        model_type = getattr(cls.config_class, "model_type", None)
        if model_type and model_type == saved.get("model_type"):
            return cls.config_class
    return AutoConfig


def _model_classes(base: type[PretrainedModel] = PretrainedModel) -> Iterator[type[PretrainedModel]]:
    """Yield this package's model classes and all of PaddleNLP's, some of which it does not export."""
    for cls in base.__subclasses__():
        if cls.__module__.startswith(("paddlenlp.", "paddlenlp_asp.")):
            yield cls
            yield from _model_classes(cls)


def saved_class_name(config: PretrainedConfig) -> str:
    """Return the name of the class that was saved, or of its plain form for a pipeline. It may be empty."""
    return (config.architectures or [""])[0].removesuffix("Pipe")


def _stem(config: PretrainedConfig) -> str:
    """Return what the names of a family's classes start with, such as `Bert`."""
    return type(config).__name__.removesuffix("Config")


def resolve_class(config: PretrainedConfig, wanted: type | None) -> type[PretrainedModel]:
    """Return `wanted`, or the class that an `AutoModel...` stands for, or for None the saved class."""
    stem = _stem(config)
    if wanted is None:
        name = saved_class_name(config) or f"{stem}Model"
    elif _is_model_class(wanted):
        if not isinstance(config, wanted.config_class):
            raise ASPError(f"The checkpoint is a {stem} model, which {wanted.__name__} cannot load.")
        return wanted
    elif getattr(wanted, "__name__", "").startswith("AutoModel"):
        name = stem + (wanted.__name__.removeprefix("AutoModel") or "Model")
    else:
        raise ASPError(f"model_class must be a PaddleNLP model class or AutoModel class, not {wanted!r}.")
    unexported = (cls for cls in _model_classes() if cls.__name__ == name)
    found = getattr(transformers, name, None) or next(unexported, None)
    if not _is_model_class(found):
        raise ASPError(f"PaddleNLP has no {name}, so this {stem} checkpoint cannot be loaded as one.")
    return found


def _is_model_class(value: object) -> TypeGuard[type[PretrainedModel]]:
    return isinstance(value, type) and issubclass(value, PretrainedModel)


def override(config: PretrainedConfig, overrides: Json) -> PretrainedConfig:
    """Change the settings of `config` in place, and return it. An unknown setting is an error."""
    # How the checkpoint was trained says nothing of how this process runs.
    for name, value in ({"dtype": "float32", "tensor_parallel_degree": 1} | overrides).items():
        if not hasattr(config, name):
            raise ASPError(f"{type(config).__name__} has no setting {name!r}.{nearest(name, vars(config))}")
        setattr(config, name, value)
    if config.dtype not in DTYPES:
        raise ASPError(f"dtype must be one of {', '.join(DTYPES)}, not {config.dtype!r}.")
    return config


def new_model(config: PretrainedConfig, model_class: type) -> PretrainedModel:
    """Build a model with random weights, which computes as one of `load_pretrained` does.

    Args:
        config: The model's config. A switch for a kernel that is not installed is turned off in it.
        model_class: A PaddleNLP model class, or an `AutoModel...` class.

    Returns:
        The model. It is dense, even if `config` is that of a pruned one.
    """
    fix_kernel_switches(config)
    model = resolve_class(config, model_class).from_config(config)
    fix_arithmetic(model)
    # The metadata in the config describes saved weights, and not these.
    set_metadata(model, None)
    return model


def is_encoder(config: PretrainedConfig) -> bool:
    """Return whether the model reads a text as a whole, with special tokens around it."""

    def has(head: str) -> bool:
        return hasattr(transformers, _stem(config) + head)

    if re.search("bert|ernie|electra", config.model_type) or has("ForMaskedLM") or has("ForMultipleChoice"):
        return True
    # GPT-J, a decoder, has a head for questions too.
    return has("ForQuestionAnswering") and not has("ForCausalLM")


def input_names(config: PretrainedConfig) -> set[str]:
    """Return the names of the arguments that the saved class takes."""
    return set(inspect.signature(resolve_class(config, None).forward).parameters)


def text_inputs(config: PretrainedConfig) -> list[str]:
    """Return what a tokenizer must give the model. For an imported one, that is as in `transformers`."""
    family = family_of(config)
    if origin_of(config) and family:
        return list(family.model_inputs)
    names = input_names(config)
    if not getattr(config, "type_vocab_size", 1):
        names.discard("token_type_ids")
    return [name for name in WITH_SEGMENTS if name in names]


def longest_input(config: PretrainedConfig) -> int:
    """Return how many tokens a model has positions for.

    Args:
        config: The model's config.

    Returns:
        The most tokens in one input, special ones included. It is `sys.maxsize` if there is no limit.
    """
    positions = getattr(config, "max_position_embeddings", None)
    # XLNet says -1 for no limit.
    if not positions or positions < 0:
        return sys.maxsize
    if config.model_type in ("roberta", "xlm-roberta", "mpnet"):
        # These count their positions from behind the padding token's id.
        return positions - config.pad_token_id - 1
    return positions


def is_backbone(model: nn.Layer) -> bool:
    """Return whether `model` has no head, so that it gives embeddings and not logits."""
    if not isinstance(model, PretrainedModel) or is_causal(model):
        return False
    return model.base_model is model and not model.can_generate()


def is_causal(model: PretrainedModel) -> bool:
    """Return whether `model` predicts the next token."""
    return plain_name(model).endswith(("ForCausalLM", "LMHeadModel"))


def is_stock(model: nn.Layer) -> bool:
    """Return whether the model's class is PaddleNLP's or this package's, and so computes what is known."""
    return isinstance(model, PretrainedModel) and type(model).__module__.startswith("paddlenlp")


def plain_name(model: PretrainedModel) -> str:
    """Return the name of the model's class, without the ending of pipeline or semi-auto parallel."""
    return re.sub("(?<=LM)Net$|(Pipe|3DAuto|Auto)$", "", type(model).__name__)


def check_original(
    dense: Name, pruned: PretrainedConfig, class_name: str, tokenizer: PretrainedTokenizerBase | None
) -> None:
    """Raise unless the model `dense` has the pruned model's class, sizes, labels and tokenizer."""
    folder = find_folder(dense, weights=False)
    config = saved_config(dense, folder)
    dense_class = saved_class_name(config) or class_name
    # Some of PaddleNLP's classes have two names.
    if getattr(getattr(transformers, dense_class, None), "__name__", dense_class) != class_name:
        raise ASPError(f"{dense} is a {dense_class}, but the pruned model is a {class_name}.")
    difference = first_difference(_as_json(config), pruned)
    if difference:
        raise ASPError(f"{dense} has {difference}, so it is not the original of the pruned model.")
    if tokenizer is None or folder is None:
        return
    other = tokenizer_in(folder)
    if other is not None and _fingerprint(other) != _fingerprint(tokenizer):
        raise ASPError(f"{dense} has another tokenizer than the pruned model, so it is not its original.")


def _fingerprint(tokenizer: PretrainedTokenizerBase) -> tuple[list[int], dict[str, int]]:
    return tokenizer.encode(PROBE)["input_ids"], tokenizer.get_vocab()


def first_difference(saved: Json, config: PretrainedConfig) -> str | None:
    """Describe the first setting that makes `saved` another model, as in `hidden_size 64, not 128`."""
    wanted = _as_json(config)
    for name in _IDENTITY:
        if name in saved and name in wanted and saved[name] != wanted[name]:
            return f"{name} {saved[name]}, not {wanted[name]}"
    return None


def _as_json(config: PretrainedConfig) -> Json:
    return json.loads(config.to_json_string(use_diff=False))
