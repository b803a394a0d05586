"""A model whose weights stay on the host as they were stored, and go to the device only to be used."""

import ctypes
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack

import numpy as np
import paddle
from paddle import nn
from paddle.base.core import size_of_dtype
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.model_utils import PretrainedModel, no_init_weights

from ..masks.arrays import to_host
from .tensors import host_copy, on_current_device, size_of


def on_host() -> AbstractContextManager[None]:
    """Make the CPU the current device inside."""
    return paddle.device.device_guard("cpu")


def build_without_weights(model_class: type[PretrainedModel], config: PretrainedConfig) -> PretrainedModel:
    """Return a model whose parameters have shapes, but no memory."""
    with paddle.LazyGuard(), no_init_weights():
        model = model_class.from_config(config)
    _set_norm_epsilons(model, model)
    return model


def _set_norm_epsilons(layer: nn.Layer, owner: PretrainedModel) -> None:
    """Give each norm its epsilon. Most encoders set that only while they initialise their weights."""
    if isinstance(layer, nn.LayerNorm):
        stand_in = nn.LayerNorm(1, layer._epsilon)
        owner._init_weights(stand_in)
        layer._epsilon = stand_in._epsilon
    if isinstance(layer, PretrainedModel):
        owner = layer
    for child in layer.children():
        _set_norm_epsilons(child, owner)


def is_empty(weight: paddle.Tensor) -> bool:
    """Return whether `weight` has no memory yet, as after `build_without_weights`."""
    return not weight._is_initialized()


def use_array_as_memory(weight: paddle.Tensor, array: np.ndarray) -> None:
    """Make `array` the memory of `weight`, which takes its dtype too."""
    if array.dtype.name == "bfloat16":
        array = array.view(np.uint16)
    share_memory(weight, paddle.Tensor(array, place=paddle.CPUPlace(), zero_copy=True))


def fetched(weight: paddle.Tensor) -> paddle.Tensor:
    """Return a weight on the current device, in float32."""
    return on_current_device(weight.detach()).astype("float32")


def keep_on_device(models: list[nn.Layer]) -> ExitStack:
    """Move the weights to the device if that leaves half of it free, so that no batch has to upload them.

    In a `with` block, they go back to the host at its end.
    """
    stack = ExitStack()
    weights = [weight for model in models for weight in model.parameters()]
    if paddle.get_device() != "cpu" and has_room_for(weights):
        for weight in weights:
            on_the_host = paddle.empty([0])
            share_memory(on_the_host, weight)
            stack.callback(share_memory, weight, on_the_host)
            share_memory(weight, on_current_device(weight.detach()))
    return stack


def has_room_for(weights: list[paddle.Tensor]) -> bool:
    """Return whether a copy of `weights` would leave half of the device free."""
    used = 0 if paddle.get_device() == "cpu" else paddle.device.memory_allocated()
    return used + bytes_of(weights) <= device_bytes() / 2


def bytes_of(weights: Iterable[paddle.Tensor]) -> int:
    """Return the size of `weights`, whether or not they have their memory yet."""
    return sum(size_of(weight) * size_of_dtype(weight.dtype) for weight in weights)


def waiting_on_host(weight: paddle.Tensor) -> paddle.Tensor:
    """Return a copy on the host. For a GPU its memory is pinned, which makes each upload twice as fast."""
    return weight.pin_memory() if weight.place.is_gpu_place() else host_copy(weight)


def device_bytes() -> int:
    """Return the size of the current device's memory. On a CPU, that is the host's."""
    device = paddle.get_device()
    if device == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return paddle.device.get_device_properties(device).total_memory


def share_buffers(model: nn.Layer) -> None:
    """Move the buffers to the current device, with one copy of those that are equal.

    Each block of a Llama has its own table of rotary angles, which can be as large as its weights.
    """
    shared = {}
    for name, buffer in model.named_buffers():
        values = to_host(buffer)
        key = name.rpartition(".")[2], values.shape, values.dtype, values.tobytes()
        if key not in shared:
            shared[key] = on_current_device(buffer)
        share_memory(buffer, shared[key])


def release_freed_memory() -> None:
    """Return the heap's free pages to the system. glibc keeps its holes, and each block leaves some more."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def share_memory(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """Make `target` use the memory of `source`, with its shape, dtype and device."""
    target.get_tensor()._share_data_with(source.get_tensor())
