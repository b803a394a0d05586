"""The few operations that NumPy and Paddle spell differently, so that each algorithm is written once."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from ..errors import ASPError

if TYPE_CHECKING:
    import paddle
    from paddle.base.core import Place

Array: TypeAlias = Any
"""A NumPy array or a Paddle tensor."""
Index = tuple[int | slice, ...]
"""The index of a part of an array."""


def is_tensor(array: object) -> TypeGuard[paddle.Tensor]:
    """Return whether `array` is a Paddle tensor, without importing Paddle."""
    paddle = sys.modules.get("paddle")
    return paddle is not None and isinstance(array, paddle.Tensor)


def dtype_name(tensor: paddle.Tensor) -> str:
    """Return a name such as `float32`."""
    return str(tensor.dtype).rpartition(".")[2]


def host_dtype(tensor: paddle.Tensor) -> np.dtype:
    """Return a tensor's dtype in NumPy. It has no bfloat16, so Paddle gives that as uint16 bit patterns."""
    return np.dtype(dtype_name(tensor).replace("bfloat16", "uint16"))


def to_host(array: Array, copy: bool = False) -> np.ndarray:
    """Return the values as a NumPy array, which shares the memory of a CPU tensor unless `copy` is set.

    Nothing else in the package brings a tensor to the host. On a device, `Tensor.numpy()` copies and keeps
    the full allocation behind a view, and under sharding every weight is a view of a large buffer.
    """
    if not is_tensor(array):
        return array
    on_host = array.detach().contiguous().cpu()
    view = host_view(on_host)
    if view is None:
        return on_host.numpy()
    if copy and array.place.is_cpu_place():
        return view.copy()
    return view


def host_view(tensor: paddle.Tensor) -> np.ndarray | None:
    """Return a CPU tensor's own memory as a writable array, or None for a tensor on another device."""
    if tensor.is_dist() or not tensor.place.is_cpu_place() or not tensor.is_contiguous() or 0 in tensor.shape:
        return None
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "typestr": host_dtype(tensor).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def widen(array: np.ndarray) -> np.ndarray:
    """Return the same values in float32 or float64."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    if array.dtype in (np.float32, np.float64):
        return array
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise ASPError(f"A weight must hold real numbers, not {array.dtype}.")
    dtype = np.float32 if array.itemsize <= 2 else np.float64
    return array.astype(dtype)


class NumpyOps:
    """The operations on NumPy arrays."""

    # Small enough to stay in the cache, large enough that threads seldom wait for the interpreter.
    tile_size = 1 << 20
    # Each thread holds a tile's temporaries, and memory bandwidth runs out before the cores do.
    most_threads = 4

    xp: ModuleType = np
    """The array library, for the functions that NumPy and Paddle spell alike."""
    widen = staticmethod(widen)

    def for_each(self, work: Callable[[Index], None], tiles: list[Index]) -> None:
        """Call `work` on each of `tiles`, in any order."""
        threads = min(len(tiles), os.cpu_count() or 1, self.most_threads)
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, tiles))
        else:
            for tile in tiles:
                work(tile)

    def known_empty(self, flags: Array) -> bool:
        """Return whether no flag is set, if that can be told without waiting for a device."""
        return not flags.any()

    def nonzero(self, values: Array) -> Array:
        """Return True for each value but 0.0 and -0.0."""
        return values != 0

    def total(self, flags: Array) -> Array:
        """Count all flags that are set."""
        return np.count_nonzero(flags)

    def negative(self, values: Array) -> Array:
        """Return True for each negative value, and for -0.0."""
        return np.signbit(values)

    def counter(self, flags: Array) -> Array:
        """Return booleans as the smallest integers that can be added."""
        return flags.view(np.int8)

    def count(self, flags: Array, axis: int) -> Array:
        """Count the flags that are set along a short axis, and keep that axis."""
        return self.counter(flags).sum(axis, dtype=np.int8, keepdims=True)

    def smallest(self, array: Array, axis: int) -> Array:
        """Return the minimum along an axis, and keep that axis."""
        return array.min(axis, keepdims=True)

    def permute(self, array: Array, order: list[int]) -> Array:
        """Return a contiguous array with the axes in this order."""
        return np.ascontiguousarray(array.transpose(order))

    def constant(self, array: np.ndarray) -> Array:
        """Return a NumPy array in the form that the other operations take."""
        return array


class PaddleOps(NumpyOps):
    """The same operations on a tensor's own device."""

    # A tile costs some forty calls, whatever its size, and its temporaries about 300 MB.
    tile_size = 1 << 24
    most_threads = 1

    def __init__(self, place: Place) -> None:
        self.xp = sys.modules["paddle"]
        self._place = place

    @staticmethod
    def widen(array: Array) -> Array:
        if dtype_name(array) == "float64":
            return array
        return array.astype("float32")

    def known_empty(self, flags: Array) -> bool:
        return False

    def nonzero(self, values: Array) -> Array:
        # Paddle's == and != take floats within 1e-8 of each other for equal.
        return ~((values <= 0) & (values >= 0))

    def total(self, flags: Array) -> Array:
        return flags.sum()

    def negative(self, values: Array) -> Array:
        # Unlike a comparison of the value itself, this tells -0.0 from 0.0.
        return values.reciprocal() < 0

    def counter(self, flags: Array) -> Array:
        return flags.astype("int32")

    def count(self, flags: Array, axis: int) -> Array:
        return self.counter(flags).sum(axis, dtype="int32", keepdim=True)

    def smallest(self, array: Array, axis: int) -> Array:
        return array.min(axis, keepdim=True)

    def permute(self, array: Array, order: list[int]) -> Array:
        return array.transpose(order).contiguous()

    def constant(self, array: np.ndarray) -> Array:
        return self.xp.to_tensor(array, place=self._place)


def operands(weight: Array) -> tuple[Array, NumpyOps]:
    """Return `weight` in the form that is fastest on its device, and the operations for that form."""
    if not is_tensor(weight):
        return np.asarray(weight), NumpyOps()
    view = host_view(weight)
    if view is None:
        return weight.detach(), PaddleOps(weight.place)
    return view, NumpyOps()
