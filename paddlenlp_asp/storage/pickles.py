"""The arrays in a pickle of Paddle or PyTorch, built from their bytes alone: no code in the file runs."""

import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from operator import index
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import ml_dtypes
import numpy as np

_NUMBER_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
# The dtype of each of PyTorch's classes of storage.
_STORAGES = {
    "torch.FloatStorage": "f4",
    "torch.HalfStorage": "f2",
    "torch.DoubleStorage": "f8",
    "torch.LongStorage": "i8",
    "torch.IntStorage": "i4",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "b1",
    "torch.BFloat16Storage": "bfloat16",
}
# The most values that a tensor may have beyond its storage's, as `expand` makes them.
_MAX_REPEATED = 1 << 20


def named_bfloat16(array: np.ndarray) -> np.ndarray:
    """Return a uint16 array as the bfloat16 values that Paddle saves in it, and any other as it is."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


class _ArrayUnpickler(pickle._Unpickler):
    """Builds arrays and dictionaries, and nothing else.

    The unpickler in C allocates whatever a damaged length or memo index says, so this one is in Python. It
    lacks the one opcode that would do the same.
    """

    dispatch: ClassVar = {
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def __init__(self, file: IO[bytes], size: int, allowed: Mapping[str, object]) -> None:
        """`size` is the most bytes in one read, and `allowed` has a stand-in for each name that may occur."""
        bounded = SimpleNamespace(read=lambda count: file.read(min(count, size)), readline=file.readline)
        super().__init__(bounded, encoding="latin1")
        self._allowed = {**allowed, "collections.OrderedDict": OrderedDict}

    def find_class(self, module: str, name: str) -> object:
        key = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if key not in self._allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not part of a weight")
        return self._allowed[key]


class _Saved:
    """Stands in for a tensor or a dtype. NumPy trusts their pickled state, even where it holds pointers."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray | None:
        """Build the array, or return None if it holds no numbers."""
        _, shape, dtype, is_fortran, data = self.state
        code = dtype.arguments[0]
        if code not in _NUMBER_TYPES:
            return None
        values = np.frombuffer(data, np.dtype(code).newbyteorder(dtype.state[1]))
        return values.astype(code, copy=False).reshape(shape, order="F" if is_fortran else "C")


def read_pdparams(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays of a state dict that `paddle.save` has written."""
    # These functions belong to this call alone, because a pickle can set attributes on whatever it names.
    allowed = {
        "numpy.core.multiarray._reconstruct": lambda *_: _Saved(),
        "numpy.ndarray": None,
        "numpy.dtype": lambda *arguments: _Saved(*arguments),
        "builtins.tuple": tuple,
        "__builtin__.tuple": tuple,
        "_codecs.encode": lambda text, _: text.encode("latin1"),
        "__builtin__.bytes": lambda: b"",
    }
    with path.open("rb") as file:
        saved = _ArrayUnpickler(file, path.stat().st_size, allowed).load()
    arrays = {}
    for name, value in saved.items():
        if isinstance(value, tuple):
            # A tensor outside a state dict is saved as (name, array).
            value = value[1]
        array = value.array() if isinstance(value, _Saved) else None
        if array is not None:
            arrays[name] = named_bfloat16(array)
    # Old pickle protocols cannot hold 4 GB, so Paddle cuts larger arrays into slices.
    for name, big in saved.get("UnpackBigParamInfor@@", {}).items():
        arrays[name] = np.concatenate([arrays.pop(key) for key in big["slices"]]).reshape(big["OriginShape"])
    return arrays


def read_torch(path: Path) -> dict[str, np.ndarray]:
    """Read PyTorch's zip format, or the plain run of pickles and storages that it wrote before 1.6."""
    size = path.stat().st_size
    allowed = {**_STORAGES, "torch._utils._rebuild_tensor_v2": lambda *arguments: _Saved(*arguments)}
    dtypes: dict[str, str] = {}

    class TorchUnpickler(_ArrayUnpickler):
        def persistent_load(self, storage: tuple[str, ...]) -> str:
            """Note a storage's dtype, and let its key stand for it."""
            _, dtype, key, *_ = storage
            if dtype not in _STORAGES.values():
                raise ValueError("a storage has an unknown type")
            dtypes[key] = dtype
            return key

    with path.open("rb") as file:
        if file.peek(1).startswith(pickle.PROTO):
            # The first three pickles are a header. Each storage follows its number of values.
            *_, state, keys = (TorchUnpickler(file, size, allowed).load() for _ in range(5))
            data = {}
            for key in keys:
                length = int.from_bytes(file.read(8), "little") * np.dtype(dtypes[key]).itemsize
                data[key] = file.read(min(length, size))
        else:
            archive = zipfile.ZipFile(file)
            # PyTorch does not compress, and real weights hardly shrink.
            if sum(member.file_size for member in archive.infolist()) > 10 * size:
                raise ValueError("it unpacks to more than ten times its size")
            root = archive.namelist()[0].partition("/")[0]
            state = TorchUnpickler(archive.open(f"{root}/data.pkl"), size, allowed).load()
            data = {key: archive.read(f"{root}/data/{key}") for key in dtypes}
    arrays = {}
    for name, tensor in state.items():
        if isinstance(tensor, _Saved):
            key, offset, shape, strides, *_ = tensor.arguments
            arrays[name] = _view_of(np.frombuffer(data[key], dtypes[key]), offset, shape, strides)
    return arrays


def _view_of(storage: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Return a tensor as a view of its storage. `offset` and `strides` count values, as in PyTorch."""
    byte_strides = [index(stride) * storage.itemsize for stride in strides]
    # Unlike as_strided, this constructor rejects a view that reaches outside its buffer.
    array: np.ndarray = np.ndarray(
        shape, storage.dtype, storage, index(offset) * storage.itemsize, byte_strides
    )
    if array.size > storage.size + _MAX_REPEATED:
        raise ValueError(f"a tensor of shape {array.shape} has only {storage.size} values")
    return array


def plain_attributes(path: Path, names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of a pickled object's attributes `names` that are text, numbers or true.

    The object is not built, because its class may be one of a script that is not running.
    """
    steps = [
        (op.name, value) for op, value, _ in pickletools.genops(path.read_bytes()) if "MEMOIZE" not in op.name
    ]
    found: dict[str, Any] = {}
    # An attribute's value is in the step after its name.
    for (_, name), (opcode, value) in pairwise(steps):
        if name not in names:
            continue
        if opcode == "NEWTRUE":
            found[name] = True
        elif re.search("UNICODE|BININT|BINFLOAT", opcode):
            found[name] = value
    return found
