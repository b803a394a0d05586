"""Views of a tensor's memory, and moving it between the host and a device."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..masks.arrays import to_host


def size_of(tensor: paddle.Tensor) -> int:
    """The number of elements, without the device round trip of `numel()`."""
    return math.prod(tensor.shape)


def local(tensor: paddle.Tensor) -> paddle.Tensor:
    """Of a distributed tensor this rank's block, sharing its memory. Any other tensor itself."""
    return tensor._local_value() if tensor.is_dist() else tensor


def flat_view(tensor: paddle.Tensor, begin: int = 0, size: int | None = None) -> paddle.Tensor:
    """`size` elements from `begin`, sharing memory with `tensor` and hidden from autograd.

    Ordinary slicing copies when Paddle's stride kernels are off, and a write to it would be lost.
    """
    flat = paddle.Tensor()
    tensor._share_buffer_to(flat)
    flat.get_tensor()._set_dims([size_of(tensor)])
    return flat if size is None else flat._slice(begin, begin + size)


def shaped_view(tensor: paddle.Tensor, shape: Sequence[int]) -> paddle.Tensor:
    """The first elements of `tensor` in `shape`, sharing its memory as `flat_view` does."""
    view = flat_view(tensor, 0, math.prod(shape))
    view.get_tensor()._set_dims(list(shape))
    return view


def moved_to(tensor: paddle.Tensor, place: Any) -> paddle.Tensor:
    """`tensor` itself if it is on `place`, else a copy there."""
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


def move_in_place(tensor: paddle.Tensor, place: Any) -> None:
    """Move the memory of `tensor` to `place`. It stays the same object, under the same name."""
    moved_to(tensor, place)._share_buffer_to(tensor)


def on_current_device(tensor: paddle.Tensor) -> paddle.Tensor:
    return moved_to(tensor, paddle.framework._current_expected_place())


def overwrite(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """Copy between CPU tensors of one size. Unlike `copy_`, it keeps `target` a view of its buffer."""
    values = source.detach().astype(target.dtype).contiguous()
    if size_of(values) != size_of(target) or not target.is_contiguous():
        raise RuntimeError(f"Cannot write {source.shape} values over a tensor of shape {target.shape}.")
    ctypes.memmove(target.data_ptr(), values.data_ptr(), size_of(values) * values.element_size())


def snapshot(array: np.ndarray) -> paddle.Tensor:
    """A host tensor over the memory of `array`, to which nothing will write again."""
    tensor = paddle.Tensor(np.asarray(array, order="C"), place=paddle.CPUPlace(), zero_copy=True)
    tensor.asp_snapshot = True
    return tensor


def host_copy(tensor: paddle.Tensor) -> paddle.Tensor:
    """A `snapshot` of the values that `tensor` has now."""
    return tensor if is_snapshot(tensor) else snapshot(to_host(tensor, copy=True))


def is_snapshot(value: Any) -> bool:
    return hasattr(value, "asp_snapshot")


def as_tensor(array: Any) -> paddle.Tensor:
    """Of a result that was worked out in NumPy on the host, or in Paddle on a device."""
    return array if isinstance(array, paddle.Tensor) else paddle.to_tensor(np.ascontiguousarray(array))
