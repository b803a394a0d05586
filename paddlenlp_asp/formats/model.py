"""A model in another runtime's format. Sparse kernels take dense weights with zeros, and pack them."""

import glob
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import ml_dtypes
import numpy as np
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger

from ..config import DTYPES
from ..errors import ASPError, summary
from ..files import Json, read_json, write_json
from ..lora.merging import load_merged
from ..masks.arrays import to_host
from ..metadata import model_metadata, set_metadata, settings_of
from ..models.config import load_config, resolve_class
from ..models.extras import save_extras, save_unused, translate_generation
from ..models.families import family_of, family_to_export
from ..models.paddle_folder import write_paddle_folder
from ..models.pretrained import load_model
from ..models.source import Name, find_folder
from ..patches.kernels import GPU_KERNELS
from ..pruning.names import FUSIONS
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import share_memory
from ..storage.weights import open_weights
from .accounting import fused_names
from .graph import Graph, can_be_a_graph
from .hf import hf_config, write_hf
from .inference import write_inference
from .onnx import write_onnx
from .tokenizer import write_tokenizer

# These change a model's layout or need a GPU, but do not change what it computes.
_TRAINING_SWITCHES = (*FUSIONS, *GPU_KERNELS, "use_fast_layer_norm", "sequence_parallel", "recompute")


def load_for_export(
    name: Name, format: str, adapter: Name | None, overrides: Json
) -> tuple[SparseModel, PretrainedTokenizerBase | None, str]:
    """Return the model without its training switches, its tokenizer, and the dtype that it is stored in.

    `overrides` are settings of `ASPConfig` that replace the model's own.
    """
    config = load_config(name)
    stored_dtype, stored_names = _stored_weights(name)
    switches = {switch: False for switch in _TRAINING_SWITCHES if getattr(config, switch, False)}
    if adapter:
        model, tokenizer = load_merged(name, adapter, switches)
    else:
        # Fail before the slow load. An adapter may bring another class.
        check_class(config, format)
        # This spares the random start, which takes longer than reading the weights.
        model, tokenizer = load_model(name, None, switches, as_stored=True)
        for weight in model.parameters():
            share_memory(weight, weight.astype("float32"))
    check_class(model.config, format)

    # A saved config does not always say that its weights were fused, so their names decide.
    matrices = [name for name, weight in model.state_dict().items() if weight.ndim > 1]
    fused = fused_names(matrices, stored_names)
    settings = settings_of(model_metadata(model), overrides)
    settings = replace(
        settings,
        include=_unfused_globs(settings.include, fused),
        exclude=_unfused_globs(settings.exclude, fused),
    )
    return SparseModel(model, settings), tokenizer, stored_dtype


def _stored_weights(name: Name) -> tuple[str, list[str]]:
    """Return the dtype that a model's export gets by default, and the names in its weights files."""
    folder = find_folder(name)
    if not folder:
        return "float32", []
    saved = open_weights(folder)
    dtype = saved.usual_dtype()
    if dtype not in DTYPES:
        dtype = "float32"
    return dtype, list(saved.shapes)


def _unfused_globs(patterns: tuple[str, ...], fused: dict[str, str]) -> tuple[str, ...]:
    """Replace each glob that matched a fused weight with the names of its parts, which the export holds."""
    unfused = []
    for pattern in patterns:
        parts = [name for name in fused if fnmatchcase(fused[name], pattern)]
        matches = [name for name in fused if fnmatchcase(name, pattern)]
        if set(parts).issubset(matches):
            unfused.append(pattern)
        else:
            unfused += map(glob.escape, {*parts, *matches})
    return tuple(unfused)


def check_class(config: PretrainedConfig, format: str) -> None:
    """Raise unless the class of model that `config` names can be written in `format`."""
    kind = resolve_class(config, None).__name__
    family = family_of(config)
    if format == "hf":
        family_to_export(kind)
    elif format != "paddle" and not can_be_a_graph(config):
        raise ASPError(f"Only BERT-like models export as a graph, not a {kind}: use --format hf.")
    elif format == "inference" and family and not family.runs_in_paddle_inference:
        raise ASPError(f"Paddle Inference cannot run {family.title}: use --format onnx.")


def write_model(
    sparse: SparseModel, tokenizer: PretrainedTokenizerBase | None, folder: Path, format: str, dtype: str
) -> bool:
    """Write the model with its side files. Return whether its tokenizer could be written too."""
    model = sparse.model
    _check_range(model, dtype)
    if sparse.dense_weights():
        pruned = None
        set_metadata(model, None)
    else:
        pruned = sparse
        set_metadata(model, sparse.metadata())
    if format == "paddle":
        _write_paddle(model, tokenizer, folder, dtype)
        return tokenizer is not None

    if format == "hf":
        write_hf(model, folder, dtype, pruned)
    else:
        _write_graph(model, tokenizer, folder, format, dtype)
    has_tokenizer = False
    if tokenizer is not None:
        try:
            if format == "inference":
                tokenizer.save_pretrained(folder)
            else:
                write_tokenizer(tokenizer, model.config, folder)
            has_tokenizer = True
        except ASPError as error:
            # The weights are worth having all the same.
            logger.warning(f"{error} Take the tokenizer from the original model.")
    save_extras(model, tokenizer, folder)
    if format == "hf":
        translate_generation(folder, model.config)
    return has_tokenizer


def _check_range(model: PretrainedModel, dtype: str) -> None:
    """Raise if a weight is not finite, or would not be in `dtype`."""
    limit = float(ml_dtypes.finfo(dtype).max)
    for name, weight in model.named_parameters():
        peak = abs(to_host(weight)).max()
        if not peak <= limit:
            remedy = " Use --dtype bfloat16 or float32." if np.isfinite(peak) else ""
            raise ASPError(f"{name} has the value {peak:g}, which is not finite in {dtype}.{remedy}")


def _write_paddle(
    model: PretrainedModel, tokenizer: PretrainedTokenizerBase | None, folder: Path, dtype: str
) -> None:
    weights = model.state_dict()
    for name, weight in weights.items():
        if weight.is_floating_point():
            weights[name] = weight.astype(dtype)
    write_paddle_folder(model, tokenizer, weights, folder)
    # PaddleNLP writes the dtype of the model itself, which is float32.
    config = folder / "config.json"
    write_json(config, read_json(config) | {"dtype": dtype})


def _write_graph(
    model: PretrainedModel, tokenizer: PretrainedTokenizerBase | None, folder: Path, format: str, dtype: str
) -> None:
    """Write an encoder for ONNX or for Paddle Inference, with its configs and its unused tensors."""
    write = write_onnx if format == "onnx" else write_inference
    try:
        write(Graph(model, tokenizer), folder, dtype)
    except (ASPError, OSError, MemoryError):
        raise
    except Exception as error:  # a model's own code may raise anything on a graph's symbolic shapes
        # Paddle puts the model's own traceback before the cause.
        cause = summary(Exception(str(error).rpartition("<--- HERE")[2].rpartition("\n\n    ")[2]))
        raise ASPError(f"This {type(model).__name__} cannot become a graph: {cause}") from error
    model.config.to_json_file(folder / "model_config.json")
    save_unused(model, folder)
    if format == "onnx":
        # optimum and sentence-transformers need this config. Some models have no such form.
        with suppress(ASPError):
            write_json(folder / "config.json", hf_config(model))
