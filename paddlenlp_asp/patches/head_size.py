"""Lets Llama, Mistral and Qwen2 follow a `head_dim` in their config. PaddleNLP divides the hidden size."""

import functools
from collections.abc import Callable
from typing import Any

from paddle import nn
from paddlenlp.transformers.llama.modeling import LlamaAttention
from paddlenlp.transformers.mistral.modeling import MistralAttention
from paddlenlp.transformers.qwen2.modeling import Qwen2Attention

from ..runtime.patching import Overlay, wrap


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@functools.cache
def follow_head_size() -> None:
    for cls in (LlamaAttention, MistralAttention, Qwen2Attention):
        wrap(cls, "__init__", _build)


def _build(
    original: Callable[..., None], attention: nn.Layer, config: Any, *args: Any, **kwargs: Any
) -> None:
    """Build it for a model as wide as its heads together, and then fit its two ends to the real width."""
    width = head_size(config) * config.num_attention_heads
    if width == config.hidden_size:
        return original(attention, config, *args, **kwargs)
    original(attention, Overlay(config, hidden_size=width), *args, **kwargs)
    attention.config = config
    for name, layer in attention.named_children():
        if name.endswith("_proj"):
            old, shape = layer.weight, list(layer.weight.shape)
            shape[name == "o_proj"] = config.hidden_size
            layer.weight = layer.create_parameter(shape, dtype=old.dtype)
            # Tensor parallel keeps its marks on the weight.
            layer.weight.is_distributed = old.is_distributed
            if hasattr(old, "split_axis"):
                layer.weight.split_axis = old.split_axis
