"""Loading a PaddleNLP or Hugging Face model. It is never loaded in part."""

import copy
from contextlib import nullcontext
from typing import Any

from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..checkpoint.weights import open_weights
from ..errors import ASPError, first_few, summary
from ..files import read_json
from ..metadata import folder_metadata, model_metadata
from ..patches import hub
from ..patches.kernels import fix_kernel_switches
from ..patches.offload import is_empty, without_weights
from ..pruning.loaded import adopt_masks
from ..pruning.sparse_model import SparseModel
from .config import override, resolve_class, saved_config
from .families import family_to_import, hf_config_in
from .load_state_dict import load_state_dict
from .source import Name, find_folder
from .tokenizer import load_tokenizer, tokenizer_in


def load_pretrained(
    name_or_path: Name, model_class: type | None = None, **config: Any
) -> tuple[PretrainedModel, Any]:
    """Return `(model, tokenizer)` from a folder or a hub name. The source is never written to.

    `model_class` is a PaddleNLP model class or an `AutoModel...` class; the default is the class that was
    saved. Keywords override the model's config, `config=` replaces it, and `dtype` is float32 unless given.
    The model is in evaluation mode. The tokenizer is None if the checkpoint has none.
    A missing backbone weight is an error. A sparse model keeps its masks under `decorate`.
    """
    return load_model(name_or_path, model_class, config, as_stored=False)


def load_model(
    name_or_path: Name, model_class: type | None, config: dict[str, Any], as_stored: bool
) -> tuple[PretrainedModel, Any]:
    """With `as_stored`, each parameter takes over its saved array and its dtype."""
    folder = find_folder(name_or_path)
    weights = open_weights(folder) if folder else None
    settings = saved_config(name_or_path, folder, weights.from_torch if weights else None)
    saved_class = (settings.architectures or [""])[0].removesuffix("Pipe")
    saved_labels = settings.num_labels
    if "config" in config:
        settings = copy.deepcopy(config.pop("config"))
        config = {"dtype": settings.dtype, "tensor_parallel_degree": settings.tensor_parallel_degree} | config
    built = resolve_class(override(settings, config), model_class)
    weights = weights or open_weights(hub.weights_folder(built, str(name_or_path), settings))
    tensors = weights.tensors
    if saved := hf_config_in(folder, weights.from_torch):
        tensors = family_to_import(saved).import_tensors(tensors, saved)
        weights.tensors.clear()
    tokenizer = tokenizer_in(folder) if folder else load_tokenizer(name_or_path)

    fix_kernel_switches(settings)
    try:
        with without_weights() if as_stored else nullcontext():
            model = built.from_config(settings)
    except (TypeError, ValueError, AssertionError, ZeroDivisionError) as error:
        cause = summary(error) or "its sizes do not fit together"
        raise ASPError(f"The config of {name_or_path} makes no {built.__name__}: {cause}") from error
    same_head = built.__name__.removesuffix("Pipe") == saved_class and settings.num_labels == saved_labels
    unused = load_state_dict(model, tensors, str(name_or_path), keeps_head=same_head)
    # With a class or a depth of their own, callers mean to leave weights out.
    if unused and model_class is None and "num_hidden_layers" not in config:
        logger.warning(f"By its config, {name_or_path} is a {built.__name__} without {first_few(unused)}.")
    for weight in filter(is_empty, model.parameters()):
        weight.initialize()
    if folder and model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config.update(**read_json(folder / "generation_config.json"))
    model.eval()
    metadata = folder_metadata(folder) if folder else model_metadata(model)
    if metadata and metadata.latent:
        # The checkpoint holds a recipe's dense, latent weights. Pruning gives the model that they stand for.
        SparseModel(model, metadata.settings).apply_masks()
    if metadata:
        adopt_masks(model, metadata, str(name_or_path))
    return model, tokenizer
