"""Loading a PaddleNLP or Hugging Face model. It is never loaded in part."""

import copy
from pathlib import Path

from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import ASPError, summary
from ..files import Json, user_path
from ..lora.prefix import check_prefixes
from ..metadata import folder_metadata, keep_transformers_out, model_metadata
from ..patches import hub
from ..patches.heads import resize_heads_too
from ..patches.kernels import fix_kernel_switches
from ..pruning.metadata_checks import adopt_masks
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import build_without_weights, is_empty
from ..storage.side_files import UNUSED_TENSORS
from ..storage.weights import open_own_tensors, open_weights
from .config import override, resolve_class, saved_class_name, saved_config
from .extras import load_extras
from .families import family_of, family_to_import, fix_arithmetic, hf_config_in
from .load_state_dict import load_state_dict
from .origin import origin_of
from .source import Name, find_folder
from .tokenizer import load_tokenizer, tokenizer_in


def load_pretrained(
    name_or_path: Name, model_class: type | None = None, **config: object
) -> tuple[PretrainedModel, PretrainedTokenizerBase | None]:
    """Load a PaddleNLP or Hugging Face model and its tokenizer. The source is never written to.

    A missing backbone weight is an error, and a new head starts from random values. A tensor that the saved
    class does not use is kept, and saved with the model. A sparse model keeps its masks under `decorate`.

    Args:
        name_or_path: The model's folder, or its name on Hugging Face or on PaddleNLP's hub.
        model_class: A PaddleNLP model class or an `AutoModel...` class. The default is the saved class.
        **config: Settings that override the model's config, such as `num_labels=3`. `dtype` is float32
            unless it is given. `config=` replaces the whole config.

    Returns:
        The model in evaluation mode, and its tokenizer, which is None if the checkpoint has none.
    """
    return load_model(name_or_path, model_class, config, as_stored=False)


def load_model(
    name: Name, model_class: type | None, overrides: Json, as_stored: bool
) -> tuple[PretrainedModel, PretrainedTokenizerBase | None]:
    """Load as `load_pretrained` does. With `as_stored`, each parameter takes its saved array and dtype."""
    folder = _folder_with_weights(name, model_class)
    weights = open_weights(folder) if folder else None
    from_torch = weights.from_torch if weights else None
    saved = saved_config(name, folder, from_torch)
    hf_config = hf_config_in(folder, from_torch)
    config = _with_overrides(saved, overrides)
    built_class = resolve_class(config, model_class)
    saved_class = saved_class_name(saved)

    if folder and weights:
        tensors = weights.tensors
        if hf_config:
            tensors = family_to_import(hf_config).import_tensors(tensors, hf_config, saved_class)
            if origin_of(config):
                origin_of(config)["has_pooler"] = "pooler.dense.weight" in tensors
        if (folder / UNUSED_TENSORS).is_file():
            tensors |= open_own_tensors(folder / UNUSED_TENSORS) | tensors
        tokenizer = tokenizer_in(folder)
    else:
        tensors = open_weights(hub.weights_folder(built_class, str(name), config)).tensors
        tokenizer = load_tokenizer(name)

    model = _build(built_class, config, as_stored, name)
    class_name = built_class.__name__.removesuffix("Pipe")
    model.config.architectures = [class_name]
    has_own_head = class_name == saved_class
    if not saved_class:
        # Only the weights show that there is a trained head.
        has_own_head = "classifier.weight" in tensors or "score.weight" in tensors
    keeps_head = has_own_head and config.num_labels == saved.num_labels
    unused = load_state_dict(model, tensors, str(name), keeps_head, as_stored)
    # With a class or a depth of their own, callers mean to leave weights out.
    is_same_class = model_class is None or has_own_head or class_name == f"{saved_class}3DAuto"
    if not is_same_class or _depth(config) != _depth(saved):
        unused = {}
    load_extras(model, folder, unused, same_head=saved_class in (class_name, ""))
    model.asp_extras.is_imported = bool(hf_config)
    _finish(model, folder, name)
    return model, tokenizer


def _folder_with_weights(name: Name, model_class: type | None) -> Path | None:
    """Find the model's folder, and reject one that cannot be computed before its weights are downloaded."""
    folder = find_folder(name, weights=False)
    if folder is None or user_path(name).is_dir():
        return folder
    resolve_class(saved_config(name, folder), model_class)
    return find_folder(name)


def _with_overrides(saved: PretrainedConfig, overrides: Json) -> PretrainedConfig:
    """Return a changed copy of the saved config, or of the caller's own under the key `config`."""
    config = overrides.pop("config", saved)
    if config is not saved:
        # `override` would reset these two.
        overrides = {
            "dtype": config.dtype,
            "tensor_parallel_degree": config.tensor_parallel_degree,
        } | overrides
    return override(copy.deepcopy(config), overrides)


def _depth(config: PretrainedConfig) -> int | None:
    return getattr(config, "num_hidden_layers", None)


def _build(
    model_class: type[PretrainedModel], config: PretrainedConfig, as_stored: bool, name: Name
) -> PretrainedModel:
    """Build the model. With `as_stored`, its weights get no memory if its class allows that."""
    fix_kernel_switches(config)
    try:
        # Some other classes compute with their weights, or change their layers, while they initialise them.
        if as_stored and (family_of(config) or model_class.__name__.endswith("ForCausalLM")):
            return build_without_weights(model_class, config)
        return model_class.from_config(config)
    except (TypeError, ValueError, AssertionError, ZeroDivisionError) as error:
        cause = summary(error) or "its sizes do not fit together"
        raise ASPError(f"The config of {name} makes no {model_class.__name__}: {cause}") from error


def _finish(model: PretrainedModel, folder: Path | None, name: Name) -> None:
    """Make a model that has its saved weights ready for use, with this package's fixes and its masks."""
    for weight in filter(is_empty, model.parameters()):
        weight.initialize()
    keep_transformers_out(model.config)
    check_prefixes()
    fix_arithmetic(model)
    resize_heads_too(model)
    model.eval()
    metadata = folder_metadata(folder) if folder else model_metadata(model)
    if not metadata:
        return
    if metadata.latent:
        # The checkpoint holds a recipe's dense, latent weights. Pruning gives the model that they stand for.
        SparseModel(model, metadata.settings).apply_masks()
    adopt_masks(model, metadata, str(name))
