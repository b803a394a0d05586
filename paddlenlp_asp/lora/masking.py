"""Masking the update of a LoRA layer, in training and in merging alike.

Upstream fault: PaddleNLP's layers add a dense update, so merging makes a pruned weight dense. A layer whose
weight is not pruned computes as it does without this patch.
"""

from collections.abc import Callable
from functools import partial

import paddle
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddlenlp.peft import LoRAModel
from paddlenlp.peft.lora import lora_layers

from ..errors import ASPError
from ..parallel.layout import Layout
from ..pruning.mask_state import apply_mask, kept_elements, mask_of
from ..runtime.layers import evaluating_with, substituted
from ..runtime.patching import layers_in, replaced, wrap
from ..runtime.tensors import as_tensor, overwrite

ADAPTERS = (
    lora_layers.LoRALinear,
    lora_layers.ColumnParallelLoRALinear,
    lora_layers.RowParallelLoRALinear,
    lora_layers.ColumnSequenceParallelLoRALinear,
    lora_layers.RowSequenceParallelLoRALinear,
    lora_layers.LoRAConv2D,
)


def mask_updates() -> None:
    """Wrap PaddleNLP's LoRA layers: the classes, because adapters may be added after pruning."""
    for cls in ADAPTERS:
        wrap(cls, "forward", _forward)
        wrap(cls, "merge", partial(_set_merged, merged=True))
        wrap(cls, "unmerge", partial(_set_merged, merged=False))


def base_of(model: nn.Layer) -> nn.Layer:
    """Return the model inside a `LoRAModel`, and any other model as it is."""
    return model.model if isinstance(model, LoRAModel) else model


def adapters_of(model: nn.Layer) -> list[nn.Layer]:
    """Return the LoRA layers of `model`."""
    return layers_in(model, ADAPTERS)


def is_masked(layer: nn.Layer) -> bool:
    """Return whether a LoRA layer adapts a pruned weight."""
    return getattr(layer, "asp_masked", False) or mask_of(layer.weight) is not None


def _forward(
    forward: Callable[..., paddle.Tensor],
    layer: nn.Layer,
    inputs: paddle.Tensor,
    *args: object,
    **kwargs: object,
) -> paddle.Tensor:
    """Run the layer without its adapter, on its weight plus the masked update."""
    if getattr(layer.lora_A, "asp_is_absent", False):
        # The layer runs on the weights of a teacher.
        with replaced(layer, "disable_lora", True):
            return forward(layer, inputs, *args, **kwargs)
    if layer.merged or layer.disable_lora or not is_masked(layer):
        return forward(layer, inputs, *args, **kwargs)
    weight = layer.weight
    update = _masked_update(layer)

    def linear(values: paddle.Tensor, matrix: paddle.Tensor, with_bias: bool) -> paddle.Tensor:
        def substitute(parameter: paddle.Tensor) -> paddle.Tensor:
            if parameter.ndim > 1:
                return matrix
            if with_bias:
                return parameter
            return paddle.zeros_like(parameter)

        with substituted([layer], substitute), replaced(layer, "disable_lora", True):
            return forward(layer, values, *args, **kwargs)

    if layer.training and isinstance(layer.lora_dropout, nn.Dropout):
        # Dropout applies to the adapter's input alone.
        output = linear(inputs, weight, with_bias=True)
        return output + linear(layer.lora_dropout(inputs), update, with_bias=False)
    return linear(inputs, weight + update, with_bias=True)


def _set_merged(original: Callable[[nn.Layer], None], layer: nn.Layer, merged: bool) -> None:
    """Add the masked update to the weight, or take it out again."""
    if layer.merged == merged or not is_masked(layer):
        original(layer)
        return
    with paddle.no_grad():
        keep = as_tensor(kept_elements(layer.weight))
        update = _masked_update(layer).astype("float32")
        if not merged:
            update = -update
        overwrite(layer.weight, layer.weight.astype("float32") + update)
        apply_mask(layer.weight, keep)
    layer.merged = merged


@paddle.no_grad()
def fold_into_weight(layer: nn.Layer, layout: Layout) -> None:
    """Move what an adapter has learned into its dense weight, so that calibration keeps that too."""
    with evaluating_with(layer, lambda weight: layout.full(weight).astype("float32")):
        folded = layer.weight + _update(layer)
    layout.write(layer.weight, folded)
    factor = layer.lora_A if getattr(layer, "use_mora", False) else layer.lora_B
    layout.write(factor, paddle.zeros(factor.shape, factor.dtype))


def _update(layer: nn.Layer) -> paddle.Tensor:
    """Return the update that an adapter makes to this rank's shard of the weight."""
    if isinstance(layer, lora_layers.LoRAConv2D):
        raise ASPError("A LoRA adapter on a pruned convolution cannot be masked: exclude that weight.")
    if isinstance(layer, lora_layers.LoRALinear):
        return layer.get_delta_weight()
    return _with_summed_grad(layer.lora_A, layer) @ _with_summed_grad(layer.lora_B, layer) * layer.scaling


def _masked_update(layer: nn.Layer) -> paddle.Tensor:
    update = _update(layer)
    # Read the mask from the weight, which is frozen and unsharded even if the attached mask is a shard.
    keep = as_tensor(kept_elements(layer.weight)).reshape(update.shape)
    return (update * keep.astype(update.dtype)).astype(layer.weight.dtype)


def _with_summed_grad(factor: paddle.Tensor, layer: nn.Layer) -> paddle.Tensor:
    """Sum the gradient of a factor that all tensor-parallel ranks hold, since each sees only its shard."""
    is_handled = getattr(factor, "is_distributed", False) or getattr(factor, "sequence_parallel", False)
    if is_handled or not layer.is_mp:
        return factor
    return mp_ops._c_identity(factor, layer.model_parallel_group)
