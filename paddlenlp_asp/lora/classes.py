"""Hooks into PaddleNLP's LoRA classes, through which `pruning/lora.py` masks the adapters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddlenlp.peft import LoKrModel, LoRAModel, VeRAModel
from paddlenlp.peft.lora import lora_layers

from ..runtime.patching import wrap

Around = Callable[..., Any]
LINEAR_ADAPTERS = (
    lora_layers.LoRALinear,
    lora_layers.ColumnParallelLoRALinear,
    lora_layers.RowParallelLoRALinear,
    lora_layers.ColumnSequenceParallelLoRALinear,
    lora_layers.RowSequenceParallelLoRALinear,
)
ADAPTERS = (*LINEAR_ADAPTERS, lora_layers.LoRAConv2D)


def wrap_lora_classes(
    forward: Around, merge: Around, conv: Around, init: Around, load: Around, save: Around
) -> None:
    """Wrap the classes and not their instances, because adapters may be added after pruning."""
    for cls in LINEAR_ADAPTERS:
        wrap(cls, "forward", forward)
        wrap(cls, "merge", partial(merge, merged=True))
        wrap(cls, "unmerge", partial(merge, merged=False))
    for name in ("forward", "merge"):
        wrap(lora_layers.LoRAConv2D, name, conv)
    wrap(LoRAModel, "__init__", init)
    wrap(LoRAModel, "from_pretrained", load)
    wrap(LoRAModel, "save_pretrained", save)


def wrap_other_adapters(replace_layer: Around) -> None:
    for cls in (LoKrModel, VeRAModel):
        wrap(cls, "_find_and_replace_module", replace_layer)


def delta_weight(layer: Any) -> paddle.Tensor:
    """Return the update that an adapter makes to this rank's shard of the weight."""
    if isinstance(layer, lora_layers.LoRALinear):
        return layer.get_delta_weight()
    return _with_summed_grad(layer.lora_A, layer) @ _with_summed_grad(layer.lora_B, layer) * layer.scaling


def _with_summed_grad(factor: paddle.Tensor, layer: Any) -> paddle.Tensor:
    """Sum the gradient of a factor that all tensor-parallel ranks hold, since each sees only its shard."""
    handled = getattr(factor, "is_distributed", False) or getattr(factor, "sequence_parallel", False)
    return mp_ops._c_identity(factor, layer.model_parallel_group) if layer.is_mp and not handled else factor
