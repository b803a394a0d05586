"""The arrays in a pickle of Paddle or PyTorch, built from their bytes alone: no code in the file runs."""

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from itertools import pairwise
from operator import index
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import ml_dtypes
import numpy as np

_NUMBER_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_STORAGES = {"Float": "f4", "Half": "f2", "Double": "f8", "Long": "i8", "Int": "i4", "Byte": "u1"}
_STORAGES |= {"Bool": "b1", "BFloat16": "bfloat16"}
# The most values that a tensor may have beyond its storage's, as `expand` makes them.
_MOST_REPEATED = 1 << 20


def named_bfloat16(array: np.ndarray) -> np.ndarray:
    """Return a uint16 array as the bfloat16 values that Paddle saves in it, and any other as it is."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


class _ArrayUnpickler(pickle._Unpickler):
    """Builds arrays and dictionaries, and nothing else.

    The unpickler in C allocates whatever a damaged length or memo index says, and so does one opcode here.
    """

    dispatch: ClassVar = {
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def __init__(self, file: IO[bytes], size: int, allowed: dict[str, Any]) -> None:
        bounded = SimpleNamespace(read=lambda count: file.read(min(count, size)), readline=file.readline)
        super().__init__(bounded, encoding="latin1")
        self._allowed = allowed | {"collections.OrderedDict": OrderedDict}

    def find_class(self, module: str, name: str) -> Any:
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
        _, shape, dtype, fortran, data = self.state
        if (code := dtype.arguments[0]) not in _NUMBER_TYPES:
            return None
        values = np.frombuffer(data, np.dtype(code).newbyteorder(dtype.state[1]))
        return values.astype(code, copy=False).reshape(shape, order="F" if fortran else "C")


def read_pdparams(path: Path) -> dict[str, np.ndarray]:
    # These functions belong to this call alone, because a pickle can set attributes on whatever it names.
    allowed: dict[str, Any] = {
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
    # A tensor outside a state dict is saved as (name, array).
    state = {name: value[1] if isinstance(value, tuple) else value for name, value in saved.items()}
    state = {name: value.array() if isinstance(value, _Saved) else value for name, value in state.items()}
    # Old pickle protocols cannot hold 4 GB, so Paddle cuts larger arrays into slices.
    for name, big in state.pop("UnpackBigParamInfor@@", {}).items():
        state[name] = np.concatenate([state.pop(key) for key in big["slices"]]).reshape(big["OriginShape"])
    return {name: named_bfloat16(array) for name, array in state.items() if isinstance(array, np.ndarray)}


def read_torch(path: Path) -> dict[str, np.ndarray]:
    """Read PyTorch's zip format, or the plain run of pickles and storages that it wrote before 1.6."""
    dtypes: dict[str, str] = {}
    allowed: dict[str, Any] = {f"torch.{name}Storage": code for name, code in _STORAGES.items()}
    allowed["torch._utils._rebuild_tensor_v2"] = lambda *arguments: _Saved(*arguments)

    class TorchUnpickler(_ArrayUnpickler):
        def persistent_load(self, saved: Any) -> str:
            if saved[1] not in _STORAGES.values():
                raise ValueError("a storage has an unknown type")
            dtypes[saved[2]] = saved[1]
            return saved[2]

    with path.open("rb") as file:
        size = path.stat().st_size
        if file.peek(1).startswith(pickle.PROTO):
            *_, state, keys = (TorchUnpickler(file, size, allowed).load() for _ in range(5))
            lengths = (
                int.from_bytes(file.read(8), "little") * np.dtype(dtypes[key]).itemsize for key in keys
            )
            data = {key: file.read(min(length, size)) for key, length in zip(keys, lengths, strict=True)}
        else:
            archive = zipfile.ZipFile(file)
            # PyTorch does not compress, and real weights hardly shrink.
            if sum(member.file_size for member in archive.infolist()) > 10 * size:
                raise ValueError("it unpacks to more than ten times its size")
            root = archive.namelist()[0].partition("/")[0]
            state = TorchUnpickler(archive.open(f"{root}/data.pkl"), size, allowed).load()
            data = {key: archive.read(f"{root}/data/{key}") for key in dtypes}
    storages = {key: np.frombuffer(data[key], dtypes[key]) for key in data}
    tensors = {name: saved.arguments for name, saved in state.items() if isinstance(saved, _Saved)}
    return {name: _view_of(storages[key], *layout[:3]) for name, (key, *layout) in tensors.items()}


def _view_of(storage: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    # Unlike as_strided, this constructor rejects a view that reaches outside its buffer.
    steps = [index(step) * storage.itemsize for step in strides]
    array: np.ndarray = np.ndarray(shape, storage.dtype, storage, index(offset) * storage.itemsize, steps)
    if array.size > storage.size + _MOST_REPEATED:
        raise ValueError(f"a tensor of shape {array.shape} has only {storage.size} values")
    return array


def plain_attributes(path: Path, names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of a pickled object's attributes `names` that are text, numbers or true.

    The object is not built, because its class may be one of a script that is not running.
    """
    steps = [
        (op.name, value) for op, value, _ in pickletools.genops(path.read_bytes()) if "MEMOIZE" not in op.name
    ]
    found = {}
    for (_, name), (op, value) in pairwise(steps):
        if name in names and (op == "NEWTRUE" or "UNICODE" in op or op.startswith(("BININT", "BINFLOAT"))):
            found[name] = op == "NEWTRUE" or value
    return found
