"""The inside of Paddle's optimizers: how they nest, what they update, and where the update happens.

Fleet and semi-auto parallel put wrappers around the user's optimizer. Together they form a *chain*, and each
is a *link*. The type `Optimizer` stands for any link, though most wrappers do not inherit from it.
"""

import functools
from collections.abc import Callable, Iterator
from enum import Enum, auto
from importlib import import_module

import paddle
from paddle.distributed import fleet
from paddle.distributed.auto_parallel.api import _ShardOptimizer
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.framework import Block
from paddle.optimizer import Optimizer

from .call_stack import calling_objects
from .patching import run_after, run_before, wrap

SplitParamOptimizer = DygraphShardingOptimizerV2
WholeWeightOptimizer = DygraphShardingOptimizer | GroupShardedOptimizerStage2
"""The wrapper of sharding stage 1 or 2."""
ParamsGrads = list[tuple[paddle.Tensor, paddle.Tensor]]

_INNER = ("_inner_opt", "_optim", "inner_optimizer", "_optimizer")
_PARAMETER_LISTS = ("_origin_parameter_list", "_ori_parameter_list", "_local_params", "_parameter_list")


def chain(optimizer: Optimizer | None) -> Iterator[Optimizer]:
    """Yield `optimizer` and those that it wraps, outermost first."""
    if optimizer is None:
        return
    yield optimizer
    for name in _INNER:
        # Wrappers forward unknown attributes inwards, and stage 3 makes an optimizer its own `_optim`.
        inner = getattr(optimizer, "__dict__", {}).get(name)
        if inner is not None and inner is not optimizer:
            yield from chain(inner)
            return


def outermost(optimizer: Optimizer) -> Optimizer:
    """From within a step, return the wrapper that Fleet has put around `optimizer` without telling it."""
    for caller in calling_objects():
        may_wrap = type(caller).__module__.startswith("paddle.") and not isinstance(caller, paddle.nn.Layer)
        if may_wrap and any(link is optimizer for link in chain(caller)):
            optimizer = caller
    return optimizer


def stage3_wrapper(optimizer: Optimizer | None) -> GroupShardedStage3 | None:
    """Return the `GroupShardedStage3` that has patched `optimizer`, if any."""
    for link in chain(optimizer):
        if "update_slice" in vars(link):
            return link.update_slice.__self__
    return None


def updaters(optimizer: Optimizer | None) -> list[Optimizer]:
    """Return the links of the chain that write to weights."""
    wrappers = (GroupShardedOptimizerStage2, _ShardOptimizer)
    return [
        link for link in chain(optimizer) if isinstance(link, Optimizer) and not isinstance(link, wrappers)
    ]


def is_decorated(optimizer: Optimizer | None) -> bool:
    """Return whether `decorate` has been called on `optimizer`, or on one that it wraps."""
    return any("asp_mask_hook" in vars(updater) for updater in updaters(optimizer))


def fleet_strategy() -> fleet.DistributedStrategy | None:
    """Return the strategy that `fleet.init` was given, or None before that call."""
    if not fleet.fleet._role_maker:
        return None
    return getattr(fleet.fleet, "_user_defined_strategy", None)


def parameters(optimizer: Optimizer) -> Iterator[paddle.Tensor]:
    """Yield every parameter that the chain knows, those of other ranks too. One may come twice."""
    for owner in filter(None, [*chain(optimizer), stage3_wrapper(optimizer)]):
        for name in _PARAMETER_LISTS:
            for entry in vars(owner).get(name) or ():
                if isinstance(entry, dict):
                    yield from entry["params"]
                else:
                    yield entry


def master_weight(updater: Optimizer, name: str) -> paddle.Tensor | None:
    """Return the fp32 copy that `updater` keeps of the half-precision weight `name`, if any."""
    return getattr(updater, "_master_weights", {}).get(name)


class _Update(Enum):
    """Who is running an update of the weights."""

    NOBODY = auto()
    OPTIMIZER = auto()
    """The optimizer, in its `_create_optimization_pass`."""
    WRAPPER = auto()
    """`shard_optimizer`. Of the optimizer it calls only `_append_optimize_op` and `_finish_update`."""


def around_update(updater: Optimizer, before: Callable[[], None], after: Callable[[list[str]], None]) -> None:
    """Run `before()`, the update, then `after(names of the updated tensors)`.

    `step`, `minimize` and every Fleet wrapper come through here, before any weight goes to another rank.
    """
    running = _Update.NOBODY

    def report(params_grads: ParamsGrads | dict[str, ParamsGrads]) -> None:
        if isinstance(params_grads, dict):
            params_grads = params_grads["params"]
        after([tensor.name for tensor, _ in params_grads])

    def update(
        original: Callable[..., object], params_grads: ParamsGrads, *args: object, **kwargs: object
    ) -> object:
        nonlocal running
        before()
        running = _Update.OPTIMIZER
        try:
            result = original(params_grads, *args, **kwargs)
        finally:
            running = _Update.NOBODY
        report(params_grads)
        return result

    def begin_for_a_wrapper(*_: object) -> None:
        nonlocal running
        if running is _Update.NOBODY:
            running = _Update.WRAPPER
            before()

    def finish_for_a_wrapper(block: Block, params_grads: ParamsGrads) -> None:
        nonlocal running
        if running is not _Update.OPTIMIZER:
            running = _Update.NOBODY
            report(params_grads)

    wrap(updater, "_create_optimization_pass", update)
    run_before(updater, "_append_optimize_op", begin_for_a_wrapper)
    run_after(updater, "_finish_update", finish_for_a_wrapper)


@functools.cache
def on_distributed_load(notice: Callable[[paddle.Tensor], None]) -> None:
    """Call `notice` with each tensor that `paddle.distributed.load_state_dict` is about to overwrite."""

    def notice_all(state_dict: dict[str, object], *_: object, **__: object) -> None:
        for value in state_dict.values():
            if isinstance(value, dict):
                notice_all(value)
            else:
                notice(getattr(value, "local_tensor", value))

    # Patch its two inner loaders, so that it does not matter how the user has imported it.
    module = import_module("paddle.distributed.flex_checkpoint.dcp.load_state_dict")
    run_before(module, "local_load_state_dict", notice_all)
    run_before(module, "load_state_dict_impl", notice_all)
