"""Fixes Fleet's sharding stages and its pipeline.

- Stage 1 with `enable_stage1_overlap` applies no weight decay.
- Stage 1 with `enable_stage1_tensor_fusion` saves an optimizer state that no checkpoint can load.
- Stage 1 makes a gradient of zeros for each frozen weight, as of the base under LoRA, and sends it each step.
- Stage 3 renames each sliced weight to `slice@name`, so a rule that goes by names decays none of them.
- Under stage 3, `load_best_model_at_end` leaves the slices as they were.
- Under stage 3, every rank copies the full model to its host for a checkpoint, though only one writes it.
- A pipeline counts a weight that its stages share twice in the gradient norm.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import paddle
from paddle import distributed, nn
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
)
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.optimizer import Optimizer
from paddlenlp.trainer import Trainer

from ..runtime import optimizers
from ..runtime.layers import is_gathering_hook
from ..runtime.patching import layers_in, patch, replaced, wrap
from ..runtime.tensors import shaped_view

SLICE_PREFIX = "slice@"


def wrapper_around(model: nn.Layer) -> GroupShardedStage3 | None:
    """Return the wrapper that has sliced `model`, if any. Only its forward hooks lead back to it."""
    for layer in model.sublayers(include_self=True):
        for hook in layer._forward_pre_hooks.values():
            if is_gathering_hook(hook):
                return inspect.getclosurevars(hook).nonlocals["self"]
    return None


def is_sliced(weight: paddle.Tensor) -> bool:
    """Return whether stage 3 holds only this rank's slice of `weight` at the moment."""
    return getattr(weight, "status", None) == "part"


@cache
def skip_frozen_gradients() -> None:
    """Have stage 1 reduce only the gradients of trained weights."""
    wrap(DygraphShardingOptimizer, "reduce_gradients", _reduce_trained)


def _reduce_trained(
    reduce: Callable[..., None], optimizer: Optimizer, weights: list[paddle.Tensor], topology: object
) -> None:
    reduce(optimizer, [weight for weight in weights if not weight.stop_gradient], topology)


def restore_weight_decay(optimizer: Optimizer) -> None:
    """Under stage 3, make the rule of weight decay see each weight's own name."""
    if not optimizers.stage3_wrapper(optimizer):
        return
    for updater in optimizers.updaters(optimizer):
        rule = getattr(updater, "_apply_decay_param_fun", None)
        if rule and getattr(rule, "func", None) is not _decays:
            updater._apply_decay_param_fun = partial(_decays, rule)


def _decays(rule: Callable[[str], bool], name: str) -> bool:
    return rule(name.removeprefix(SLICE_PREFIX))


def copying_only_what_is_saved(trainer: Trainer) -> AbstractContextManager[None]:
    """Inside, a rank that writes no weights takes part in gathering them, and keeps none."""
    wrapper = optimizers.stage3_wrapper(trainer.optimizer)
    if wrapper is None or trainer.args.should_save_model_state:
        return nullcontext()

    def gather_and_drop(**_: bool) -> None:
        for weight in wrapper._layer.parameters():
            if weight.trainable and is_sliced(weight):
                gathered(wrapper, weight)

    return replaced(wrapper, "get_all_parameters", gather_and_drop)


def gathered(wrapper: GroupShardedStage3, weight: paddle.Tensor) -> paddle.Tensor:
    """Join the slices of a weight in a new tensor. It is collective."""
    padded = paddle.empty([wrapper._param2buffer_size[weight.name]], weight.dtype)
    wrapper._group.process_group.all_gather(weight.fw_storage, padded).wait()
    return shaped_view(padded, weight.shape)


@contextmanager
def loading_into_slices(optimizer: Optimizer | None) -> Iterator[None]:
    """Give the sliced weights memory inside, and copy what was loaded into their slices afterwards."""
    wrapper = optimizers.stage3_wrapper(optimizer)
    if wrapper:
        wrapper.init_slice_param()
    yield
    if wrapper:
        wrapper.align_param_to_buffer_and_clear_slice_param()


def update_weight_by_weight(optimizer: Optimizer) -> None:
    """Update each weight by itself, while communication stays fused. Call it before the first step."""
    for link in optimizers.chain(optimizer):
        if isinstance(link, DygraphShardingOptimizer) and (link.tensor_fusion or link.comm_overlap):
            patch(link, "fuse_optimizer", False)
            if link.origin_decay_param_fun is not None:
                link._set_inner_opt_attr("_apply_decay_param_fun", link.origin_decay_param_fun)


def shared_weights(model: nn.Layer) -> Iterator[tuple[paddle.Tensor, list[int]]]:
    """Yield each weight that stages share, with the ranks that hold it."""
    for layer in layers_in(model, PipelineLayer):
        for sharing in layer.shared_comm.values():
            for name in sharing["weight_attr"]:
                yield getattr(sharing["layer"], name), sharing["ranks"]


def count_shared_weights_once(model: nn.Layer) -> None:
    """Leave a weight that stages share to the first of them, in the gradient norm."""
    for weight, ranks in shared_weights(model):
        weight.is_firstly_shared = distributed.get_rank() == min(ranks)
