"""Lets Llama, Mistral and Qwen2 follow a `head_dim` in their config. PaddleNLP divides the hidden size."""

import functools
from collections.abc import Callable

from paddle import nn
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.llama.modeling import LlamaAttention
from paddlenlp.transformers.mistral.modeling import MistralAttention
from paddlenlp.transformers.qwen2.modeling import Qwen2Attention

from ..runtime.patching import Overlay, wrap


def head_size(config: PretrainedConfig) -> int:
    """Return the width of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@functools.cache
def follow_head_size() -> None:
    """Patch the three classes of attention. Nothing changes for a model with heads of the usual size."""
    for cls in (LlamaAttention, MistralAttention, Qwen2Attention):
        wrap(cls, "__init__", _build)


def _build(
    original: Callable[..., None],
    attention: nn.Layer,
    config: PretrainedConfig,
    *args: object,
    **kwargs: object,
) -> None:
    """Build the attention for a model as wide as all its heads, and then fit its ends to the real width."""
    width = head_size(config) * config.num_attention_heads
    if width == config.hidden_size:
        return original(attention, config, *args, **kwargs)
    original(attention, Overlay(config, hidden_size=width), *args, **kwargs)
    attention.config = config
    for name, layer in attention.named_children():
        if name.endswith("_proj"):
            old = layer.weight
            shape = list(old.shape)
            hidden_axis = 1 if name == "o_proj" else 0
            shape[hidden_axis] = config.hidden_size
            layer.weight = layer.create_parameter(shape, dtype=old.dtype)
            # Tensor parallel keeps its marks on the weight.
            layer.weight.is_distributed = old.is_distributed
            if hasattr(old, "split_axis"):
                layer.weight.split_axis = old.split_axis
