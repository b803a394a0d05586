"""The operations of tensor parallel and of semi-auto resharding that have no kernel on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import paddle
from paddle import _C_ops, distributed
from paddle.autograd import PyLayerContext
from paddle.base import core
from paddle.distributed.communication.group import Group

from ..runtime.patching import patch, replaced, run_inside, wrap
from ..runtime.tensors import HALF
from .half_precision import in_fp32


def install() -> None:
    """Replace those operations by ones that a CPU has."""
    patch(_C_ops, "c_identity", lambda tensor, *_: tensor.clone())
    patch(_C_ops, "c_split", _columns)
    patch(_C_ops, "c_concat", _concat)
    patch(_C_ops, "c_softmax_with_cross_entropy", _cross_entropy)
    wrap(core, "reshard", _reshard)
    wrap(_C_ops, "embedding", _embedding)
    run_inside(distributed, "load_state_dict", _without_a_gpu)


def _columns(tensor: paddle.Tensor, rank: int, count: int, *_: object) -> paddle.Tensor:
    return paddle.split(tensor, count, axis=-1)[rank].contiguous()


class _Concat(paddle.autograd.PyLayer):
    """Joins the ranks' columns. Backwards, each rank takes its own columns of the gradient."""

    @staticmethod
    def forward(context: PyLayerContext, tensor: paddle.Tensor, group: Group) -> paddle.Tensor:
        context.group = group
        shards: list[paddle.Tensor] = []
        distributed.all_gather(shards, tensor.contiguous(), group)
        return paddle.concat(shards, axis=-1)

    @staticmethod
    def backward(context: PyLayerContext, gradient: paddle.Tensor) -> paddle.Tensor:
        return _columns(gradient, context.group.rank, context.group.nranks)


def _concat(tensor: paddle.Tensor, rank: int, count: int, group_id: int, *_: object) -> paddle.Tensor:
    return _Concat.apply(tensor, distributed.get_group(group_id))


def _cross_entropy(
    logits: paddle.Tensor, labels: paddle.Tensor, ignored: int, group_id: int, rank: int, count: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    full = _concat(logits, rank, count, group_id)
    loss = paddle.nn.functional.cross_entropy(full, labels, ignore_index=ignored, reduction="none")
    return _columns(paddle.nn.functional.softmax(full.detach()), rank, count), loss


def _reshard(
    reshard: Callable[..., paddle.Tensor], tensor: paddle.Tensor, target: core.TensorDistAttr
) -> paddle.Tensor:
    """Reshard in fp32, and add up a partial tensor before it is cut."""
    placements = tensor.placements or []
    if any(place.is_partial() and axis in target.dims_mapping for axis, place in enumerate(placements)):
        summed = [distributed.Replicate() if place.is_partial() else place for place in placements]
        tensor = distributed.reshard(tensor, tensor.process_mesh, summed)
    if tensor.dtype in HALF:
        return reshard(tensor.astype("float32"), target).astype(tensor.dtype)
    return reshard(tensor, target)


def _embedding(
    embed: Callable[..., paddle.Tensor], ids: paddle.Tensor, weight: paddle.Tensor, *args: object
) -> paddle.Tensor:
    """Embed in fp32, so that no activation of a distributed model is in half precision."""
    if isinstance(weight, paddle.Tensor) and weight.is_dist():
        weight = in_fp32(weight)
    return embed(ids, weight, *args)


def _without_a_gpu(*_: object, **__: object) -> AbstractContextManager[None]:
    """Keep the tensors on the CPU, because a load moves whatever it passes between ranks to a GPU."""
    return replaced(paddle.Tensor, "cuda", lambda tensor, *_: tensor)
