"""A checkpoint's model config, and the class that it calls for."""

import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from paddlenlp import transformers
from paddlenlp.transformers import AutoConfig, PretrainedConfig, PretrainedModel

from ..config import DTYPES
from ..errors import ASPError, nearest
from ..files import read_optional_json
from ..metadata import set_metadata
from ..patches.kernels import fix_kernel_switches
from .families import family_of, fix_arithmetic, hf_config_in, imported_config
from .families.base import SIZES
from .families.encoder import WITH_SEGMENTS
from .origin import origin_of
from .source import Name, check_has_config, find_folder
from .tokenizer import PROBE, saved_tokenizer

# Two configs that differ in one of these describe different models or tasks.
_SHAPES = ("vocab_size", *SIZES, "num_key_value_heads", "head_dim")
_IDENTITY = ("model_type", *_SHAPES, "rope_theta", "hidden_act", "id2label")


def load_config(name_or_path: Name) -> PretrainedConfig:
    """Return the config of a PaddleNLP or Hugging Face model, without downloading its weights."""
    folder = find_folder(name_or_path, weights=False)
    return override(saved_config(name_or_path, folder, None), {})


def saved_config(name: Name, folder: Path | None, from_torch: bool | None) -> PretrainedConfig:
    if folder:
        check_has_config(name, folder)
    if saved := hf_config_in(folder, from_torch):
        return imported_config(saved)
    try:
        config = _config_class(folder).from_pretrained(str(folder or name))
    except ASPError:
        raise
    except (OSError, ValueError, AssertionError) as error:
        raise ASPError(f"Cannot read the config of {name}: {str(error).splitlines()[0]}") from None
    if not isinstance(config, PretrainedConfig):
        raise ASPError(f"The config of {name} names no model_type.")
    return config


def _config_class(folder: Path | None) -> Any:
    """Go by the saved class, because `AutoConfig` does not know all of PaddleNLP's own families."""
    saved = read_optional_json(folder / "config.json") if folder else {}
    names = saved.get("architectures") if isinstance(saved.get("architectures"), list) else []
    classes = list(_model_classes())
    named = [cls.config_class for cls in classes if cls.__name__ in names] if names else []
    known = [cls for cls in (*named, *(cls.config_class for cls in classes)) if cls and cls.model_type]
    return next((cls for cls in known if cls.model_type == saved.get("model_type")), AutoConfig)


def _model_classes(base: Any = PretrainedModel) -> Iterator[Any]:
    """Yield this package's model classes and all of PaddleNLP's, some of which it does not export."""
    for cls in base.__subclasses__():
        if cls.__module__.startswith(("paddlenlp.", "paddlenlp_asp.")):
            yield cls
            yield from _model_classes(cls)


def is_encoder(config: PretrainedConfig) -> bool:
    """Return whether the model reads a text as a whole, with special tokens around it."""

    def has(head: str) -> bool:
        return hasattr(transformers, type(config).__name__.removesuffix("Config") + head)

    is_named_so = any(name in config.model_type for name in ("bert", "ernie", "electra"))
    # GPT-J, a decoder, has a head for questions too.
    answers = has("ForQuestionAnswering") and not has("ForCausalLM")
    return is_named_so or has("ForMaskedLM") or has("ForMultipleChoice") or answers


def input_names(config: PretrainedConfig) -> set[str]:
    """Return the names of the arguments that the saved class takes."""
    return set(inspect.signature(resolve_class(config, None).forward).parameters)


def text_inputs(config: PretrainedConfig) -> list[str]:
    """Return what a tokenizer must give the model. For an imported one, that is as in `transformers`."""
    if origin_of(config) and (family := family_of(config)):
        return list(family.model_inputs)
    unused = set() if getattr(config, "type_vocab_size", 1) else {"token_type_ids"}
    return [name for name in WITH_SEGMENTS if name in input_names(config) - unused]


def longest_input(config: PretrainedConfig) -> int:
    """Return how many tokens the model has positions for."""
    # XLNet says -1 for no limit.
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or sys.maxsize
    # These count their positions from behind the padding token's id.
    is_offset = config.model_type in ("roberta", "xlm-roberta", "mpnet")
    return positions - config.pad_token_id - 1 if is_offset else positions


def is_backbone(model: Any) -> bool:
    """Return whether `model` has no head, so that it gives embeddings and not logits."""
    return isinstance(model, PretrainedModel) and model.base_model is model and not model.can_generate()


def is_causal(model: PretrainedModel) -> bool:
    return type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def check_original(dense: Name, pruned: PretrainedConfig, kind: str, tokenizer: Any) -> None:
    """Raise unless the model `dense` has the pruned model's class, sizes, labels and tokenizer."""
    config = load_config(dense)
    own = (config.architectures or [kind])[0].removesuffix("Pipe")
    # Some of PaddleNLP's classes have two names.
    if getattr(getattr(transformers, own, None), "__name__", own) != kind:
        raise ASPError(f"{dense} is a {own}, but the pruned model is a {kind}.")
    if difference := first_difference(json.loads(config.to_json_string(use_diff=False)), pruned):
        raise ASPError(f"{dense} has {difference}, so it is not the original of the pruned model.")
    if tokenizer is not None and (other := saved_tokenizer(dense)) is not None:
        same_ids = other.encode(PROBE)["input_ids"] == tokenizer.encode(PROBE)["input_ids"]
        if not (same_ids and other.get_vocab() == tokenizer.get_vocab()):
            raise ASPError(f"{dense} has another tokenizer than the pruned model, so it is not its original.")


def first_difference(saved: dict[str, Any], config: PretrainedConfig) -> str | None:
    """Describe the first setting that makes `saved` another model, as in `hidden_size 64, not 128`."""
    wanted = json.loads(config.to_json_string(use_diff=False))
    differing = (key for key in _IDENTITY if key in saved and key in wanted and saved[key] != wanted[key])
    return next((f"{name} {saved[name]}, not {wanted[name]}" for name in differing), None)


def new_model(config: PretrainedConfig, model_class: type) -> PretrainedModel:
    """Build a model with random weights. `model_class` may be an `AutoModel...` class."""
    fix_kernel_switches(config)
    model = resolve_class(config, model_class).from_config(config)
    fix_arithmetic(model)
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
    unexported = (cls for cls in _model_classes() if cls.__name__ == names[0])
    found = getattr(transformers, names[0], None) or next(unexported, None)
    if not (isinstance(found, type) and issubclass(found, PretrainedModel)):
        raise ASPError(f"PaddleNLP has no {names[0]}, so this {family} checkpoint cannot be loaded as one.")
    return found
