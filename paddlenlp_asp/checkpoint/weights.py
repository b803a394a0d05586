"""Reading saved weights one tensor at a time, without Paddle and without running code from the file."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import ASPError
from ..files import read_json

Reader = Callable[[], np.ndarray]

# In order of preference. PaddleNLP's own conversion leaves a .pdparams beside the file that it came from.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "model_state.pdparams.index.json",
    "model_state.pdparams",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, Reader]
    from_torch: bool | None
    """None if the files do not say."""


def open_weights(folder: Path) -> SavedWeights:
    """`folder` may also be one weights file, or an index."""
    if folder.is_file() and not folder.name.endswith((".safetensors", ".pdparams", ".bin", ".index.json")):
        raise ASPError(f"{folder} is no .safetensors, .pdparams or .bin file. Give the model's folder.")
    candidates = [folder, *(folder / name for name in WEIGHT_FILES)]
    path = next((one for one in candidates if one.is_file()), None)
    if path is None:
        split = any(folder.glob("model_state.[tp]p[0-9]*"))
        hint = " Its weights are split by rank: save with unified_checkpoint true." if split else ""
        raise ASPError(f"{folder} has no model.safetensors, model_state.pdparams or pytorch_model.bin.{hint}")
    shards = [_open_file(shard) for shard in shard_files(path)]
    tensors = {name: read for shard in shards for name, read in shard.tensors.items()}
    return SavedWeights(tensors, shards[0].from_torch)


def shard_files(path: Path) -> list[Path]:
    """The files that an index lists, or `path` itself if it is no index."""
    if path.suffix != ".json":
        return [path]
    names = read_json(path).get("weight_map")
    if not names or not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ASPError(f"{path} has no weight_map.")
    return [path.parent / Path(name).name for name in sorted(set(names.values()))]


def check_whole(path: Path) -> None:
    """Raise if a safetensors file or a pickle has been cut short. It reads next to nothing."""
    with _naming(path):
        if path.suffix == ".safetensors":
            with safe_open(path, "np"):
                return
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 1, 0))
            if file.read() != pickle.STOP:
                raise EOFError("it ends early")


def _open_file(path: Path) -> SavedWeights:
    if not path.is_file():
        raise ASPError(f"The checkpoint is incomplete: {path} is missing.")
    with _naming(path):
        if path.suffix == ".safetensors":
            with safe_open(path, "np") as file:
                names, metadata = file.keys(), file.metadata() or {}
            tensors: dict[str, Reader] = {name: partial(_read_safetensor, path, name) for name in names}
            return SavedWeights(tensors, metadata["format"] == "pt" if "format" in metadata else None)
        arrays = _read_torch(path) if path.suffix == ".bin" else _read_pdparams(path)
        return SavedWeights({name: array.view for name, array in arrays.items()}, path.suffix == ".bin")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    damage = (SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile, EOFError, ValueError)
    try:
        yield
    except (*damage, LookupError, TypeError, AttributeError) as error:
        raise ASPError(f"Cannot read {path}, which may be cut short or damaged: {error}") from None


def _read_safetensor(path: Path, name: str) -> np.ndarray:
    # Opened anew each time, so that the pages of tensors already read leave this process's memory.
    with _naming(path), safe_open(path, "np") as file:
        return _named_bfloat16(file.get_tensor(name))


def _named_bfloat16(array: np.ndarray) -> np.ndarray:
    """Paddle saves bfloat16 as uint16."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and dictionaries, and nothing else."""

    def __init__(self, file: IO[bytes], allowed: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin1")
        self._allowed = allowed | {"collections.OrderedDict": OrderedDict}

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if key not in self._allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not part of a weight")
        return self._allowed[key]


def _read_pdparams(path: Path) -> dict[str, np.ndarray]:
    allowed = {
        "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
        "builtins.tuple": tuple,
        "__builtin__.tuple": tuple,
        "_codecs.encode": str.encode,
    }
    with path.open("rb") as file:
        state = _ArrayUnpickler(file, allowed).load()
    # Old pickle protocols cannot hold 4 GB, so Paddle cuts larger arrays into slices.
    for name, parts in state.pop("UnpackBigParamInfor@@", {}).items():
        state[name] = np.concatenate([state.pop(key) for key in parts["slices"]]).reshape(
            parts["OriginShape"]
        )
    # A tensor outside a state dict is saved as (name, array).
    arrays = {name: value[1] if isinstance(value, tuple) else value for name, value in state.items()}
    return {name: _named_bfloat16(array) for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    def rebuild(storage: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
        size = storage.itemsize
        # Unlike as_strided, this constructor refuses a view that reaches outside its buffer.
        return np.ndarray(shape, storage.dtype, storage, offset * size, [step * size for step in strides])

    storages = {"Float": "f4", "Half": "f2", "Double": "f8", "Long": "i8", "Int": "i4", "Byte": "u1"}
    allowed: dict[str, Any] = {f"torch.{name}Storage": np.dtype(code) for name, code in storages.items()}
    allowed["torch.BoolStorage"] = np.dtype(bool)
    allowed["torch.BFloat16Storage"] = np.dtype(ml_dtypes.bfloat16)
    allowed["torch._utils._rebuild_tensor_v2"] = rebuild
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]

        class TorchUnpickler(_ArrayUnpickler):
            def persistent_load(self, saved: Any) -> np.ndarray:
                return np.frombuffer(archive.read(f"{root}/data/{saved[2]}"), saved[1])

        with archive.open(f"{root}/data.pkl") as file:
            state = TorchUnpickler(file, allowed).load()
    return {name: array for name, array in state.items() if isinstance(array, np.ndarray)}
