"""Writing a model's folder in PaddleNLP's format."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..masks.arrays import to_host
from .extras import save_extras


def write_paddle_folder(
    model: PretrainedModel,
    tokenizer: PretrainedTokenizerBase | None,
    weights: Mapping[str, paddle.Tensor | np.ndarray],
    folder: Path,
    safetensors: bool = False,
) -> None:
    """Write `weights` with the model's config, its tokenizer and its side files.

    The weights go to `model_state.pdparams`, where no runtime for Hugging Face's format looks for them. With
    `safetensors` they go to `model.safetensors`, which can be read one tensor at a time.
    """
    # PaddleNLP would copy each tensor, but it writes an array as it is.
    arrays = {name: to_host(weight) for name, weight in weights.items()}
    model.save_pretrained(folder, state_dict=arrays, safe_serialization=safetensors)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    save_extras(model, tokenizer, folder)
