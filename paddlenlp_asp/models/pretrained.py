"""Loading a PaddleNLP or Hugging Face model. It is never loaded in part."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ..errors import ASPError, summary
from ..files import read_json, user_path
from ..lora.prefix import check_prefixes
from ..metadata import folder_metadata, keep_transformers_out, model_metadata
from ..patches import hub
from ..patches.heads import resize_heads_too
from ..patches.kernels import fix_kernel_switches
from ..pruning.metadata_checks import adopt_masks
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import build_without_weights, is_empty
from ..storage.weights import Reader, SavedWeights, open_weights
from . import origin
from .config import override, resolve_class, saved_class_name, saved_config
from .extras import load_extras, unused_tensors_in
from .families import family_of, family_to_import, fix_arithmetic, hf_config_in
from .load_state_dict import load_state_dict
from .source import Name, find_folder
from .tokenizer import load_tokenizer, tokenizer_in

_HEADS = ("classifier.weight", "score.weight")


def load_pretrained(
    name_or_path: Name, model_class: type | None = None, **config: Any
) -> tuple[PretrainedModel, Any]:
    """Return `(model, tokenizer)` from a folder or a hub name. The source is never written to.

    `model_class` is a PaddleNLP model class or an `AutoModel...` class; the default is the class that was
    saved. Keywords override the model's config, `config=` replaces it, and `dtype` is float32 unless given.
    The model is in evaluation mode. The tokenizer is None if the checkpoint has none.
    A missing backbone weight is an error, and a tensor that the saved class does not use goes along with it.
    A sparse model keeps its masks under `decorate`.
    """
    return load_model(name_or_path, model_class, config, as_stored=False)


def load_model(
    name_or_path: Name, model_class: type | None, config: dict[str, Any], as_stored: bool
) -> tuple[PretrainedModel, Any]:
    """With `as_stored`, each parameter takes over its saved array and its dtype."""
    folder = _folder_with_weights(name_or_path, model_class)
    weights = open_weights(folder) if folder else None
    settings = saved_config(name_or_path, folder, weights.from_torch if weights else None)
    saved_class = saved_class_name(settings)
    saved_labels, saved_depth = settings.num_labels, getattr(settings, "num_hidden_layers", None)
    if "config" in config:
        settings = copy.deepcopy(config.pop("config"))
        config = {"dtype": settings.dtype, "tensor_parallel_degree": settings.tensor_parallel_degree} | config
    built = resolve_class(override(settings, config), model_class)
    weights = weights or open_weights(hub.weights_folder(built, str(name_or_path), settings))
    tensors = _in_paddles_layout(weights, folder, settings, saved_class)
    for name, read in unused_tensors_in(folder).items() if folder else ():
        tensors.setdefault(name, read)
    tokenizer = tokenizer_in(folder) if folder else load_tokenizer(name_or_path)

    model = _build(built, settings, as_stored, name_or_path)
    model.config.architectures = [kind := built.__name__.removesuffix("Pipe")]
    # Without `architectures`, only the weights show that there is a trained head.
    has_own_head = kind == saved_class or (not saved_class and any(name in tensors for name in _HEADS))
    unused = load_state_dict(
        model, tensors, str(name_or_path), has_own_head and settings.num_labels == saved_labels, as_stored
    )
    # With a class or a depth of their own, callers mean to leave weights out.
    is_same_model = model_class is None or has_own_head or kind == f"{saved_class}3DAuto"
    if not (is_same_model and getattr(settings, "num_hidden_layers", None) == saved_depth):
        unused = {}
    for weight in filter(is_empty, model.parameters()):
        weight.initialize()
    if folder and model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config.update(**read_json(folder / "generation_config.json"))
    load_extras(folder, model, unused, same_head=saved_class in (kind, ""))
    model.asp_extras.is_imported = bool(hf_config_in(folder, weights.from_torch))
    keep_transformers_out(model.config)
    check_prefixes()
    fix_arithmetic(model)
    resize_heads_too(model)
    model.eval()
    metadata = folder_metadata(folder) if folder else model_metadata(model)
    if metadata and metadata.latent:
        # The checkpoint holds a recipe's dense, latent weights. Pruning gives the model that they stand for.
        SparseModel(model, metadata.settings).apply_masks()
    if metadata:
        adopt_masks(model, metadata, str(name_or_path))
    return model, tokenizer


def _folder_with_weights(name_or_path: Name, model_class: type | None) -> Path | None:
    folder = find_folder(name_or_path, weights=False)
    if folder is None or user_path(os.fspath(name_or_path)).is_dir():
        return folder
    # This rejects a model that cannot be computed, before its weights are downloaded.
    resolve_class(saved_config(name_or_path, folder, None), model_class)
    return find_folder(name_or_path)


def _in_paddles_layout(
    weights: SavedWeights, folder: Path | None, settings: PretrainedConfig, saved_class: str
) -> dict[str, Reader]:
    if not (saved := hf_config_in(folder, weights.from_torch)):
        return weights.tensors
    tensors = family_to_import(saved).import_tensors(weights.tensors, saved, saved_class)
    if source := origin.origin_of(settings):
        setattr(settings, origin.KEY, replace(source, has_pooler="pooler.dense.weight" in tensors).to_dict())
    return tensors


def _build(
    built: type[PretrainedModel], settings: PretrainedConfig, as_stored: bool, name: Name
) -> PretrainedModel:
    fix_kernel_switches(settings)
    # Some other classes compute with their weights, or change their layers, while they initialise them.
    is_lazy = as_stored and (family_of(settings) or built.__name__.endswith("ForCausalLM"))
    try:
        return build_without_weights(built, settings) if is_lazy else built.from_config(settings)
    except (TypeError, ValueError, AssertionError, ZeroDivisionError) as error:
        cause = summary(error) or "its sizes do not fit together"
        raise ASPError(f"The config of {name} makes no {built.__name__}: {cause}") from error
