"""LoRA on a pruned weight: the adapter's update is masked, in training and in merging alike.

The layers' classes are wrapped, once, because adapters may be added after pruning. A layer whose weight has
no mask computes as it always did.
"""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddlenlp.peft import LoRAModel
from paddlenlp.peft.lora import lora_layers

from ..errors import ASPError
from ..upstream.layers import substituted
from ..upstream.patching import replaced, wrap
from ..upstream.tensors import as_tensor
from . import held

_LINEAR = (
    lora_layers.LoRALinear,
    lora_layers.ColumnParallelLoRALinear,
    lora_layers.RowParallelLoRALinear,
    lora_layers.ColumnSequenceParallelLoRALinear,
    lora_layers.RowSequenceParallelLoRALinear,
)


def has_adapters(model: nn.Layer) -> bool:
    return any(
        isinstance(layer, (*_LINEAR, lora_layers.LoRAConv2D)) for layer in model.sublayers(include_self=True)
    )


@functools.cache
def mask_adapters() -> None:
    for cls in _LINEAR:
        wrap(cls, "forward", _forward)
        wrap(cls, "merge", functools.partial(_merge, merged=True))
        wrap(cls, "unmerge", functools.partial(_merge, merged=False))
    for name in ("forward", "merge"):
        wrap(lora_layers.LoRAConv2D, name, _refuse_convolution)
    wrap(LoRAModel, "__init__", _refuse_rewriting)


def refuse_rewriting(model: nn.Layer, config: Any = None) -> None:
    config = config or getattr(model, "lora_config", None)
    for name in (name for name in ("pissa", "loraga") if getattr(config, name, False)):
        raise ASPError(f"LoRA with {name} rewrites the pruned weights, which makes them dense: turn it off.")


def _refuse_rewriting(init: Callable[..., None], self: Any, model: nn.Layer, lora_config: Any) -> None:
    if any(map(held.mask_of, model.parameters())):
        refuse_rewriting(model, lora_config)
    init(self, model, lora_config)


def _refuse_convolution(original: Callable[..., Any], layer: nn.Layer, *args: Any, **kwargs: Any) -> Any:
    if _is_pruned(layer):
        raise ASPError("A LoRA adapter on a pruned convolution cannot be masked: exclude that weight.")
    return original(layer, *args, **kwargs)


def _is_pruned(layer: nn.Layer) -> bool:
    return held.mask_of(layer.weight) is not None


def _forward(
    original: Callable[..., Any], layer: Any, inputs: paddle.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if layer.merged or layer.disable_lora or not _is_pruned(layer):
        return original(layer, inputs, *args, **kwargs)
    weight, update = layer.weight, _masked_update(layer)

    def linear(values: paddle.Tensor, matrix: paddle.Tensor, biased: bool) -> Any:
        def provide(parameter: paddle.Tensor) -> paddle.Tensor:
            return matrix if parameter is weight else parameter if biased else paddle.zeros_like(parameter)

        with substituted([layer], provide), replaced(layer, "disable_lora", True):
            return original(layer, values, *args, **kwargs)

    if layer.training and isinstance(layer.lora_dropout, nn.Dropout):
        return linear(inputs, weight, True) + linear(layer.lora_dropout(inputs), update, False)
    return linear(inputs, weight + update, True)


def _merge(original: Callable[..., None], layer: Any, merged: bool) -> None:
    if layer.merged == merged or not _is_pruned(layer):
        return original(layer)
    with paddle.no_grad():
        keep, update = _mask(layer.weight), _masked_update(layer).astype("float32")
        values = layer.weight.astype("float32") + (update if merged else -update)
        held.write(layer.weight, values)
        held.zero_pruned(layer.weight, keep.flatten())
        held.mark_kept_zeros(layer.weight, keep.flatten())
    layer.merged = merged


def _mask(weight: paddle.Tensor) -> paddle.Tensor:
    """Read from the weight, which is frozen and whole even where an optimizer has sharded the held mask."""
    return as_tensor(held.present(weight)).reshape(weight.shape)


def _masked_update(layer: Any) -> paddle.Tensor:
    if isinstance(layer, lora_layers.LoRALinear):
        update = layer.get_delta_weight()
    else:
        update = (
            _with_summed_gradient(layer.lora_A, layer)
            @ _with_summed_gradient(layer.lora_B, layer)
            * layer.scaling
        )
    return (update * _mask(layer.weight).astype(update.dtype)).astype(layer.weight.dtype)


def _with_summed_gradient(factor: paddle.Tensor, layer: Any) -> paddle.Tensor:
    """Tensor-parallel ranks all hold one factor whole, and each sees only its share of the gradient."""
    summed_elsewhere = getattr(factor, "is_distributed", False) or getattr(factor, "sequence_parallel", False)
    return (
        factor
        if summed_elsewhere or not layer.is_mp
        else mp_ops._c_identity(factor, layer.model_parallel_group)
    )
