"""Fixes the encoders that Paddle turns into a wrong graph, or into none."""

import ast
import functools
from collections.abc import Callable
from types import MethodType

import paddle
from paddle import nn
from paddle.jit.dy2static.transformers import call_transformer
from paddle.jit.dy2static.utils import ast_to_source_code
from paddlenlp.transformers import RobertaForTokenClassification, XLMRobertaModel
from paddlenlp.transformers.mpnet.modeling import MPNetEncoder

from ..runtime.patching import patch, wrap


def fix_for_graph(model: nn.Layer) -> None:
    """Rewrite, in place, the layers of `model` that `to_static` or a later step gets wrong."""
    _convert_chained_calls()
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, MPNetEncoder):
            _look_up_buckets(layer, model.config.max_position_embeddings)
        elif isinstance(layer, RobertaForTokenClassification):
            _tag_without_early_return(layer)
        elif isinstance(layer, XLMRobertaModel):
            _limit_mask(layer)
        elif isinstance(layer, nn.Embedding) and layer._padding_idx is not None:
            _mask_padding_rows(layer)


@functools.cache
def _convert_chained_calls() -> None:
    """Let `to_static` convert `paddle.f(...).g(...)`. To classify it, it evaluates `f`, and deadlocks."""

    def is_paddle_api(original: Callable[[ast.Call], bool], node: ast.Call) -> bool:
        return "_jst.Call(" not in ast_to_source_code(node.func) and original(node)

    wrap(call_transformer, "is_paddle_api", is_paddle_api)


def _mask_padding_rows(embedding: nn.Embedding) -> None:
    """Zero the padding after the lookup. paddle2onnx would store a mask as large as the table."""
    padding = embedding._padding_idx % embedding.weight.shape[0]

    def forward(x: paddle.Tensor) -> paddle.Tensor:
        rows = nn.functional.embedding(x, embedding.weight)
        return rows * paddle.unsqueeze(paddle.cast(x != padding, rows.dtype), -1)

    patch(embedding, "forward", forward)


def _tag_without_early_return(model: RobertaForTokenClassification) -> None:
    """Give the head a plain `forward`. `to_static` loses a variable between the nested returns of its own."""

    # Without these three arguments, PaddleNLP would wrap the function, and hide it from `to_static`.
    def forward(
        self: RobertaForTokenClassification,
        output_hidden_states: None = None,
        output_attentions: None = None,
        return_dict: None = None,
        **inputs: paddle.Tensor,
    ) -> paddle.Tensor:
        return self.classifier(self.roberta(**inputs)[0])

    patch(model, "forward", MethodType(forward, model))


def _limit_mask(model: XLMRobertaModel) -> None:
    """Mask with -10,000 as the other encoders do. Its own value would keep attention out of float16."""

    def extended(attention_mask: paddle.Tensor, *_: object, **__: object) -> paddle.Tensor:
        return (1.0 - paddle.cast(paddle.unsqueeze(attention_mask, [1, 2]), "float32")) * -1e4

    patch(model, "get_extended_attention_mask", extended)


def _look_up_buckets(encoder: MPNetEncoder, positions: int) -> None:
    """Use a table for MPNet's relative positions. oneDNN's passes drop a sign from its arithmetic."""
    table = encoder.relative_position_bucket(paddle.arange(-positions, positions))
    encoder.register_buffer("asp_buckets", table)

    def buckets(relative_position: paddle.Tensor, num_buckets: int) -> paddle.Tensor:
        indices = paddle.add(relative_position, paddle.full_like(relative_position, positions))
        return paddle.gather(encoder.asp_buckets, indices.flatten()).reshape(paddle.shape(indices))

    patch(encoder, "relative_position_bucket", buckets)
