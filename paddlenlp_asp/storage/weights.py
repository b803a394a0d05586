"""Reading saved weights one tensor at a time, without Paddle and without running code from the file."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
from safetensors import safe_open

from ..errors import ASPError, first_few, summary
from ..files import LFS_POINTER, read_json, read_optional_json
from .pickles import named_bfloat16, read_pdparams, read_torch

Reader = Callable[[], np.ndarray]

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "model_state.pdparams.index.json",
    "model_state.pdparams",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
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
    tensors: dict[str, Reader]
    shapes: dict[str, tuple[int, ...]]
    from_torch: bool | None
    """Whether PyTorch wrote them, or None if the files do not say."""

    def usual_dtype(self) -> str:
        """Return the dtype of the commonest kind of matrix. A config's `dtype` is often wrong."""
        matrices = {name: shape for name, shape in self.shapes.items() if len(shape) == 2} or self.shapes
        usual = mode(matrices.values())
        return self.tensors[next(name for name, shape in matrices.items() if shape == usual)]().dtype.name


def open_weights(folder: Path) -> SavedWeights:
    """Open the weights in a folder, in one weights file, or in the shards of an index."""
    path = weights_file(folder)
    shards = [_open_file(shard) for shard in shard_files(path)]
    tensors = {name: read for shard in shards for name, read in shard.tensors.items()}
    if path.suffix == ".json" and (missing := read_json(path)["weight_map"].keys() - tensors.keys()):
        raise ASPError(f"{path} is incomplete: it lists {first_few(sorted(missing))}, which no shard has.")
    shapes = {name: shape for shard in shards for name, shape in shard.shapes.items()}
    return SavedWeights(tensors, shapes, shards[0].from_torch)


def weights_file(folder: Path) -> Path:
    """Return the file or the index that holds a folder's weights. Two saves in one folder are an error."""
    if folder.is_file():
        if not folder.name.endswith((".safetensors", ".pdparams", ".bin", ".index.json")):
            raise ASPError(f"{folder} is no .safetensors, .pdparams or .bin file. Give the model's folder.")
        return folder
    found = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    if not found:
        hint = next((f" {hint}" for glob, hint in _HINTS.items() if any(folder.glob(glob))), "")
        raise ASPError(f"{folder} has no model.safetensors, model_state.pdparams or pytorch_model.bin.{hint}")
    # Hugging Face's repositories hold a pytorch_model.bin as a copy, and an index may list a single file.
    others = [path for path in found[1:] if "pytorch" not in path.name and path not in shard_files(found[0])]
    # PaddleNLP's conversion leaves a .pdparams beside Hugging Face's files, but only a save marks the config.
    if (
        others
        and "pdparams" not in found[0].name
        and in_hf_layout(read_optional_json(folder / "config.json"), None)
    ):
        others = [path for path in others if "pdparams" not in path.name]
    check_one_set([found[0], *others])
    return found[0]


def check_one_set(paths: list[Path]) -> None:
    """Nothing tells which of two saves is the later one: a copy of the folder changes the files' times."""
    if len(paths) > 1:
        raise ASPError(
            f"{paths[0].parent} has two sets of weights, {paths[0].name} and {paths[1].name}. Move the one "
            "that you do not want out of the folder."
        )


def in_hf_layout(config: dict[str, Any], from_torch: bool | None) -> bool:
    """Return whether Linear weights are `[out, in]`: as their file says, or else as the config suggests."""
    if from_torch is not None:
        return from_torch
    return not _is_paddles(config) and ("model_type" in config or "transformers_version" in config)


def _is_paddles(config: dict[str, Any]) -> bool:
    return "paddlenlp_version" in config or "init_class" in config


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
            with safe_open(path, "np") as file:
                names, metadata = file.keys(), file.metadata() or {}
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
            tensors: dict[str, Reader] = {name: partial(_read_safetensor, path, name) for name in names}
            return SavedWeights(tensors, shapes, metadata["format"] == "pt" if "format" in metadata else None)
        arrays = read_torch(path) if path.suffix == ".bin" else read_pdparams(path)
        if not all(isinstance(name, str) for name in arrays):
            raise ValueError("a weight's name is not text")
        shapes = {name: array.shape for name, array in arrays.items()}
        return SavedWeights(
            {name: array.view for name, array in arrays.items()}, shapes, path.suffix == ".bin"
        )


def check_not_a_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ASPError(f"{path} is a Git LFS pointer, and not the weights: run git lfs pull.") from None


@contextmanager
def naming_read_errors(path: Path) -> Iterator[None]:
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
