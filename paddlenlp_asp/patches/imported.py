"""Fixes the places where PaddleNLP's models compute something else than their twins in `transformers`.

Each changes one model, and none of its weights.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn
from paddlenlp.transformers.mistral.modeling import MistralModel

from ..runtime.patching import patch


def set_norm_epsilon(model: nn.Layer, epsilon: float) -> None:
    """ERNIE, and the heads of ELECTRA, use 1e-12 whatever the config says."""
    for layer in model.sublayers():
        if isinstance(layer, nn.LayerNorm):
            patch(layer, "_epsilon", epsilon)


def embed_padding(model: nn.Layer) -> None:
    """Look the padding token up like any other. Paddle gives zeros for it, whatever its row holds."""
    for layer in model.sublayers():
        if isinstance(layer, nn.Embedding):
            patch(layer, "_padding_idx", None)


def apply_sliding_window(model: nn.Layer, window: int) -> None:
    """Let each token of a Mistral see only the last `window` tokens. PaddleNLP's sees all."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, MistralModel) and "_prepare_decoder_attention_mask" not in vars(layer):
            patch(layer, "_prepare_decoder_attention_mask", _SlidingMask(layer, window))


class _SlidingMask:
    def __init__(self, model: MistralModel, window: int) -> None:
        self._causal: Callable[..., paddle.Tensor] = model._prepare_decoder_attention_mask
        self._window = window

    def __call__(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        mask = self._causal(*args, **kwargs)
        queries, keys = mask.shape[-2:]
        if keys <= self._window:
            return mask
        too_old = paddle.ones([queries, keys], "float32").tril(keys - queries - self._window).astype("bool")
        return paddle.where(too_old, paddle.full([], float("-inf"), mask.dtype), mask)
