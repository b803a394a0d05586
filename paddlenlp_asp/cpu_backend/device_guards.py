"""Fixes for the places where Fleet assumes that it runs on a numbered accelerator."""

from contextlib import AbstractContextManager
from importlib import import_module

import paddle
from paddle.distributed.fleet import HybridCommunicateGroup
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
    group_sharded_utils,
)
from paddle.distributed.fleet.utils import hybrid_parallel_util, tensor_fusion_helper
from paddle.distributed.sharding import group_sharded

from ..runtime.patching import Overlay, patch, replaced, run_inside


def install() -> None:
    """Let Fleet take the CPU for device 0."""
    paddle.distributed.ParallelEnv._device_id = 0
    for module in (paddle.device, paddle.device.cuda):
        patch(module, "synchronize", lambda *_, **__: None)
    for module in (hybrid_parallel_util, tensor_parallel):
        patch(module, "broadcast_input_data", _broadcast_input_data)
    # Use a GPU's alignment, so that a dry run slices weights where the cluster will.
    tensor_fusion_helper.alignment["cpu"] = tensor_fusion_helper.alignment["gpu"]
    patch(tensor_fusion_helper, "get_current_device_type", lambda: "cpu")
    _admit_group_sharding()
    recompute = import_module("paddle.distributed.fleet.recompute.recompute_hybrid")
    patch(recompute, "paddle", Overlay(paddle, get_device=lambda: "gpu:0"))


def _broadcast_input_data(
    topology: HybridCommunicateGroup, *inputs: object, **named: object
) -> tuple[object, object]:
    broadcast = hybrid_parallel_util._broadcast_nested_data
    return broadcast(topology, "cpu", paddle.CPUPlace(), inputs), broadcast(topology, "cpu", None, named)


def _admit_group_sharding() -> None:
    """Show the CPU as custom device 0 to the modules of stages 2 and 3, which accept such a device."""
    cpu_is_custom = Overlay(paddle.device, get_all_custom_device_type=lambda: ["cpu"])
    patch(group_sharded, "paddle", Overlay(paddle, device=cpu_is_custom))
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        patch(module, "paddle", Overlay(paddle, get_device=lambda: "cpu:0"))
        patch(module, "core", Overlay(paddle.base.core, is_compiled_with_cuda=lambda: True))
        module.alignment["cpu"] = module.alignment["gpu"]
    # Told that it is on a CPU, the clip moves its norm to a GPU.
    on_a_device = Overlay(paddle.device, get_device=lambda: "cpu:0")
    patch(group_sharded_utils, "paddle", Overlay(paddle, device=on_a_device, set_device=lambda _: None))
    patch(group_sharded_storage, "cvt_to_device", lambda tensor, *_: tensor)
    run_inside(group_sharded_storage.ParamStorage, "_add_param_as_view", _copying_cpu)
    run_inside(group_sharded_stage3, "_device2cpu", _copying_cpu)


def _copying_cpu(*_: object, **__: object) -> AbstractContextManager[None]:
    """Make `.cpu()` copy. Paddle frees a tensor after that call, which on a CPU returns the same one."""
    return replaced(paddle.Tensor, "cpu", lambda tensor: tensor._copy_to(paddle.CPUPlace(), True))
