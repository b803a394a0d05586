"""Writing weights in Hugging Face's format, and a pruned model back into the very form that it came in."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from ..config import DTYPES
from ..errors import ASPError, first_few
from ..files import read_json, write_json
from ..masks.arrays import to_host, widen
from ..masks.weights import is_finite
from ..metadata import KEY, UNUSED, Metadata
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import release_freed_memory, use_array_as_memory
from ..storage.pickles import named_bfloat16
from ..storage.side_files import side_files_in, write_side_file
from ..storage.weights import open_weights
from .families import family_to_import
from .families.base import ModelFamily

_SHARD_BYTES = 5 * 10**9

Sources = dict[str, list[str]]
"""For each tensor in `transformers`, the names of the model's weights that it is made of."""


def write_shards(folder: Path, sizes: dict[str, int], read: Callable[[str], np.ndarray]) -> None:
    """Write the tensors that `sizes` lists, with their bytes. Memory holds one file's arrays at a time."""
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=_SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file(
            {name: np.asarray(read(name), order="C") for name in names}, folder / file, {"format": "pt"}
        )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def hf_metadata(sparse: SparseModel, family: ModelFamily, sources: Sources) -> Metadata:
    """List the matrices by their names and axes in `transformers`. An empty source is an unused matrix."""
    candidates = {candidate.name: candidate for candidate in sparse.candidates}
    weights: dict[str, int | str] = {}
    for hf_name, names in sources.items():
        parts = [candidates[name] for name in names if name in candidates]
        reasons = [part.reason for part in parts if part.reason]
        if not names:
            weights[hf_name] = UNUSED
        elif reasons:
            # The globs are in PaddleNLP's names, so this list alone says what they left dense.
            weights[hf_name] = reasons[0].replace("excluded by", "left dense by")
        elif parts:
            weights[hf_name] = parts[0].axis ^ family.is_transposed(parts[0].name)
    return Metadata(sparse.settings, weights=weights, hf=True, rotated=sparse.rotated)


def write_like_source(sparse: SparseModel, source: Path, folder: Path, dtype: str | None) -> None:
    """Copy the model in `source` with the pruned weights in place of its own.

    Every other tensor stays as it is, except that it gets `dtype` if there is one. The weights are taken out
    of `sparse.model` one by one, so that memory holds them only once.
    """
    model = sparse.model
    saved = open_weights(source)
    config = read_json(source / "config.json")
    family = family_to_import(config)
    full_names = {name.removeprefix(f"{model.base_model_prefix}."): name for name in model.state_dict()}
    sources: Sources = {}
    for name, shape in saved.shapes.items():
        if len(shape) > 1:
            parts = family.imported_names(name, type(model).__name__)
            sources[name] = [full_names[part] for part in parts if part in full_names]
    pruned = {chosen.name for chosen in sparse.chosen}
    lacking = sorted(pruned.difference(*sources.values()))
    if lacking:
        raise ASPError(f"{source} has no tensor of its own for {first_few(lacking)}. Pass --format paddle.")

    config[KEY] = hf_metadata(sparse, family, sources).to_dict()
    if dtype:
        config.update(dtype=dtype, torch_dtype=dtype)
    write_json(folder / "config.json", config)

    weights = dict(model.named_parameters())
    changed = {name: parts for name, parts in sources.items() if pruned.intersection(parts)}

    def read(name: str) -> np.ndarray:
        release_freed_memory()
        if name not in changed:
            return converted(saved.tensors[name](), dtype, name)
        joined = np.concatenate([named_bfloat16(to_host(weights[part])) for part in changed[name]], -1)
        for part in changed[name]:
            _free(weights.pop(part))
        return family.export_array(changed[name][0], joined, model.config)

    item_size = sparse.chosen[0].weight.element_size()
    for name in set(weights).difference(*changed.values()):
        _free(weights[name])
    write_shards(folder, {name: item_size * math.prod(shape) for name, shape in saved.shapes.items()}, read)
    for name in side_files_in(source):
        write_side_file(folder, name, (source / name).read_bytes(), is_pruned=True)


def converted(array: np.ndarray, dtype: str | None, name: str) -> np.ndarray:
    """Return the tensor `name` in `dtype`, if there is one and it holds floats. An overflow is an error."""
    if dtype is None or array.dtype.name not in (*DTYPES, "float64"):
        return array
    with np.errstate(over="ignore"):
        result = widen(array).astype(dtype)
    if is_finite(array) and not is_finite(result):
        raise ASPError(f"{name} has a value that is too large for {dtype}. Use --dtype bfloat16 or float32.")
    return result


def _free(weight: paddle.Tensor) -> None:
    use_array_as_memory(weight, np.zeros(1, "float32"))
