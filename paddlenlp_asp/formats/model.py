"""A model in another runtime's format. Sparse kernels take dense weights with zeros, and pack them."""

import re
from contextlib import suppress
from dataclasses import replace
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..config import DTYPES, ASPConfig
from ..errors import ASPError
from ..files import read_json, write_json
from ..lora.merging import load_merged
from ..masks.arrays import to_host
from ..metadata import model_metadata, set_metadata, settings_of
from ..models.config import load_config, resolve_class
from ..models.extras import save_extras, save_unused, translate_generation
from ..models.families import family_of, family_to_export
from ..models.paddle_folder import write_paddle_folder
from ..models.pretrained import load_pretrained
from ..models.source import Name, find_folder
from ..patches.kernels import GPU_KERNELS
from ..pruning.names import FUSIONS, first_match
from ..pruning.sparse_model import SparseModel
from ..storage.weights import open_weights
from .graph import Graph, can_be_a_graph, naming_conversion_errors, write_inference
from .hf import hf_config, write_hf
from .onnx import write_onnx
from .tokenizer import write_tokenizer

# These change a model's layout or need a GPU, but do not change what it computes.
_TRAINING_SWITCHES = (*FUSIONS, *GPU_KERNELS, "use_fast_layer_norm", "sequence_parallel", "recompute")


def load_for_export(
    name: Name, format: str, adapter: Name | None, pattern: dict[str, Any]
) -> tuple[SparseModel, Any, str]:
    """Return the model without its training switches, its tokenizer, and the dtype that it is stored in."""
    config = load_config(name)
    if not adapter:
        check_class(resolve_class(config, None), config, format)
    saved = open_weights(folder) if (folder := find_folder(name)) else None
    dtype, names = (saved.usual_dtype(), list(saved.shapes)) if saved else ("float32", [])
    del saved
    switches = {switch: False for switch in _TRAINING_SWITCHES if getattr(config, switch, False)}
    model, tokenizer = (
        load_merged(name, adapter, switches) if adapter else load_pretrained(name, None, **switches)
    )
    check_class(type(model), model.config, format)
    settings = _for_unfused_weights(settings_of(model_metadata(model), pattern), model, names)
    return SparseModel(model, settings), tokenizer, dtype if dtype in DTYPES else "float32"


def write_model(sparse: SparseModel, tokenizer: Any, folder: Path, format: str, dtype: str) -> bool:
    """Write the model with its side files. Return whether its tokenizer could be written too."""
    model, is_sparse = sparse.model, not sparse.dense_weights()
    _check_range(model, dtype)
    set_metadata(model, sparse.metadata() if is_sparse else None)
    if format == "hf":
        write_hf(model, folder, dtype, sparse if is_sparse else None)
    elif format == "paddle":
        _write_paddle(model, tokenizer, folder, dtype)
        return tokenizer is not None
    else:
        with naming_conversion_errors(model):
            (write_onnx if format == "onnx" else write_inference)(Graph(model, tokenizer), folder, dtype)
        model.config.to_json_file(str(folder / "model_config.json"))
        if format == "onnx":
            _write_config_for_transformers(model, folder)
        save_unused(model, folder)
    has_tokenizer = _write_tokenizer(tokenizer, model, folder, format)
    save_extras(model, tokenizer, folder)
    if format == "hf":
        translate_generation(folder, model.config)
    return has_tokenizer


def check_class(model_class: type, config: Any, format: str) -> None:
    if format == "hf":
        family_to_export(model_class.__name__)
    elif format != "paddle" and not can_be_a_graph(model_class, config):
        raise ASPError(
            f"Only BERT-like models export as a graph, not a {model_class.__name__}: use --format hf."
        )
    elif format == "inference" and (family := family_of(config)) and not family.runs_in_paddle_inference:
        raise ASPError(f"Paddle Inference cannot run {family.title}: use --format onnx.")


def _write_paddle(model: PretrainedModel, tokenizer: Any, folder: Path, dtype: str) -> None:
    weights = model.state_dict()
    for name, weight in weights.items():
        if weight.is_floating_point():
            weights[name] = weight.astype(dtype)
    write_paddle_folder(model, tokenizer, weights, folder)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"dtype": dtype})


def _write_config_for_transformers(model: PretrainedModel, folder: Path) -> None:
    """optimum and sentence-transformers need it beside the graph. Some models have no such form."""
    with suppress(ASPError):
        family = family_to_export(kind := type(model).__name__)
        write_json(folder / "config.json", hf_config(model.config, kind, family))


def _write_tokenizer(tokenizer: Any, model: PretrainedModel, folder: Path, format: str) -> bool:
    if tokenizer is None:
        return False
    try:
        if format == "inference":
            tokenizer.save_pretrained(str(folder))
        else:
            write_tokenizer(tokenizer, model.config, folder)
    except ASPError as error:
        # The weights are worth having all the same.
        logger.warning(f"{error} Take the tokenizer from the original model.")
        return False
    return True


def _for_unfused_weights(settings: ASPConfig, model: PretrainedModel, stored_names: list[str]) -> ASPConfig:
    """Replace each glob that matched a fused weight with the names of its parts, which the export holds."""
    saved_names = {name: name for name, weight in model.state_dict().items() if weight.ndim > 1}
    # A saved config does not always say that its weights were fused.
    for parts, fused in FUSIONS.values():
        if any(fused in name for name in stored_names):
            saved_names = {name: re.sub(parts, fused, saved) for name, saved in saved_names.items()}

    def resolved(globs: tuple[str, ...]) -> tuple[str, ...]:
        result = []
        for glob in globs:
            matches = [name for name, saved in saved_names.items() if first_match((glob,), [name, saved])]
            finds_all = all(first_match((glob,), [name]) for name in matches)
            result += [glob] if finds_all else [escape(name) for name in matches]
        return tuple(result)

    return replace(settings, include=resolved(settings.include), exclude=resolved(settings.exclude))


def _check_range(model: PretrainedModel, dtype: str) -> None:
    largest = np.finfo("float16" if dtype == "float16" else "float32").max
    for name, weight in model.named_parameters():
        if not (size := abs(to_host(weight)).max()) <= largest:
            remedy = " Use --dtype bfloat16 or float32." if np.isfinite(size) else ""
            raise ASPError(f"{name} has the value {size:g}, which is not finite in {dtype}.{remedy}")
