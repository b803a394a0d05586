"""A checkpoint's model config, and the class that it calls for."""

import json
from pathlib import Path
from typing import Any, cast

from paddlenlp import transformers
from paddlenlp.transformers import AutoConfig, PretrainedConfig, PretrainedModel

from ..config import DTYPES
from ..errors import ASPError, nearest
from ..files import read_optional_json
from ..metadata import set_metadata
from ..patches.kernels import fix_kernel_switches
from .families import family_to_import, hf_config_in
from .families.base import SIZES
from .source import Name, check_has_config, find_folder

# Two configs that differ in one of these describe different models or tasks.
_SHAPES = ("vocab_size", *SIZES, "num_key_value_heads")
_IDENTITY = ("model_type", *_SHAPES, "rope_theta", "hidden_act", "id2label")


def load_config(name_or_path: Name) -> PretrainedConfig:
    """Return the config of a PaddleNLP or Hugging Face model, without downloading its weights."""
    folder = find_folder(name_or_path, weights=False)
    return override(saved_config(name_or_path, folder, None), {})


def saved_config(name: Name, folder: Path | None, from_torch: bool | None) -> PretrainedConfig:
    if folder:
        check_has_config(name, folder)
    if saved := hf_config_in(folder, from_torch):
        family = family_to_import(saved)
        return family.config_class.from_dict(family.import_config(saved))
    if folder:
        # PaddleNLP's error for a damaged file would not name the cause.
        read_optional_json(folder / "config.json")
    try:
        config = AutoConfig.from_pretrained(str(folder or name))
    except (OSError, ValueError, AssertionError) as error:
        raise ASPError(f"Cannot read the config of {name}: {str(error).splitlines()[0]}") from None
    if not isinstance(config, PretrainedConfig):
        raise ASPError(f"The config of {name} names no model_type.")
    return config


def is_encoder(config: PretrainedConfig) -> bool:
    return any(family in config.model_type for family in ("bert", "ernie", "electra"))


def is_backbone(model: Any) -> bool:
    """Return whether `model` has no head, so that it gives embeddings and not logits."""
    return isinstance(model, PretrainedModel) and model.base_model is model and not model.can_generate()


def is_causal(model: PretrainedModel) -> bool:
    return type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def check_twins(dense: str, pruned: str) -> None:
    """Raise unless the two models have the same class, sizes and labels."""
    first, second = load_config(dense), load_config(pruned)
    kinds = [resolve_class(config, None).__name__ for config in (first, second)]
    if kinds[0] != kinds[1]:
        raise ASPError(f"{dense} is a {kinds[0]}, but {pruned} is a {kinds[1]}.")
    if difference := first_difference(json.loads(first.to_json_string(use_diff=False)), second):
        raise ASPError(f"{dense} has {difference}, so it is not the original of {pruned}.")


def first_difference(saved: dict[str, Any], config: PretrainedConfig) -> str | None:
    """Describe the first setting that makes `saved` another model, as in `hidden_size 64, not 128`."""
    wanted = json.loads(config.to_json_string(use_diff=False))
    differing = (key for key in _IDENTITY if key in saved and key in wanted and saved[key] != wanted[key])
    return next((f"{name} {saved[name]}, not {wanted[name]}" for name in differing), None)


def new_model(config: PretrainedConfig, model_class: type) -> PretrainedModel:
    """Build a model with random weights. `model_class` may be an `AutoModel...` class."""
    fix_kernel_switches(config)
    model = resolve_class(config, model_class).from_config(config)
    # The metadata in the config describes saved weights, and not these.
    set_metadata(model, None)
    return model


def override(config: PretrainedConfig, overrides: dict[str, Any]) -> PretrainedConfig:
    # How the checkpoint was trained says nothing of how this process runs.
    for name, value in ({"dtype": "float32", "tensor_parallel_degree": 1} | overrides).items():
        if not hasattr(config, name):
            raise ASPError(f"{type(config).__name__} has no setting {name!r}.{nearest(name, vars(config))}")
        setattr(config, name, value)
    if config.dtype not in DTYPES:
        raise ASPError(f"dtype must be one of {', '.join(DTYPES)}, not {config.dtype!r}.")
    return config


def resolve_class(config: PretrainedConfig, wanted: Any) -> type[PretrainedModel]:
    """Return `wanted`, or the class that an `AutoModel...` stands for, or for None the saved class."""
    family = type(config).__name__.removesuffix("Config")
    if wanted is None:
        names = [name.removesuffix("Pipe") for name in config.architectures or ()] or [f"{family}Model"]
    elif isinstance(wanted, type) and issubclass(wanted, PretrainedModel):
        if not isinstance(config, cast(Any, wanted).config_class):
            raise ASPError(f"The checkpoint is a {family} model, which {wanted.__name__} cannot load.")
        return wanted
    elif getattr(wanted, "__name__", "").startswith("AutoModel"):
        names = [family + (wanted.__name__.removeprefix("AutoModel") or "Model")]
    else:
        raise ASPError(f"model_class must be a PaddleNLP model class or AutoModel class, not {wanted!r}.")
    found = getattr(transformers, names[0], None)
    if not (isinstance(found, type) and issubclass(found, PretrainedModel)):
        raise ASPError(f"PaddleNLP has no {names[0]}, so this {family} checkpoint cannot be loaded as one.")
    return found
