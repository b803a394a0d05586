"""Loading a model as it was stored, on the host, so that it takes no more memory than its files do."""

from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel

from ..checkpoint.weights import open_weights
from ..config import DTYPES
from ..errors import ASPError, naming_write_errors
from ..masks.arrays import dtype_name, to_host, widen
from ..masks.weights import is_finite
from ..patches.offload import back_with, on_host, share_buffers
from .chat_files import copy_chat_files
from .pretrained import load_model
from .source import find_folder


def load_offloaded(name: str, dtype: str | None = None) -> tuple[PretrainedModel, Any]:
    """Return `(model, tokenizer)`. Each weight has its stored dtype, unless `dtype` is given.

    The model runs only inside `evaluating_with(model, fetched)`.
    """
    with on_host():
        model, tokenizer = load_model(name, None, {}, as_stored=True)
    for weight_name, weight in model.named_parameters():
        if dtype and dtype_name(weight) != dtype:
            back_with(weight, _converted(to_host(weight), dtype, weight_name))
    share_buffers(model)
    return model, tokenizer


def stored_dtype(name: str) -> str:
    """Return the dtype of a model's commonest kind of matrix. A config's `dtype` is often wrong."""
    if (folder := find_folder(name)) is None:
        return "float32"
    saved = open_weights(folder)
    matrices = {key: shape for key, shape in saved.shapes.items() if len(shape) == 2} or saved.shapes
    usual = mode(matrices.values())
    found = saved.tensors[next(key for key, shape in matrices.items() if shape == usual)]().dtype.name
    return found if found in DTYPES else "float32"


def save_offloaded(model: PretrainedModel, tokenizer: Any, source: str, folder: Path) -> None:
    """Write the model from its own memory, with the side files of the model `source`."""
    with naming_write_errors(folder):
        # PaddleNLP would copy each tensor, but it writes an array as it is.
        arrays = {name: to_host(tensor) for name, tensor in model.state_dict().items()}
        model.save_pretrained(str(folder), state_dict=arrays, safe_serialization=True)
        if tokenizer is not None:
            tokenizer.save_pretrained(str(folder))
        copy_chat_files(source, folder, generation=model.can_generate())


def _converted(array: np.ndarray, dtype: str, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = widen(array).astype(dtype)
    if is_finite(array) and not is_finite(converted):
        raise ASPError(f"{name} has a value that is too large for {dtype}. Use --dtype bfloat16 or float32.")
    return converted
