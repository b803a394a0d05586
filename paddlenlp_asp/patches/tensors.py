"""Views of a tensor's memory, and moving it between the host and a device."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from ..masks.arrays import to_host

HALF = (paddle.float16, paddle.bfloat16)


def size_of(tensor: paddle.Tensor) -> int:
    """Return the number of elements, without the device round trip of `numel()`."""
    return math.prod(tensor.shape)


def local(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return this rank's shard of a distributed tensor, sharing its memory, or any other tensor as it is."""
    return tensor._local_value() if tensor.is_dist() else tensor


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


def moved_to(tensor: paddle.Tensor, place: Any) -> paddle.Tensor:
    """Return `tensor` itself if it is on `place`, and otherwise a copy there."""
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


@contextmanager
def moved_for_now(tensors: list[paddle.Tensor], place: Any) -> Iterator[None]:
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
    return moved_to(tensor, paddle.framework._current_expected_place())


def overwrite(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """Copy between CPU tensors of one size. Unlike `copy_`, it keeps `target` a view of its buffer."""
    values = source.detach().astype(target.dtype).contiguous()
    if size_of(values) != size_of(target) or not target.is_contiguous():
        raise RuntimeError(f"Cannot write {source.shape} values over a tensor of shape {target.shape}.")
    ctypes.memmove(target.data_ptr(), values.data_ptr(), size_of(values) * values.element_size())


def snapshot(array: np.ndarray) -> paddle.Tensor:
    """Return a host tensor over the memory of `array`, to which nothing may write again."""
    tensor = paddle.Tensor(np.asarray(array, order="C"), place=paddle.CPUPlace(), zero_copy=True)
    tensor.asp_snapshot = True
    return tensor


def host_copy(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return a `snapshot` of the values that `tensor` has now."""
    return tensor if is_snapshot(tensor) else snapshot(to_host(tensor, copy=True))


def is_snapshot(value: Any) -> bool:
    return hasattr(value, "asp_snapshot")


def as_tensor(array: Any) -> paddle.Tensor:
    """Return a tensor for a result that was computed in NumPy on the host, or in Paddle on a device."""
    return array if isinstance(array, paddle.Tensor) else paddle.to_tensor(np.ascontiguousarray(array))
