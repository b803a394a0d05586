"""Reading saved weights one tensor at a time, without Paddle and without running code from the file."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..errors import ASPError, check_format, first_few, naming_write_errors, summary
from ..files import LFS_POINTER, Json, read_json, read_optional_json
from .pickles import named_bfloat16, read_pdparams, read_torch

Reader = Callable[[], np.ndarray]
"""A function that reads one tensor."""

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "model_state.pdparams.index.json",
    "model_state.pdparams",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
# What to say of a folder without weights, by the files that it has.
_HINTS = {
    "model_state.[tp]p[0-9]*": "Its weights are split by rank: save with unified_checkpoint true.",
    "lora_config.json": "It holds a LoRA adapter: merge it by `paddlenlp-asp export BASE --adapter DIR`.",
    "*.onnx": "It holds an exported graph: give the model that it came from, or give verify the .onnx file.",
    "model.pdiparams": "It holds an exported graph: give the model that it came from.",
    "checkpoint-*": "Give one of the checkpoints in it.",
    "overwritten*": "A new run has moved its model to the folder overwritten.",
}


@dataclass(frozen=True)
class SavedWeights:
    """The tensors of a checkpoint, by name."""

    tensors: dict[str, Reader]
    shapes: dict[str, tuple[int, ...]]
    from_torch: bool | None
    """Whether PyTorch wrote them, or None if the files do not say."""

    def usual_dtype(self) -> str:
        """Return the dtype of the commonest kind of matrix. A config's `dtype` is often wrong."""
        matrices = {name: shape for name, shape in self.shapes.items() if len(shape) == 2} or self.shapes
        commonest = mode(matrices.values())
        name = next(name for name, shape in matrices.items() if shape == commonest)
        return self.tensors[name]().dtype.name


def open_weights(folder: Path) -> SavedWeights:
    """Open the weights in a folder, in one weights file, or in the shards of an index."""
    path = weights_file(folder)
    weights, *other_shards = map(_open_file, shard_files(path))
    for shard in other_shards:
        weights.tensors.update(shard.tensors)
        weights.shapes.update(shard.shapes)
    if path.suffix == ".json":
        missing = sorted(read_json(path)["weight_map"].keys() - weights.tensors)
        if missing:
            raise ASPError(f"{path} is incomplete: it lists {first_few(missing)}, which no shard has.")
    return weights


def save_own_tensors(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Write a safetensors file of this package's own, with its format version."""
    with naming_write_errors(path):
        save_file(arrays, path, {"asp_format_version": "1"})


def open_own_tensors(path: Path) -> dict[str, Reader]:
    """Open a file that `save_own_tensors` has written."""
    tensors = open_weights(path).tensors
    with safe_open(path, "np") as file:
        check_format((file.metadata() or {}).get("asp_format_version"), path)
    return tensors


def weights_file(folder: Path) -> Path:
    """Return the file or the index that holds a folder's weights. Two saves in one folder are an error."""
    if folder.is_file():
        if not folder.name.endswith((".safetensors", ".pdparams", ".bin", ".index.json")):
            raise ASPError(f"{folder} is no .safetensors, .pdparams or .bin file. Give the model's folder.")
        return folder
    found = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not found:
        message = f"{folder} has no model.safetensors, model_state.pdparams or pytorch_model.bin."
        for glob, hint in _HINTS.items():
            if any(folder.glob(glob)):
                raise ASPError(f"{message} {hint}")
        raise ASPError(message)
    best, *others = found
    # Hugging Face's repositories hold a pytorch_model.bin as a copy.
    others = [path for path in others if "pytorch" not in path.name]
    # PaddleNLP's conversion leaves a .pdparams beside Hugging Face's files, but only a save marks the config.
    if (
        others
        and "pdparams" not in best.name
        and in_hf_layout(read_optional_json(folder / "config.json"), None)
    ):
        others = [path for path in others if "pdparams" not in path.name]
    check_one_set([best, *others])
    return best


def weight_bytes(folder: Path) -> int:
    """Return the size of an export's weights: its ONNX graph with the external data, or its safetensors."""
    paths = [*folder.glob("model.onnx*"), *folder.glob("model*.safetensors")]
    return sum(path.stat().st_size for path in paths)


def check_one_set(paths: list[Path]) -> None:
    """Raise unless the weight files are one save: the first, and the shards that it lists if it is an index.

    Nothing tells which of two saves is the later one: a copy of the folder changes the files' times.
    """
    first, *others = paths
    for other in others:
        if other not in shard_files(first):
            raise ASPError(
                f"{first.parent} has two sets of weights, {first.name} and {other.name}. Move the one that "
                "you do not want out of the folder."
            )


def in_hf_layout(config: Json, from_torch: bool | None) -> bool:
    """Return whether Linear weights are `[out, in]`: as their file says, or else as the config suggests."""
    if from_torch is not None:
        return from_torch
    if "paddlenlp_version" in config or "init_class" in config:
        return False
    return "model_type" in config or "transformers_version" in config


def shard_files(path: Path) -> list[Path]:
    """Return the files that an index lists, or `path` itself if it is not an index."""
    if path.suffix != ".json":
        return [path]
    names = read_json(path).get("weight_map")
    if not names or not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ASPError(f"{path} has no weight_map.")
    return [path.parent / Path(name).name for name in sorted(set(names.values()))]


def check_complete(path: Path) -> None:
    """Raise if a safetensors file or a pickle has been cut short. It reads next to nothing."""
    with naming_read_errors(path):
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
    with naming_read_errors(path):
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        from_torch = path.suffix == ".bin"
        arrays = read_torch(path) if from_torch else read_pdparams(path)
        if not all(isinstance(name, str) for name in arrays):
            raise ValueError("a weight's name is not text")
    tensors: dict[str, Reader] = {name: array.view for name, array in arrays.items()}
    return SavedWeights(tensors, {name: array.shape for name, array in arrays.items()}, from_torch)


def _open_safetensors(path: Path) -> SavedWeights:
    with safe_open(path, "np") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        framework = (file.metadata() or {}).get("format")
    from_torch = framework == "pt" if framework else None
    return SavedWeights({name: partial(_read_safetensor, path, name) for name in names}, shapes, from_torch)


def check_not_a_pointer(path: Path) -> None:
    """Raise if the file is a Git LFS pointer, which a clone has in place of weights that it did not pull."""
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ASPError(f"{path} is a Git LFS pointer, and not the weights: run git lfs pull.") from None


@contextmanager
def naming_read_errors(path: Path) -> Iterator[None]:
    """Turn the error of a damaged weights file into an `ASPError` that names `path`."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the readers of pickles and archives raise a dozen unrelated types
        check_not_a_pointer(path)
        cause = summary(error) or "it ends early"
        raise ASPError(
            f"Cannot read {path}, which may be cut short, damaged or unsupported: {cause}"
        ) from None


def _read_safetensor(path: Path, name: str) -> np.ndarray:
    # Open it anew each time, so that the pages of tensors already read leave this process's memory.
    with naming_read_errors(path), safe_open(path, "np") as file:
        return named_bfloat16(file.get_tensor(name))
