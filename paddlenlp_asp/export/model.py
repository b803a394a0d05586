"""A model in another runtime's format. Sparse kernels take dense weights with zeros, and pack them."""

import re
from dataclasses import replace
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ..config import ASPConfig
from ..errors import ASPError, first_few, naming_write_errors
from ..masks.arrays import to_host
from ..metadata import model_metadata, set_metadata, with_defaults_from
from ..models.chat_files import copy_chat_files
from ..models.config import load_config
from ..models.pretrained import load_pretrained
from ..patches.kernels import GPU_KERNELS
from ..pruning.names import first_match
from ..pruning.sparse_model import SparseModel
from .graph import require_onnx, write_inference, write_onnx
from .hf import write_hf
from .tokenizer import write_tokenizer

_FUSIONS = {
    "fuse_attention_qkv": (r"\b[qkv]_proj\b", "qkv_proj"),
    "fuse_attention_ffn": (r"\b(gate|up)_proj\b", "gate_up_fused_proj"),
}
# These change a model's layout or need a GPU, but do not change what it computes.
_TRAINING_SWITCHES = (*_FUSIONS, *GPU_KERNELS, "use_fast_layer_norm", "sequence_parallel", "recompute")


def export(name: str, folder: Path, format: str, dtype: str, given: dict[str, Any], allow_dense: bool) -> str:
    """Export the model `name` into `folder`, and return a few words on what was exported."""
    if format == "onnx":
        require_onnx(dtype)
    config = load_config(name)
    switches = {switch: False for switch in _TRAINING_SWITCHES if getattr(config, switch, False)}
    model, tokenizer = load_pretrained(name, None, **switches)
    settings = ASPConfig.parse(**with_defaults_from(model_metadata(model), given))
    sparse = SparseModel(model, _for_unfused_weights(settings, list(model.state_dict())))
    dense = sparse.dense_weights()
    if dense and not allow_dense:
        raise ASPError(
            f"{name} is not {sparse.pattern} sparse: {first_few(dense)}. Prune it first, give its --pattern "
            "or --exclude, or pass --allow_dense."
        )
    _check_range(model, dtype)
    set_metadata(model, None if dense else sparse.metadata())
    with naming_write_errors(folder):
        if format == "hf":
            write_hf(model, folder, dtype, None if dense else sparse)
        else:
            (write_onnx if format == "onnx" else write_inference)(model, folder, dtype)
        with_tokenizer = _write_tokenizer(tokenizer, model, folder, format)
        copy_chat_files(name, folder, generation=format == "hf" and model.can_generate())
    weights = "a dense model" if dense else f"{len(sparse.chosen)} {sparse.pattern} weights"
    return weights if with_tokenizer else f"{weights} without a tokenizer"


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


def _for_unfused_weights(settings: ASPConfig, names: list[str]) -> ASPConfig:
    """Replace each glob that matched a fused weight with the names of its parts, which the export holds."""
    saved_names = dict(zip(names, names, strict=True))
    # A saved config does not always say that its weights were fused.
    for parts, fused in _FUSIONS.values():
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
