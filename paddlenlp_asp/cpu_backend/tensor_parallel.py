"""The tensor-parallel operations whose CPU kernels only throw."""

from typing import Any

import paddle
from paddle import _C_ops, distributed

from ..runtime.patching import patch


def install() -> None:
    patch(_C_ops, "c_identity", lambda tensor, *_: tensor.clone())
    patch(_C_ops, "c_split", lambda tensor, rank, count, *_: _columns(tensor, rank, count))
    patch(_C_ops, "c_concat", _concat)
    patch(_C_ops, "c_softmax_with_cross_entropy", _cross_entropy)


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
