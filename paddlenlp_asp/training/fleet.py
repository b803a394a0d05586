"""`strategy.asp`, for a Fleet loop of the user's own."""

from typing import Any

import paddle
from paddle.distributed import fleet

from ..errors import ASPError
from ..runtime.optimizers import fleet_strategy
from .optimizer_hook import decorate

# Fleet would rewrite the Program for each of these, and under the default IR does so for some only.
_PARALLEL_REWRITES = ("sharding", "pipeline", "tensor_parallel", "dgc", "localsgd", "adaptive_localsgd")
_STATIC_REWRITES = ("amp", *_PARALLEL_REWRITES, "recompute", "gradient_merge", "lamb", "lars", "qat")


def distributed_optimizer(optimizer: Any, strategy: Any = None) -> Any:
    """Call `fleet.distributed_optimizer`. With `strategy.asp`, the result keeps pruned weights N:M.

    Without `strategy`, the one that was given to `fleet.init` is used.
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
