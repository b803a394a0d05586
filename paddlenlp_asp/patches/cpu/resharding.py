"""Semi-auto parallel reshards in C++, which has no CPU kernels for reduce-scatter or half precision."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops, distributed
from paddle.base import core

from ..patching import replaced, wrap

_HALF = (paddle.float16, paddle.bfloat16)


def install() -> None:
    wrap(core, "reshard", _reshard)
    wrap(_C_ops, "embedding", _embedding)
    wrap(distributed, "load_state_dict", _without_a_gpu)


def _reshard(reshard: Callable[..., Any], tensor: paddle.Tensor, target: Any) -> paddle.Tensor:
    placements = tensor.placements or []
    if any(one.is_partial() and axis in target.dims_mapping for axis, one in enumerate(placements)):
        summed = [distributed.Replicate() if one.is_partial() else one for one in placements]
        tensor = distributed.reshard(tensor, tensor.process_mesh, summed)
    if tensor.dtype in _HALF:
        return reshard(tensor.astype("float32"), target).astype(tensor.dtype)
    return reshard(tensor, target)


def _embedding(embed: Callable[..., Any], ids: Any, weight: Any, *args: Any) -> Any:
    """With this, no activation of a distributed model is in half precision."""
    distributed_half = isinstance(weight, paddle.Tensor) and weight.is_dist() and weight.dtype in _HALF
    return embed(ids, weight.astype("float32") if distributed_half else weight, *args)


def _without_a_gpu(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It moves to a GPU whatever it passes between ranks."""
    with replaced(paddle.Tensor, "cuda", lambda tensor, *_: tensor):
        load(*args, **kwargs)
