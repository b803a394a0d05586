"""The operations of tensor parallel and of semi-auto resharding that have no kernel on a CPU."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops, distributed
from paddle.base import core

from ..runtime.patching import patch, replaced, wrap
from ..runtime.tensors import HALF


def install() -> None:
    patch(_C_ops, "c_identity", lambda tensor, *_: tensor.clone())
    patch(_C_ops, "c_split", lambda tensor, rank, count, *_: _columns(tensor, rank, count))
    patch(_C_ops, "c_concat", _concat)
    patch(_C_ops, "c_softmax_with_cross_entropy", _cross_entropy)
    wrap(core, "reshard", _reshard)
    wrap(_C_ops, "embedding", _embedding)
    wrap(distributed, "load_state_dict", _without_a_gpu)


def _columns(tensor: paddle.Tensor, rank: int, count: int) -> paddle.Tensor:
    return paddle.split(tensor, count, axis=-1)[rank].contiguous()


class _Concat(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, tensor: paddle.Tensor, group: Any) -> paddle.Tensor:
        context.group = group
        shards: list[paddle.Tensor] = []
        distributed.all_gather(shards, tensor.contiguous(), group)
        return paddle.concat(shards, axis=-1)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _columns(gradient, context.group.rank, context.group.nranks)


def _concat(tensor: paddle.Tensor, rank: int, count: int, group_id: int, *_: Any) -> paddle.Tensor:
    return _Concat.apply(tensor, distributed.get_group(group_id))


def _cross_entropy(
    logits: paddle.Tensor, labels: paddle.Tensor, ignored: int, group_id: int, rank: int, count: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    full = _concat(logits, rank, count, group_id)
    loss = paddle.nn.functional.cross_entropy(full, labels, ignore_index=ignored, reduction="none")
    return _columns(paddle.nn.functional.softmax(full.detach()), rank, count), loss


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
