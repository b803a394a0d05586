"""A model whose weights stay on the host as they were stored, and go to the device only to be used."""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers.model_utils import PretrainedModel, no_init_weights

from ..masks.arrays import to_host
from .tensors import on_current_device


@contextmanager
def on_host() -> Iterator[None]:
    """Make the CPU the current device inside."""
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)


def build_without_weights(model_class: Any, config: Any) -> nn.Layer:
    """Return a model whose parameters have shapes, but no memory."""
    with paddle.LazyGuard(), no_init_weights():
        model = model_class.from_config(config)
    _set_norm_epsilons(model, model)
    return model


def _set_norm_epsilons(layer: nn.Layer, owner: PretrainedModel) -> None:
    """Most encoders set these only while they initialise their weights, so run that on a stand-in."""
    if isinstance(layer, nn.LayerNorm):
        owner._init_weights(stand_in := nn.LayerNorm(1, layer._epsilon))
        layer._epsilon = stand_in._epsilon
    for child in layer.children():
        _set_norm_epsilons(child, layer if isinstance(layer, PretrainedModel) else owner)


def is_empty(weight: paddle.Tensor) -> bool:
    return not weight._is_initialized()


def use_array_as_memory(weight: paddle.Tensor, array: np.ndarray) -> None:
    """Make `array` the memory of `weight`, which takes its dtype too."""
    bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
    share_memory(weight, paddle.Tensor(bits, place=paddle.CPUPlace(), zero_copy=True))


def fetched(weight: paddle.Tensor) -> paddle.Tensor:
    """Return a weight on the current device, in float32."""
    return on_current_device(weight.detach()).astype("float32")


def share_buffers(model: nn.Layer) -> None:
    """Move the buffers to the current device, with one copy of those that are equal.

    Each block of a Llama has its own table of rotary angles, which can be as large as its weights.
    """
    by_name: dict[str, list[list[paddle.Tensor]]] = defaultdict(list)
    for name, buffer in model.named_buffers():
        groups = by_name[name.rpartition(".")[2]]
        if same := next((same for same in groups if np.array_equal(to_host(same[0]), to_host(buffer))), None):
            same.append(buffer)
        else:
            groups.append([buffer])
    for same in (same for groups in by_name.values() for same in groups):
        moved = on_current_device(same[0])
        for buffer in (buffer for buffer in same if buffer is not moved):
            share_memory(buffer, moved)


def release_freed_memory() -> None:
    """Return the heap's free pages to the system. glibc keeps its holes, and each block leaves some more."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def share_memory(target: paddle.Tensor, source: paddle.Tensor) -> None:
    target.get_tensor()._share_data_with(source.get_tensor())
