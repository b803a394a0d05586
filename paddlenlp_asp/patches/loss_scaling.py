"""Fixes the loss scalers that mishandle an overflow.

- Outside the hybrid modes, the Trainer's scaler neither unscales nor checks master gradients.
- `shard_scaler` looks only at meshes that hold this rank, so ranks of other meshes step on regardless.
- A plain scaler in a Fleet loop tells no other rank.
- Under `split_param`, an overflow leaves NaN in the gradients' padding. Nothing clears or checks that, and
  through the gradient norm it turns every weight into NaN at the next step.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

import paddle
from paddle import distributed
from paddle.amp import GradScaler
from paddle.amp.grad_scaler import OptimizerState
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizerV2,
)
from paddlenlp.trainer import Trainer

from ..runtime import optimizers
from ..runtime.patching import patch, wrap
from ..runtime.tensors import local


def fix_trainer_scaler(trainer: Trainer) -> None:
    args = trainer.args
    blind = args.amp_master_grad and not args.use_hybrid_parallel
    if trainer.do_grad_scaling and (blind or args.enable_auto_parallel):
        patch(trainer.scaler, "_unscale", MethodType(_unscale, trainer.scaler))


@functools.cache
def fix_user_scalers() -> None:
    """Fix the scaler in a user's own loop. A scaler changes only when it steps a decorated optimizer."""

    def around(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizers.is_decorated(optimizer):
            if scaler._unscale.__qualname__.startswith("shard_scaler"):
                patch(scaler, "_unscale", MethodType(_unscale, scaler))
            elif "_unscale" not in vars(scaler) and isinstance(optimizer, HybridParallelOptimizer):
                wrap(scaler, "_unscale", functools.partial(_telling_all_ranks, scaler))
        return original(scaler, optimizer, *args, **kwargs)

    for name in ("step", "minimize", "unscale_"):
        wrap(GradScaler, name, around)


def _telling_all_ranks(scaler: GradScaler, unscale: Callable[[Any], None], optimizer: Any) -> None:
    unscale(optimizer)
    if scaler._enable:
        _agree(scaler, scaler._found_inf.astype("int32"))


def _agree(scaler: GradScaler, overflows: paddle.Tensor) -> None:
    if distributed.get_world_size() > 1:
        distributed.all_reduce(overflows)
    scaler._found_inf = overflows.astype("bool")


def clear_padding_too(optimizer: Any) -> None:
    for link in optimizers.chain(optimizer):
        if isinstance(link, DygraphShardingOptimizerV2) and "clear_grad" not in vars(link):
            wrap(link, "clear_grad", functools.partial(_clear_buckets, link))


def _clear_buckets(sharder: Any, clear: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    clear(*args, **kwargs)
    if sharder._get_auxiliary_var("found_inf") is not None:
        for bucket in sharder._comm_buffer_list:
            if bucket.grad_storage is not None:
                bucket.grad_storage.zero_()


def _unscale(scaler: GradScaler, optimizer: Any) -> None:
    if not scaler._enable:
        return
    state = scaler._optimizer_states[id(optimizer)]
    if state["state"] is not OptimizerState.INIT:
        raise RuntimeError("unscale_() has been called on this optimizer since the last update().")
    by_dtype = defaultdict(list)
    for weight in {id(weight): weight for weight in optimizers.parameters(optimizer)}.values():
        gradient = getattr(weight, "main_grad", None)
        gradient = weight._grad_ivar() if gradient is None else gradient
        if gradient is not None and gradient._is_initialized():
            by_dtype[gradient.dtype].append(local(gradient))
    overflows = paddle.zeros([1], "int32")
    for gradients in by_dtype.values():
        _, overflow = paddle._C_ops.check_finite_and_unscale_(gradients, local(scaler._scale))
        overflows += overflow.astype("int32")
    _agree(scaler, overflows)
    state["state"] = OptimizerState.UNSCALED
