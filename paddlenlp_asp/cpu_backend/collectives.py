"""The collectives that gloo lacks or gets wrong.

It has no `reduce_scatter`, `all_to_all`, `ReduceOp.AVG` or `*_on_calc_stream`, and its half-precision
reductions return inf in silence. All of gloo's operations are synchronous.
"""

from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.core import ProcessGroupGloo as Gloo
from paddle.base.core import ReduceOp
from paddle.base.core import task as Task

from ..runtime.patching import patch, wrap
from ..runtime.tensors import HALF, flat_view, overwrite, size_of
from .half_precision import in_fp32


class Done:
    """The task of an operation that has finished."""

    def wait(self, *_: object) -> bool:
        return True

    is_completed = synchronize = wait


def install() -> None:
    """Add the collectives to gloo's process groups."""
    # Paddle asks for it before every average. An old version makes it scale and sum by itself.
    vars(core).setdefault("nccl_version", lambda: 0)
    wrap(Gloo, "all_reduce", _all_reduce)
    wrap(Gloo, "reduce", _reduce)
    for name, function in {
        "reduce_scatter_tensor": _reduce_scatter_tensor,
        "reduce_scatter": _reduce_scatter,
        "all_to_all": _all_to_all,
        "all_to_all_tensor": _all_to_all_tensor,
        "all_gather_partial": _all_gather_partial,
    }.items():
        patch(Gloo, name, function)
        patch(Gloo, f"{name}_on_calc_stream", function)
    for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "reduce", "scatter"):
        patch(Gloo, f"{name}_on_calc_stream", _synchronous(name))


def chunk_of(tensor: Tensor, count: int, index: int) -> Tensor:
    """Return a view of one of `count` equal chunks of the flattened tensor."""
    size = size_of(tensor) // count
    return flat_view(tensor, index * size, size)


def _synchronous(name: str) -> Callable[..., Task]:
    """Return a method that calls the group's method `name` with `sync_op` set."""

    def method(group: Gloo, *args: object) -> Task:
        return getattr(group, name)(*args, True)

    return method


def _all_reduce(
    original: Callable[..., Task], group: Gloo, tensor: Tensor, op: ReduceOp, sync_op: bool = True
) -> Task:
    return _reduce_with(original, group, tensor, op)


def _reduce(
    original: Callable[..., Task],
    group: Gloo,
    tensor: Tensor,
    dst: int,
    op: ReduceOp = ReduceOp.SUM,
    sync_op: bool = True,
) -> Task:
    return _reduce_with(original, group, tensor, op, dst)


def _reduce_with(original: Callable[..., Task], group: Gloo, tensor: Tensor, op: ReduceOp, *dst: int) -> Task:
    """Reduce `tensor` in place, through a contiguous fp32 copy or a sum where gloo needs that."""
    if op != ReduceOp.AVG and tensor.dtype not in HALF and tensor.is_contiguous():
        return original(group, tensor, *dst, op, True)
    with paddle.no_grad():
        total = in_fp32(tensor.contiguous())
        if op == ReduceOp.AVG:
            original(group, total, *dst, ReduceOp.SUM, True)
            total = total / group.size()
        else:
            original(group, total, *dst, op, True)
        overwrite(tensor, total)
    return Done()


def _reduce_scatter_tensor(
    group: Gloo, out: Tensor, source: Tensor, op: ReduceOp, sync_op: bool = True
) -> Task:
    total = source.detach().contiguous().clone()
    group.all_reduce(total, op, True)
    overwrite(out, chunk_of(total, group.size(), group.rank()))
    return Done()


def _reduce_scatter(
    group: Gloo, out: Tensor, sources: list[Tensor], op: ReduceOp, sync_op: bool = True
) -> Task:
    return _reduce_scatter_tensor(group, out, _joined(sources), op)


def _all_to_all_tensor(group: Gloo, out: Tensor, source: Tensor, sync_op: bool = True) -> Task:
    count = group.size()
    all_sources = paddle.empty([count * size_of(source)], source.dtype)
    group.all_gather_into_tensor(all_sources, flat_view(source.contiguous()), True)
    for sender in range(count):
        received = chunk_of(all_sources, count * count, sender * count + group.rank())
        overwrite(chunk_of(out, count, sender), received)
    return Done()


def _all_to_all(group: Gloo, outs: list[Tensor], sources: list[Tensor], sync_op: bool = True) -> Task:
    received = _joined(sources)
    _all_to_all_tensor(group, received, received)
    for sender, out in enumerate(outs):
        overwrite(out, chunk_of(received, len(outs), sender))
    return Done()


def _all_gather_partial(group: Gloo, out: Tensor, source: Tensor, count: int, index: int) -> Task:
    return group.all_gather_into_tensor(flat_view(out), chunk_of(source, count, index).clone(), True)


def _joined(tensors: list[Tensor]) -> Tensor:
    """Return a copy of tensors of one size, with a row for each."""
    return paddle.stack([flat_view(tensor.contiguous()) for tensor in tensors])
