"""The collectives that gloo lacks or gets wrong.

It has no `reduce_scatter`, `all_to_all`, `ReduceOp.AVG` or `*_on_calc_stream`, and its half-precision
reductions return inf in silence. All of gloo's operations are synchronous.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from ..runtime.patching import patch, wrap
from ..runtime.tensors import HALF, flat_view, overwrite, size_of

Gloo = core.ProcessGroupGloo
_SUM = core.ReduceOp.SUM


class Done:
    """The task of an operation that has finished."""

    def wait(self, *_: Any) -> bool:
        return True

    is_completed = synchronize = wait


def install() -> None:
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


def chunk_of(tensor: paddle.Tensor, count: int, index: int) -> paddle.Tensor:
    """Return a view of one of `count` equal chunks of the flattened tensor."""
    size = size_of(tensor) // count
    return flat_view(tensor, index * size, size)


def _synchronous(name: str) -> Callable[..., Any]:
    return lambda group, *args: getattr(group, name)(*args, True)


def _reduced(group: Any, tensor: paddle.Tensor, op: Any, run: Callable[[paddle.Tensor, Any], Any]) -> Any:
    average = op == core.ReduceOp.AVG
    if not average and tensor.dtype not in HALF and tensor.is_contiguous():
        return run(tensor, op)
    with paddle.no_grad():
        total = tensor.contiguous().astype("float32" if tensor.dtype in HALF else tensor.dtype)
        run(total, _SUM if average else op)
        overwrite(tensor, total / group.size() if average else total)
    return Done()


def _all_reduce(original: Callable[..., Any], group: Any, tensor: Any, op: Any, sync_op: bool = True) -> Any:
    return _reduced(group, tensor, op, lambda values, how: original(group, values, how, True))


def _reduce(original: Any, group: Any, tensor: Any, dst: int, op: Any = _SUM, sync_op: bool = True) -> Any:
    return _reduced(group, tensor, op, lambda values, how: original(group, values, dst, how, True))


def _reduce_scatter_tensor(group: Any, out: Any, source: Any, op: Any, sync_op: bool = True) -> Done:
    total = source.detach().contiguous().clone()
    group.all_reduce(total, op, True)
    overwrite(out, chunk_of(total, group.size(), group.rank()))
    return Done()


def _reduce_scatter(group: Any, out: Any, sources: list[Any], op: Any, sync_op: bool = True) -> Done:
    return _reduce_scatter_tensor(group, out, _joined(sources), op)


def _all_to_all_tensor(group: Any, out: Any, source: Any, sync_op: bool = True) -> Done:
    count = group.size()
    everyones = paddle.empty([count * size_of(source)], source.dtype)
    group.all_gather_into_tensor(everyones, flat_view(source.contiguous()), True)
    for sender in range(count):
        mine = chunk_of(everyones, count * count, sender * count + group.rank())
        overwrite(chunk_of(out, count, sender), mine)
    return Done()


def _all_to_all(group: Any, outs: list[Any], sources: list[Any], sync_op: bool = True) -> Done:
    received = _joined(sources)
    _all_to_all_tensor(group, received, received)
    for sender, out in enumerate(outs):
        overwrite(out, chunk_of(received, len(outs), sender))
    return Done()


def _all_gather_partial(group: Any, out: Any, source: Any, count: int, index: int) -> Any:
    return group.all_gather_into_tensor(flat_view(out), chunk_of(source, count, index).clone(), True)


def _joined(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    joined = paddle.empty([sum(map(size_of, tensors))], tensors[0].dtype)
    for index, tensor in enumerate(tensors):
        overwrite(chunk_of(joined, len(tensors), index), tensor)
    return joined
