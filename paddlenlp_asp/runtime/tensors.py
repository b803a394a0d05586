"""Views of a tensor's memory, and moving it between the host and a device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import paddle
from paddle.base.core import Place
from paddle.distributed import Placement, ProcessMesh, Replicate

from ..masks import arrays
from ..masks.arrays import Array, to_host

HALF = (paddle.float16, paddle.bfloat16)
_CHUNKS = 16
# Smaller chunks would save nothing worth the calls, and larger ones are no faster.
_FEWEST_VALUES = 1 << 16
_MOST_VALUES = 1 << 24


def size_of(tensor: paddle.Tensor) -> int:
    """Return the number of elements, without the device round trip of `numel()`."""
    return math.prod(tensor.shape)


def local(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return this rank's shard of a distributed tensor, sharing its memory, or any other tensor as it is."""
    return tensor._local_value() if tensor.is_dist() else tensor


def replicated(tensor: paddle.Tensor) -> paddle.Tensor:
    """Give each rank of a distributed tensor's mesh the whole of it. It is collective."""
    mesh = tensor.process_mesh
    return paddle.distributed.reshard(tensor, mesh, [Replicate()] * mesh.ndim)


def whole(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return all of a distributed tensor as a plain one, which is collective, or any other as it is."""
    return local(replicated(tensor)) if tensor.is_dist() else tensor


def over_replicas(mesh: ProcessMesh, placement: Placement) -> list[Placement]:
    """Return `placement` for the data-parallel axis of `mesh`, and a replication for each other."""
    return [placement if name == "dp" else Replicate() for name in mesh.dim_names]


def has_distributed_weights(model: paddle.nn.Layer) -> bool:
    """Return whether `model` is one of semi-auto parallel."""
    return any(weight.is_dist() for weight in model.parameters())


def flat_view(tensor: paddle.Tensor, begin: int = 0, size: int | None = None) -> paddle.Tensor:
    """Return `size` elements from `begin`, which share memory with `tensor` and are hidden from autograd.

    Ordinary slicing copies when Paddle's stride kernels are off, and a write to it would be lost.
    """
    flat = paddle.Tensor()
    tensor._share_buffer_to(flat)
    flat.get_tensor()._set_dims([size_of(tensor)])
    return flat if size is None else flat._slice(begin, begin + size)


def shaped_view(tensor: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    """Return the first elements of `tensor` in `shape`, sharing its memory as `flat_view` does."""
    view = flat_view(tensor, 0, math.prod(shape))
    view.get_tensor()._set_dims(list(shape))
    return view


def moved_to(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    """Return `tensor` itself if it is on `place`, and otherwise a copy there."""
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


@contextmanager
def temporarily_on(tensors: list[paddle.Tensor], place: Place) -> Iterator[None]:
    """Keep the memory of `tensors` on `place` inside. They stay the same objects, under the same names."""
    elsewhere = [(tensor, tensor.place) for tensor in tensors if not tensor.place._equals(place)]
    for tensor, _ in elsewhere:
        moved_to(tensor, place)._share_buffer_to(tensor)
    try:
        yield
    finally:
        for tensor, home in elsewhere:
            moved_to(tensor, home)._share_buffer_to(tensor)


def on_current_device(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return `tensor` itself if it is on the current device, and otherwise a copy there."""
    return moved_to(tensor, paddle.framework._current_expected_place())


def overwrite(target: paddle.Tensor, values: paddle.Tensor) -> None:
    """Write `values` into `target` in place. Unlike `copy_`, it keeps `target` a view of its buffer."""
    if size_of(values) != size_of(target) or not target.is_contiguous():
        raise RuntimeError(f"Cannot write {values.shape} values over a tensor of shape {target.shape}.")
    source, _ = arrays.operands(flat_view(values.detach().astype(target.dtype).contiguous()))
    destination, _ = arrays.operands(flat_view(target))
    destination[:] = source


def snapshot(array: np.ndarray) -> paddle.Tensor:
    """Return a host tensor over the memory of `array`, to which nothing may write again."""
    tensor = paddle.Tensor(np.asarray(array, order="C"), place=paddle.CPUPlace(), zero_copy=True)
    tensor.asp_snapshot = True
    return tensor


def host_copy(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return a `snapshot` of the values that `tensor` has now."""
    return tensor if is_snapshot(tensor) else snapshot(to_host(tensor, copy=True))


def is_snapshot(value: object) -> bool:
    """Return whether `value` is a tensor that `snapshot` has made, which needs no further copy."""
    return hasattr(value, "asp_snapshot")


def as_inputs(batch: dict[str, np.ndarray]) -> dict[str, paddle.Tensor]:
    """Return a batch of host arrays as the model's inputs, on the current device."""
    return {name: paddle.to_tensor(values) for name, values in batch.items()}


def as_tensor(array: Array) -> paddle.Tensor:
    """Return a tensor for a result that was computed in NumPy on the host, or in Paddle on a device."""
    if isinstance(array, paddle.Tensor):
        return array
    return paddle.to_tensor(np.ascontiguousarray(array))


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    """Cut a `[rows, width]` matrix into runs of rows of about a sixteenth of it each.

    Work on logits needs this: in float32, 4,096 tokens of Llama 3 take 2 GiB for each temporary tensor.
    """
    values = min(max(rows * width // _CHUNKS, _FEWEST_VALUES), _MOST_VALUES)
    step = max(values // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def pack(flags: paddle.Tensor) -> paddle.Tensor:
    """Store a flat boolean tensor with one bit for each value, on the same device."""
    padding = paddle.zeros([-size_of(flags) % 8], "int32")
    octets = paddle.concat([flags.astype("int32"), padding]).reshape([-1, 8])
    return (octets * _bit_values()).sum(1).astype("uint8")


def unpack(packed: paddle.Tensor, size: int) -> paddle.Tensor:
    """Return the first `size` flags that `pack` has stored."""
    host = arrays.host_view(packed)
    if host is not None:
        return paddle.to_tensor(np.unpackbits(host, count=size, bitorder="little").view(bool), place="cpu")
    flags = paddle.bitwise_and(packed.unsqueeze(1), _bit_values().astype("uint8"))
    return flat_view(flags.astype("bool"), 0, size)


def _bit_values() -> paddle.Tensor:
    # Compute them on the device, because a copy from the host would make the host wait.
    return paddle.bitwise_left_shift(paddle.ones([8], "int32"), paddle.arange(8, dtype="int32"))
