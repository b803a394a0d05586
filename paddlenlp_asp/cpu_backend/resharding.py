"""Fixes for semi-auto resharding, whose C++ has no CPU kernels for reduce-scatter or half precision."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops, distributed
from paddle.base import core

from ..runtime.patching import replaced, wrap
from ..runtime.tensors import HALF


def install() -> None:
    wrap(core, "reshard", _reshard)
    wrap(_C_ops, "embedding", _embedding)
    wrap(distributed, "load_state_dict", _without_a_gpu)


def _reshard(reshard: Callable[..., Any], tensor: paddle.Tensor, target: Any) -> paddle.Tensor:
    placements = tensor.placements or []
    if any(place.is_partial() and axis in target.dims_mapping for axis, place in enumerate(placements)):
        summed = [distributed.Replicate() if place.is_partial() else place for place in placements]
        tensor = distributed.reshard(tensor, tensor.process_mesh, summed)
    if tensor.dtype in HALF:
        return reshard(tensor.astype("float32"), target).astype(tensor.dtype)
    return reshard(tensor, target)


def _embedding(embed: Callable[..., Any], ids: Any, weight: Any, *args: Any) -> Any:
    """Embed in fp32, so that no activation of a distributed model is in half precision."""
    distributed_half = isinstance(weight, paddle.Tensor) and weight.is_dist() and weight.dtype in HALF
    return embed(ids, weight.astype("float32") if distributed_half else weight, *args)


def _without_a_gpu(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Keep the tensors on the CPU, because `load` moves whatever it passes between ranks to a GPU."""
    with replaced(paddle.Tensor, "cuda", lambda tensor, *_: tensor):
        load(*args, **kwargs)
