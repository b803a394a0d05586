"""A model in another runtime's format. Sparse kernels take dense weights with zeros, and pack them."""

import copy
import re
from dataclasses import dataclass, field, replace
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..checkpoint.weights import Reader, open_weights
from ..config import DTYPES, ASPConfig
from ..errors import ASPError, first_few, naming_write_errors
from ..files import user_path
from ..masks.arrays import to_host
from ..metadata import model_metadata, set_metadata, with_defaults_from
from ..models.carried import (
    carried_by,
    chosen_generation,
    save_carried,
    save_unused,
    translate_generation,
)
from ..models.config import load_config, resolve_class
from ..models.families import family_to_export, fix_arithmetic
from ..models.load_state_dict import load_state_dict
from ..models.pretrained import load_pretrained
from ..models.source import find_folder
from ..models.tokenizer import tokenizer_in
from ..patches.kernels import GPU_KERNELS
from ..pruning.names import FUSIONS, first_match
from ..pruning.sparse_model import SparseModel
from ..scripting.samples import Samples
from .adapter import load_merged
from .graph import check_graph_class, naming_conversion_errors, write_inference
from .hf import write_hf
from .onnx import require_onnx, write_onnx
from .tokenizer import write_tokenizer
from .verify import verify

# Runtimes that look through a folder for an .onnx file do not find this one.
REJECTED = "model.onnx.rejected"
# These change a model's layout or need a GPU, but do not change what it computes.
_TRAINING_SWITCHES = (*FUSIONS, *GPU_KERNELS, "use_fast_layer_norm", "sequence_parallel", "recompute")


@dataclass(frozen=True)
class Calibration:
    """The text for an export in INT8."""

    text: Samples
    count: int
    length: int | None


@dataclass(frozen=True)
class Request:
    name: str
    format: str
    dtype: str | None = None
    """None is the type that the model is stored in."""
    pattern: dict[str, Any] = field(default_factory=dict)
    """The settings that replace those in the model's metadata."""
    allow_dense: bool = False
    adapter: str | None = None
    int8: Calibration | None = None


@dataclass(frozen=True)
class Exported:
    summary: str
    report: str
    """On INT8."""
    is_poor: bool
    """Whether the INT8 file is too far from the float model to ship, and so has the name `REJECTED`."""


def export(request: Request, folder: Path) -> Exported:
    """Export a model into `folder`."""
    name, format, config = request.name, request.format, load_config(request.name)
    if format == "onnx":
        require_onnx(request.dtype)
    if not request.adapter:
        _check_class(resolve_class(config, None), config, format)
    stored_dtype, stored_names = _as_stored(name)
    dtype = request.dtype or stored_dtype
    if request.int8 or (format, dtype) == ("onnx", "bfloat16"):
        # The quantizer starts from float32. ONNX runtimes lack bfloat16 kernels, and float16 its range.
        dtype = "float32"
    model, tokenizer = _load(request, config)
    _check_class(type(model), model.config, format)
    settings = ASPConfig.parse(**with_defaults_from(model_metadata(model), request.pattern))
    sparse = SparseModel(model, _for_unfused_weights(settings, model, stored_names))
    dense = sparse.dense_weights()
    if dense and not request.allow_dense:
        raise ASPError(
            f"{name} is not {sparse.pattern} sparse: {first_few(dense)}. Prune it first, give its --pattern "
            "or --exclude, or pass --allow_dense."
        )
    _check_range(model, dtype)
    int8, report, is_poor = request.int8, "", False
    samples = int8.text.take(tokenizer, model.config, int8.count, int8.length) if int8 else []
    set_metadata(model, None if dense else sparse.metadata())
    with naming_write_errors(folder):
        if format == "hf":
            write_hf(model, folder, dtype, None if dense else sparse)
        else:
            with naming_conversion_errors(model):
                (write_onnx if format == "onnx" else write_inference)(model, folder, dtype)
        if int8:
            # It imports onnxruntime, which only this format needs.
            from .quantization import quantize

            dtype, (report, is_poor) = "int8", quantize(folder / "model.onnx", model, samples)
            if not dense:
                _check_written(folder / "model.onnx", sparse)
            if is_poor:
                (folder / "model.onnx").rename(folder / REJECTED)
        with_tokenizer = _write_tokenizer(tokenizer, model, folder, format)
        if format != "hf":
            save_unused(model, folder)
        save_carried(model, tokenizer, folder)
        if format == "hf":
            translate_generation(folder, model.config)
    weights = "a dense model" if dense else f"{len(sparse.chosen)} {sparse.pattern} weights"
    summary = f"{weights}{'' if with_tokenizer else ' without a tokenizer'}, as {format} in {dtype}"
    return Exported(summary, report, is_poor)


def _check_written(path: Path, sparse: SparseModel) -> None:
    pruned = {chosen.name for chosen in sparse.chosen}
    if lost := [found.name for found in verify(path, {}).checked if found.name in pruned and not found.holds]:
        raise ASPError(f"Quantizing lost the pattern of {first_few(lost)}, so the file was not kept.")


def _as_stored(name: str) -> tuple[str, list[str]]:
    """Return the dtype and the names of a model's saved weights."""
    if (folder := find_folder(name)) is None:
        return "float32", []
    saved = open_weights(folder)
    return (dtype if (dtype := saved.usual_dtype()) in DTYPES else "float32"), list(saved.shapes)


def _check_class(model_class: type, config: Any, format: str) -> None:
    if format == "hf":
        family_to_export(model_class.__name__)
    else:
        check_graph_class(model_class, config)


def _load(request: Request, config: Any) -> tuple[PretrainedModel, Any]:
    """Return the model in its plain form, and its tokenizer."""
    switches = {switch: False for switch in _TRAINING_SWITCHES if getattr(config, switch, False)}
    if not request.adapter:
        return load_pretrained(request.name, None, **switches)
    model, tokenizer = load_merged(request.name, request.adapter, switches)
    if any(getattr(model.config, switch) for switch in FUSIONS):
        model = _unfused(model)
    folder = user_path(request.adapter)
    if model.can_generate():
        carried_by(model).generation |= chosen_generation(folder, config)
    own = tokenizer_in(folder)
    return model, tokenizer if own is None else own


def _unfused(fused: PretrainedModel) -> PretrainedModel:
    config = copy.deepcopy(fused.config)
    config.update(dict.fromkeys(FUSIONS, False))
    model = type(fused).from_config(config)
    tensors: dict[str, Reader] = {name: partial(to_host, value) for name, value in fused.state_dict().items()}
    load_state_dict(model, tensors, "The merged model", keeps_head=True)
    fix_arithmetic(model)
    model.asp_carried, model.generation_config = carried_by(fused), fused.generation_config
    model.eval()
    return model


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
