"""Fixes the places where PaddleNLP's models compute something else than their twins in `transformers`.

Each changes one model, and none of its weights.
"""

from collections.abc import Callable
from functools import partial

import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.mistral.modeling import MistralModel

from ..runtime.patching import layers_in, patch


def fix_norms_and_padding(model: PretrainedModel) -> None:
    """Make an encoder's norms follow `layer_norm_eps`, and embed its padding token like any other."""
    for layer in model.sublayers():
        if isinstance(layer, nn.LayerNorm):
            # ERNIE, and the heads of ELECTRA, use 1e-12 whatever the config says.
            patch(layer, "_epsilon", model.config.layer_norm_eps)
        elif isinstance(layer, nn.Embedding):
            # Paddle gives zeros for this index, whatever its row holds.
            patch(layer, "_padding_idx", None)


def apply_sliding_window(model: PretrainedModel) -> None:
    """Let each token of a Mistral see only the last `sliding_window` tokens. PaddleNLP's sees all."""
    window = model.config.sliding_window
    method = "_prepare_decoder_attention_mask"
    for layer in layers_in(model, MistralModel):
        if window and method not in vars(layer):
            patch(layer, method, partial(_sliding_mask, getattr(layer, method), window))


def _sliding_mask(
    causal_mask: Callable[..., paddle.Tensor], window: int, *args: object, **kwargs: object
) -> paddle.Tensor:
    mask = causal_mask(*args, **kwargs)
    queries, keys = mask.shape[-2:]
    if keys <= window:
        return mask
    too_old = paddle.ones([queries, keys], "float32").tril(keys - queries - window).astype("bool")
    return paddle.where(too_old, paddle.full([], float("-inf"), mask.dtype), mask)
