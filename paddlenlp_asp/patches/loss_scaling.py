"""Fixes the loss scalers that mishandle an overflow.

- Outside the hybrid modes, the Trainer's scaler neither unscales nor checks master gradients.
- `shard_scaler` looks only at meshes that hold this rank, so ranks of other meshes step on regardless.
- A plain scaler in a Fleet loop tells no other rank.
- Under `split_param`, an overflow leaves NaN in the gradients' padding. Nothing clears or checks that, and
  through the gradient norm it turns every weight into NaN at the next step.
"""

import functools
from collections import defaultdict
from types import MethodType

import paddle
from paddle import distributed
from paddle.amp import GradScaler
from paddle.amp.grad_scaler import OptimizerState
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.optimizer import Optimizer
from paddlenlp.trainer import Trainer

from ..runtime import optimizers
from ..runtime.patching import patch, run_after, run_before
from ..runtime.tensors import local


def fix_trainer_scaler(trainer: Trainer) -> None:
    """Make the Trainer's scaler see master gradients, and the overflows of other meshes."""
    args = trainer.args
    misses_master_grads = args.amp_master_grad and not args.use_hybrid_parallel
    if trainer.do_grad_scaling and (misses_master_grads or args.enable_auto_parallel):
        patch(trainer.scaler, "_unscale", MethodType(_unscale, trainer.scaler))


@functools.cache
def fix_user_scalers() -> None:
    """Fix the scaler in a user's own loop. A scaler changes only when it steps a decorated optimizer."""
    for name in ("step", "minimize", "unscale_"):
        run_before(GradScaler, name, _fix_user_scaler)


def _fix_user_scaler(scaler: GradScaler, optimizer: Optimizer, *_: object, **__: object) -> None:
    def tell_all_ranks(optimizer: Optimizer) -> None:
        if scaler._enable:
            _share_overflows(scaler, scaler._found_inf.astype("int32"))

    if not optimizers.is_decorated(optimizer):
        return
    if scaler._unscale.__qualname__.startswith("shard_scaler"):
        patch(scaler, "_unscale", MethodType(_unscale, scaler))
    elif "_unscale" not in vars(scaler) and isinstance(optimizer, HybridParallelOptimizer):
        run_after(scaler, "_unscale", tell_all_ranks)


def _share_overflows(scaler: GradScaler, overflows: paddle.Tensor) -> None:
    """Make every rank's scaler skip the step if any rank has an overflow."""
    if distributed.get_world_size() > 1:
        distributed.all_reduce(overflows)
    scaler._found_inf = overflows.astype("bool")


def clear_padding_too(sharder: optimizers.SplitParamOptimizer) -> None:
    """Under loss scaling, make `clear_grad` zero the whole of each bucket."""

    def clear_buckets(*_: object, **__: object) -> None:
        if sharder._get_auxiliary_var("found_inf") is not None:
            for bucket in sharder._comm_buffer_list:
                if bucket.grad_storage is not None:
                    bucket.grad_storage.zero_()

    if "clear_grad" not in vars(sharder):
        run_after(sharder, "clear_grad", clear_buckets)


def _unscale(scaler: GradScaler, optimizer: Optimizer) -> None:
    """Unscale this rank's gradients, master gradients too, and tell all ranks of an overflow."""
    if not scaler._enable:
        return
    state = scaler._optimizer_states[id(optimizer)]
    if state["state"] is not OptimizerState.INIT:
        raise RuntimeError("unscale_() has been called on this optimizer since the last update().")
    by_dtype = defaultdict(list)
    for weight in dict.fromkeys(optimizers.parameters(optimizer)):
        gradient = getattr(weight, "main_grad", None)
        if gradient is None:
            gradient = weight._grad_ivar()
        if gradient is not None and gradient._is_initialized():
            by_dtype[gradient.dtype].append(local(gradient))
    overflows = paddle.zeros([1], "int32")
    for gradients in by_dtype.values():
        _, overflow = paddle._C_ops.check_finite_and_unscale_(gradients, local(scaler._scale))
        overflows += overflow.astype("int32")
    _share_overflows(scaler, overflows)
    state["state"] = OptimizerState.UNSCALED
