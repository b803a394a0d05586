"""Mixed precision with half storage and fp32 compute.

On a CPU, `auto_cast`, `decorate` and the loss scaler switch themselves off, and most operations have no half
kernel. Here they stay on, with every operation on the list that is computed in fp32. Master weights, master
gradients and the scaler are Paddle's own.
"""

from collections.abc import Callable
from importlib import import_module

import paddle
from paddle import Tensor, _C_ops, _legacy_C_ops
from paddle.base import core, framework
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer import (
    HybridParallelClipGrad,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils import GroupShardedClipGrad

from ..runtime.optimizers import ParamsGrads
from ..runtime.patching import Overlay, patch, wrap
from ..runtime.tensors import HALF, local, overwrite

# Positions in the arguments of _C_ops.adamw_.
_WEIGHT = 0
_GRADIENT = 1
_MASTER = 8
_MULTI_PRECISION = 18

_Unscaled = tuple[list[Tensor], Tensor]
"""The gradients, and whether one of them has overflowed."""


def install() -> None:
    """Keep mixed precision switched on, and run its kernels in fp32."""
    auto_cast = import_module("paddle.amp.auto_cast")
    for module in (auto_cast, import_module("paddle.amp.grad_scaler")):
        patch(module, "_dygraph_tracer", _tracer_of_a_custom_device)
    patch(auto_cast, "_is_custom_device_bfloat16_supported", lambda: True)
    operations = {*core._get_registered_phi_kernels("function"), *core._get_all_register_op_kernels("all")}
    patch(auto_cast, "_update_list", lambda *_: (set(), operations))
    wrap(_C_ops, "adamw_", _adamw)
    wrap(_C_ops, "check_finite_and_unscale_", _unscale)
    patch(_legacy_C_ops, "check_finite_and_unscale", _legacy_unscale)
    wrap(paddle.DataParallel, "forward", _data_parallel_forward)
    for clip in (paddle.nn.ClipGradByGlobalNorm, HybridParallelClipGrad, GroupShardedClipGrad):
        wrap(clip, "_dygraph_clip", _clip)


def in_fp32(tensor: Tensor | None) -> Tensor:
    """Return an fp32 copy of a tensor in half precision, and anything else as it is."""
    if tensor is not None and tensor.dtype in HALF:
        return tensor.astype("float32")
    return tensor


def _tracer_of_a_custom_device() -> Overlay | None:
    tracer = framework._dygraph_tracer()
    if tracer is None:
        return None
    return Overlay(tracer, _expected_place=Overlay(tracer._expected_place, is_custom_place=lambda: True))


def _adamw(adamw: Callable[..., object], *args: Tensor) -> object:
    """Run the fp32 kernel on the master weight, then cast the result back."""
    weight = args[_WEIGHT]
    master = args[_MASTER]
    if weight.dtype not in HALF or master is None:
        return adamw(*args)
    wide = list(args)
    wide[_WEIGHT] = master
    wide[_GRADIENT] = args[_GRADIENT].astype("float32")
    wide[_MASTER] = None
    wide[_MULTI_PRECISION] = False
    result = adamw(*wide)
    if weight.is_dist():
        master = paddle.distributed.reshard(master, weight.process_mesh, weight.placements)
    overwrite(local(weight), local(master))
    return result


def _clip(clip: Callable[..., ParamsGrads], rule: object, params_grads: ParamsGrads) -> ParamsGrads:
    return clip(rule, [(weight, in_fp32(gradient)) for weight, gradient in params_grads])


def _unscale(unscale: Callable[..., _Unscaled], gradients: list[Tensor], scale: Tensor) -> _Unscaled:
    wide = list(map(in_fp32, gradients))
    overflow = unscale(wide, scale)[1]
    for gradient, unscaled in zip(gradients, wide, strict=True):
        if gradient is not unscaled:
            overwrite(local(gradient), local(unscaled))
    return gradients, overflow


def _legacy_unscale(gradients: list[Tensor], scale: Tensor, out: list[Tensor], flag: Tensor) -> _Unscaled:
    """Unscale in place, since every caller in Paddle gives `gradients` as `out`."""
    overwrite(flag, _C_ops.check_finite_and_unscale_(gradients, scale)[1])
    return out, flag


def _data_parallel_forward(
    forward: Callable[..., object], model: paddle.DataParallel, *args: object, **kwargs: object
) -> object:
    """Average fp16 gradients in Python, because the reducer calls gloo from C++, where they sum to inf."""
    weights = model.parameters()
    syncing = getattr(model, "grad_need_sync", False) and paddle.is_grad_enabled()
    if not syncing or all(weight.dtype != paddle.float16 for weight in weights):
        return forward(model, *args, **kwargs)

    @paddle.no_grad()
    def average() -> None:
        for weight in weights:
            if weight.grad is not None:
                paddle.distributed.all_reduce(weight.grad, paddle.distributed.ReduceOp.AVG, model.group)

    core.eager._add_backward_final_hook(average)
    with model.no_sync():
        return forward(model, *args, **kwargs)
