"""The few operations that NumPy and Paddle spell differently, so that each algorithm is written once."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from ..errors import ASPError

Array: TypeAlias = Any  # a NumPy array or a Paddle tensor

# NumPy has no bfloat16, so Paddle hands it over as uint16 bit patterns.
_HOST_DTYPES = {"bfloat16": "uint16"}
# Each thread holds a tile's temporaries, and memory bandwidth runs out before the cores do.
_MOST_THREADS = 4


def is_tensor(array: object) -> TypeGuard[Array]:
    paddle = sys.modules.get("paddle")
    return paddle is not None and isinstance(array, paddle.Tensor)


def dtype_name(tensor: Array) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def host_dtype(tensor: Array) -> np.dtype:
    name = dtype_name(tensor)
    return np.dtype(_HOST_DTYPES.get(name, name))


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
    return view.copy() if copy and array.place.is_cpu_place() else view


def host_view(tensor: Array) -> np.ndarray | None:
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
    if array.dtype.kind not in "fiub" and not array.dtype.name.startswith(("bfloat", "float8")):
        raise ASPError(f"A weight must hold real numbers, not {array.dtype}.")
    return array.astype(np.float32 if array.itemsize <= 2 else np.float64)


def _sequentially(work: Callable[[Any], None], tiles: Sequence[Any]) -> None:
    for tile in tiles:
        work(tile)


class NumpyOps:
    # Small enough to stay in the cache, large enough that threads seldom wait for the interpreter.
    tile_size = 1 << 20

    xp: Any = np
    """The array library, for the functions that NumPy and Paddle spell alike."""
    widen = staticmethod(widen)

    def for_each(self, work: Callable[[Any], None], tiles: Sequence[Any]) -> None:
        threads = min(len(tiles), os.cpu_count() or 1, _MOST_THREADS)
        if threads <= 1:
            return _sequentially(work, tiles)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, tiles))

    def finite(self, magnitudes: Array) -> bool:
        return bool(np.isfinite(magnitudes.max()))

    def known_empty(self, flags: Array) -> bool:
        """Return whether no flag is set, if that can be told without waiting for a device."""
        return not flags.any()

    def nonzero(self, values: Array) -> Array:
        return values != 0

    def total(self, flags: Array) -> Array:
        return np.count_nonzero(flags)

    def negative(self, values: Array) -> Array:
        return np.signbit(values)

    def counter(self, flags: Array) -> Array:
        """Return booleans as the smallest integers that can be added."""
        return flags.view(np.int8)

    def count(self, flags: Array, axis: int) -> Array:
        return self.counter(flags).sum(axis, dtype=np.int8, keepdims=True)

    def smallest(self, array: Array, axis: int) -> Array:
        return array.min(axis, keepdims=True)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return np.ascontiguousarray(array.transpose(order))

    def constant(self, array: np.ndarray) -> Array:
        return array

    def empty_mask(self, weight: Array) -> Array:
        return np.empty(weight.shape, bool)


class PaddleOps(NumpyOps):
    """The same operations on a tensor's own device."""

    # A tile costs some forty calls, whatever its size, and its temporaries about 300 MB.
    tile_size = 1 << 24

    for_each = staticmethod(_sequentially)

    def __init__(self, place: Any) -> None:
        self.xp = sys.modules["paddle"]
        self._place = place

    @staticmethod
    def widen(array: Array) -> Array:
        return array if dtype_name(array) == "float64" else array.astype("float32")

    def finite(self, magnitudes: Array) -> bool:
        return bool(magnitudes.isfinite().all())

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

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(list(order)).contiguous()

    def constant(self, array: np.ndarray) -> Array:
        return self.xp.to_tensor(array, place=self._place)

    def empty_mask(self, weight: Array) -> Array:
        return self.xp.zeros_like(weight, dtype="bool")


def operands(weight: Array) -> tuple[Array, NumpyOps]:
    """Return `weight` in the form that is fastest on its device, and the operations for that form."""
    if not is_tensor(weight):
        return np.asarray(weight), NumpyOps()
    view = host_view(weight)
    if view is None:
        return weight.detach(), PaddleOps(weight.place)
    return view, NumpyOps()
