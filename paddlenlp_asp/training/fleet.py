"""`strategy.asp`, for a Fleet loop of the user's own."""

import paddle
from paddle.distributed import fleet
from paddle.optimizer import Optimizer

from ..errors import ASPError
from ..runtime.optimizers import fleet_strategy
from .optimizer_hook import decorate

# Fleet would rewrite the Program for each of these, and under the default IR does so for some only.
_STATIC_REWRITES = (
    "amp",
    "sharding",
    "pipeline",
    "tensor_parallel",
    "dgc",
    "localsgd",
    "adaptive_localsgd",
    "recompute",
    "gradient_merge",
    "lamb",
    "lars",
    "qat",
)


def distributed_optimizer(
    optimizer: Optimizer, strategy: fleet.DistributedStrategy | None = None
) -> Optimizer:
    """Call `fleet.distributed_optimizer`. With `strategy.asp`, the result keeps pruned weights N:M.

    Args:
        optimizer: A Paddle optimizer.
        strategy: Fleet's strategy. Default: the one that was given to `fleet.init`.

    Returns:
        Fleet's optimizer. In a static graph with `strategy.asp`, `optimizer` itself, decorated.
    """
    at_init = fleet_strategy()
    if at_init is None:
        raise ASPError("Call fleet.init before distributed_optimizer.")
    chosen = strategy or at_init
    if not isinstance(chosen, fleet.DistributedStrategy):
        raise ASPError(f"strategy must be a fleet.DistributedStrategy, not {type(chosen).__name__}.")
    if not chosen.asp:
        return fleet.distributed_optimizer(optimizer, strategy)
    if paddle.in_dynamic_mode():
        return decorate(fleet.distributed_optimizer(optimizer, strategy))
    for name in _STATIC_REWRITES:
        if getattr(chosen, name):
            raise ASPError(f"strategy.asp with strategy.{name} is not supported in a static graph.")
    return decorate(optimizer)
