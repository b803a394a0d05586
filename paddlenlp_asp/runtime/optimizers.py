"""The inside of Paddle's optimizers: how they nest, what they update, and where the update happens."""

import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.auto_parallel.api import _ShardOptimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)

from .call_stack import calling_objects
from .patching import run_before, wrap

_INNER = ("_inner_opt", "_optim", "inner_optimizer", "_optimizer")
_PARAMETER_LISTS = ("_origin_parameter_list", "_ori_parameter_list", "_local_params", "_parameter_list")


def chain(optimizer: Any) -> Iterator[Any]:
    """Yield `optimizer` and those that it wraps, outermost first."""
    while optimizer is not None:
        yield optimizer
        # Wrappers forward unknown attributes inwards, and stage 3 makes an optimizer its own `_optim`.
        inner = (getattr(optimizer, "__dict__", {}).get(name) for name in _INNER)
        optimizer = next((found for found in inner if found is not None and found is not optimizer), None)


def outermost(optimizer: Any) -> Any:
    """From within a step, return the wrapper that Fleet has put around `optimizer` without telling it."""
    for caller in calling_objects():
        wraps = type(caller).__module__.startswith("paddle.") and not isinstance(caller, paddle.nn.Layer)
        if wraps and any(link is optimizer for link in chain(caller)):
            optimizer = caller
    return optimizer


def stage3_wrapper(optimizer: Any) -> Any:
    """Return the `GroupShardedStage3` that has patched `optimizer`, if any."""
    methods = (vars(link).get("update_slice") for link in chain(optimizer))
    return next((method.__self__ for method in methods if method), None)


def updaters(optimizer: Any) -> list[paddle.optimizer.Optimizer]:
    """Return the links of the chain that write to weights."""
    links = (link for link in chain(optimizer) if isinstance(link, paddle.optimizer.Optimizer))
    return [link for link in links if not isinstance(link, (GroupShardedOptimizerStage2, _ShardOptimizer))]


def is_decorated(optimizer: Any) -> bool:
    return any("asp_mask_hook" in vars(updater) for updater in updaters(optimizer))


def fleet_strategy() -> Any:
    """Return the strategy that `fleet.init` was given, or None before that call."""
    return getattr(fleet.fleet, "_user_defined_strategy", None) if fleet.fleet._role_maker else None


def parameters(optimizer: Any) -> Iterator[paddle.Tensor]:
    """Yield every parameter that the chain knows, those of other ranks too. One may come twice."""
    wrapper = stage3_wrapper(optimizer)
    for link in [*chain(optimizer), *([wrapper] if wrapper else [])]:
        for name in _PARAMETER_LISTS:
            for entry in vars(link).get(name) or ():
                yield from entry["params"] if isinstance(entry, dict) else [entry]


def master_weight(updater: paddle.optimizer.Optimizer, name: str) -> paddle.Tensor | None:
    return getattr(updater, "_master_weights", {}).get(name)


def around_step(
    updater: paddle.optimizer.Optimizer, step: Callable[..., Any], before_load: Callable[[], None]
) -> None:
    """Make `updater.step(...)` call `step(original, ...)`, and run `before_load` before a state is loaded."""
    wrap(updater, "step", step)
    run_before(updater, "set_state_dict", lambda *_, **__: before_load())


def around_update(
    updater: paddle.optimizer.Optimizer, before: Callable[[], None], after: Callable[[list[str]], None]
) -> None:
    """Run `before()`, the update, then `after(names of the updated tensors)`.

    `step`, `minimize` and every Fleet wrapper come through here, before any weight goes to another rank.
    """

    inside: list[bool] = []

    def names(params_grads: Any) -> list[str]:
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        return [tensor.name for tensor, _ in pairs]

    def update(original: Callable[..., Any], params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        before()
        inside.append(True)
        try:
            result = original(params_grads, *args, **kwargs)
        finally:
            inside.clear()
        after(names(params_grads))
        return result

    def begin_for_a_wrapper(*_: object) -> None:
        if not inside:
            inside.append(False)
            before()

    def finish_for_a_wrapper(original: Callable[..., Any], block: Any, params_grads: Any) -> Any:
        result = original(block, params_grads)
        if not any(inside):
            inside.clear()
            after(names(params_grads))
        return result

    wrap(updater, "_create_optimization_pass", update)
    # shard_optimizer runs the pass itself, and calls only these of the optimizer inside.
    run_before(updater, "_append_optimize_op", begin_for_a_wrapper)
    wrap(updater, "_finish_update", finish_for_a_wrapper)


@functools.cache
def on_distributed_load(notice: Callable[[Any], None]) -> None:
    """Call `notice` with each tensor that `paddle.distributed.load_state_dict` is about to overwrite."""

    def tell(state: Any) -> None:
        for value in state.values():
            visit = tell if isinstance(value, dict) else notice
            visit(getattr(value, "local_tensor", value))

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tell(kwargs["state_dict"] if "state_dict" in kwargs else args[0])
        return original(*args, **kwargs)

    # Wrap its two inner loaders, so that it does not matter how the user has imported it.
    module = import_module("paddle.distributed.flex_checkpoint.dcp.load_state_dict")
    for name in ("local_load_state_dict", "load_state_dict_impl"):
        wrap(module, name, around)
