"""Attention for one new token on a CPU, which reads the cache where it lies.

Upstream fault: for each token, Llama and Qwen2 copy the cache of every block four times, to repeat and to
transpose it. That takes longer than all of the model's matrix products.
"""

from contextlib import ExitStack

import numpy as np
import paddle
from paddle import Tensor
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.llama import modeling as llama
from paddlenlp.transformers.qwen2 import modeling as qwen2

from ..masks.arrays import to_host
from ..runtime.patching import layers_in, replaced


def decoding_in_place(model: PretrainedModel) -> ExitStack:
    """Use that attention inside, where each call of the model must have one token a row, and no padding."""
    stack = ExitStack()
    if paddle.get_device() == "cpu" and not getattr(model.config, "alibi", False):
        for module in (llama, qwen2):
            stack.enter_context(replaced(module, "repeat_kv", lambda states, _: states))
        for layer in layers_in(model, (llama.LlamaAttention, qwen2.Qwen2Attention)):
            stack.enter_context(replaced(layer, "attn_func", _attend))
    return stack


def _attend(
    query: Tensor, _: PretrainedConfig, key: Tensor, value: Tensor, *__: object, **___: object
) -> Tensor:
    """Each tensor has the axes of the rows, the tokens, the heads and the channels."""
    queries, keys, values = (to_host(tensor.astype("float32")) for tensor in (query, key, value))
    rows, _tokens, shared_heads, size = keys.shape
    scores = queries.reshape(rows, shared_heads, -1, size) @ keys.transpose(0, 2, 3, 1)
    chances = np.exp((scores - scores.max(-1, keepdims=True)) / size**0.5)
    mixed = chances @ values.swapaxes(1, 2) / chances.sum(-1, keepdims=True)
    return paddle.to_tensor(mixed.reshape(rows, 1, -1)).astype(query.dtype)
