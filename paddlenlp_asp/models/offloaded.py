"""Loading a model as it was stored, on the host, so that it takes no more memory than its files do."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel

from ..config import DTYPES
from ..errors import ASPError, naming_write_errors
from ..files import read_json, write_json
from ..masks.arrays import dtype_name, to_host, widen
from ..masks.weights import is_finite
from ..metadata import UNUSED, set_metadata
from ..patches.heads import fix_for_plain_text
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import on_host, release_freed_memory, share_buffers, use_array_as_memory
from ..storage.pickles import named_bfloat16
from ..storage.weights import written_by_torch
from .extras import extras_of, name_files_left, save_extras
from .families import hf_config_in
from .hf_folder import write_like_source
from .pretrained import load_model
from .source import Name, find_folder


def load_offloaded(name: Name, dtype: str | None = None) -> tuple[PretrainedModel, Any]:
    """Return `(model, tokenizer)`. Each weight has its stored dtype, unless `dtype` is given.

    The model runs only inside `evaluating_with(model, fetched)`.
    """
    with on_host():
        model, tokenizer = load_model(name, None, {}, as_stored=True)
    for weight_name, weight in model.named_parameters():
        if dtype and dtype_name(weight) != dtype:
            use_array_as_memory(weight, _converted(dtype, named_bfloat16(to_host(weight)), weight_name))
    share_buffers(model)
    release_freed_memory()
    fix_for_plain_text(model)
    return model, tokenizer


def save_offloaded(
    sparse: SparseModel,
    tokenizer: Any,
    source: Name,
    folder: Path,
    dtype: str | None = None,
    as_paddle: bool = False,
) -> None:
    """Write the model in the format of `source`, with its side files. The model cannot be used afterwards."""
    model, source_folder = sparse.model, find_folder(source)
    with naming_write_errors(folder):
        if source_folder and not as_paddle and is_hugging_face(source_folder):
            write_like_source(sparse, source_folder, folder, partial(_converted, dtype))
            name_files_left(model)
            if dtype:
                config = read_json(folder / "config.json")
                write_json(folder / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})
            return
        unused, metadata = extras_of(model).unused, sparse.metadata()
        matrices = {name: UNUSED for name, array in unused.items() if array.ndim > 1}
        set_metadata(model, replace(metadata, weights=metadata.weights | matrices))
        # PaddleNLP would copy each tensor, but it writes an array as it is.
        arrays = {name: to_host(tensor) for name, tensor in model.state_dict().items()}
        model.save_pretrained(str(folder), state_dict=unused | arrays, safe_serialization=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(str(folder))
        save_extras(model, tokenizer, folder)


def is_hugging_face(folder: Path) -> bool:
    return hf_config_in(folder, written_by_torch(folder)) is not None


def _converted(dtype: str | None, array: np.ndarray, name: str) -> np.ndarray:
    if dtype is None or array.dtype.name not in (*DTYPES, "float64"):
        return array
    with np.errstate(over="ignore"):
        converted = widen(array).astype(dtype)
    if is_finite(array) and not is_finite(converted):
        raise ASPError(f"{name} has a value that is too large for {dtype}. Use --dtype bfloat16 or float32.")
    return converted
