"""A model in another runtime's format. Sparse kernels take dense weights with zeros, and pack them."""

from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel
from paddlenlp.utils.log import logger

from ...errors import ASPError, first_few
from ...masks.arrays import to_host
from ...pruning.prune import without_pattern
from ...pruning.record import recorded_in_model, write_record
from ...pruning.selection import Selection, select
from ...pruning.settings import Settings, over
from ..chat_files import copy_chat_files
from ..config import load_config
from ..pretrained import load_pretrained
from ..writing import naming_the_file
from .graph import require_onnx, write_inference, write_onnx
from .hf import write_hf
from .tokenizer import write_tokenizer

# How a model trained, which changes its weights' layout or needs a GPU, but not what it computes.
_TRAINING_SWITCHES = (
    "fuse_attention_qkv",
    "fuse_attention_ffn",
    "use_flash_attention",
    "use_fused_rms_norm",
    "use_fused_rope",
    "use_fused_linear",
    "use_fused_dropout_add",
    "use_fast_layer_norm",
    "sequence_parallel",
    "recompute",
)


def export(name: str, folder: Path, format: str, dtype: str, given: dict[str, Any], allow_dense: bool) -> str:
    """Returns a few words on what was exported."""
    if format == "onnx":
        require_onnx(dtype)
    config = load_config(name)
    model, tokenizer = load_pretrained(
        name, None, **{one: False for one in _TRAINING_SWITCHES if getattr(config, one, False)}
    )
    chosen = over(recorded_in_model(model), given)
    globs = {name: _unfused(chosen.get(name, [])) for name in ("include", "exclude")}
    settings = Settings.parse(**chosen | globs)
    selection = _sparse_selection(model, settings, name, allow_dense)
    _check_range(model, dtype)
    write_record(model, settings if selection else None)
    with naming_the_file(folder):
        if format == "hf":
            write_hf(model, folder, dtype, (selection, settings) if selection else None)
        else:
            (write_onnx if format == "onnx" else write_inference)(model, folder, dtype)
        with_tokenizer = _write_tokenizer(tokenizer, model, folder, format)
        copy_chat_files(name, folder, generation=format == "hf" and model.can_generate())
    weights = f"{len(selection.chosen)} {settings.pattern} weights" if selection else "a dense model"
    return weights + " without a tokenizer" * (not with_tokenizer)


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


def _unfused(globs: list[str]) -> list[str]:
    """The export holds fused weights in their parts, and globs must still find them."""
    parts = (
        glob.replace("qkv", "[qkv]").replace("gate_up_fused", part)
        for glob in globs
        for part in ("gate", "up")
    )
    return sorted(set(parts))


def _sparse_selection(
    model: PretrainedModel, settings: Settings, name: str, allow_dense: bool
) -> Selection | None:
    """By the weights themselves, since a config may still speak of a pattern that they have lost."""
    selection = select(model, settings)
    if not (dense := without_pattern(selection, settings.pattern)):
        return selection
    if allow_dense:
        return None
    raise ASPError(
        f"{name} is not {settings.pattern} sparse: {first_few(dense)}. Prune it first, give its --pattern or "
        "--exclude, or pass --allow_dense."
    )


def _check_range(model: PretrainedModel, dtype: str) -> None:
    largest = np.finfo("float16" if dtype == "float16" else "float32").max
    for name, weight in model.named_parameters():
        if not (size := abs(to_host(weight)).max()) <= largest:
            remedy = " Use --dtype bfloat16 or float32." if np.isfinite(size) else ""
            raise ASPError(f"{name} has the value {size:g}, which is not finite in {dtype}.{remedy}")
