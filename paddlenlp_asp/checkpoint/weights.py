"""Reading saved weights one tensor at a time, without Paddle and without running code from the file."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open

from ..errors import ASPError, first_few, summary
from ..files import read_json
from .pickles import named_bfloat16, read_pdparams, read_torch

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
_HINTS = {
    "model_state.[tp]p[0-9]*": "Its weights are split by rank: save with unified_checkpoint true.",
    "lora_config.json": "It holds a LoRA adapter: merge that into its model first.",
    "model.onnx": "It holds an exported graph: give the model that it came from.",
    "model.pdiparams": "It holds an exported graph: give the model that it came from.",
    "checkpoint-*": "Give one of the checkpoints in it.",
}


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, Reader]
    from_torch: bool | None
    """Whether PyTorch wrote them, or None if the files do not say."""


def open_weights(folder: Path) -> SavedWeights:
    """Open the weights in a folder, in one weights file, or in the shards of an index."""
    if folder.is_file() and not folder.name.endswith((".safetensors", ".pdparams", ".bin", ".index.json")):
        raise ASPError(f"{folder} is no .safetensors, .pdparams or .bin file. Give the model's folder.")
    candidates = [folder, *(folder / name for name in WEIGHT_FILES)]
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        hint = next((f" {hint}" for glob, hint in _HINTS.items() if any(folder.glob(glob))), "")
        raise ASPError(f"{folder} has no model.safetensors, model_state.pdparams or pytorch_model.bin.{hint}")
    shards = [_open_file(shard) for shard in shard_files(path)]
    tensors = {name: read for shard in shards for name, read in shard.tensors.items()}
    if path.suffix == ".json" and (missing := read_json(path)["weight_map"].keys() - tensors.keys()):
        raise ASPError(f"{path} is incomplete: it lists {first_few(sorted(missing))}, which no shard has.")
    return SavedWeights(tensors, shards[0].from_torch)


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
        arrays = read_torch(path) if path.suffix == ".bin" else read_pdparams(path)
        if not all(isinstance(name, str) for name in arrays):
            raise ValueError("a weight's name is not text")
        return SavedWeights({name: array.view for name, array in arrays.items()}, path.suffix == ".bin")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # the readers of pickles and archives raise a dozen unrelated types
        cause = summary(error) or "it ends early"
        raise ASPError(f"Cannot read {path}, which may be cut short or damaged: {cause}") from None


def _read_safetensor(path: Path, name: str) -> np.ndarray:
    # Open it anew each time, so that the pages of tensors already read leave this process's memory.
    with _naming(path), safe_open(path, "np") as file:
        return named_bfloat16(file.get_tensor(name))
