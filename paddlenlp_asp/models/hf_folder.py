"""Writing weights in Hugging Face's format, and a pruned model back into the very form that it came in."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from ..errors import ASPError, first_few
from ..files import read_json, write_json
from ..masks.arrays import to_host
from ..metadata import KEY, UNUSED, Metadata
from ..pruning.sparse_model import SparseModel
from ..runtime.offload import release_freed_memory, use_array_as_memory
from ..storage.pickles import named_bfloat16
from ..storage.side_files import side_files_in, with_pruning_note
from ..storage.weights import open_weights
from .families import family_to_import
from .families.base import ModelFamily

_SHARD_BYTES = 5 * 10**9

Sources = dict[str, list[str]]
"""For each tensor in `transformers`, the names of the model's weights that it is made of."""


def write_shards(folder: Path, sizes: dict[str, int], read: Callable[[str], np.ndarray]) -> None:
    """Write one file at a time, so that memory holds only one file's arrays. `sizes` are in bytes."""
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
    prefix, weights = f"{sparse.model.base_model_prefix}.", dict[str, int | str]()
    for new, names in sources.items():
        parts = [candidates[name] for name in names if name in candidates]
        if reason := next((part.reason for part in parts if part.reason), None if names else UNUSED):
            # The globs are in PaddleNLP's names, so this list alone says what they left dense.
            weights[new] = reason.replace("excluded by", "left dense by")
        elif parts:
            weights[new] = parts[0].axis ^ family.is_transposed(parts[0].name.removeprefix(prefix))
    return Metadata(sparse.settings, weights=weights, hf=True, rotated=sparse.rotated)


def write_like_source(
    sparse: SparseModel, source: Path, folder: Path, convert: Callable[[np.ndarray, str], np.ndarray]
) -> None:
    """Copy the model in `source` with the pruned weights in place of its own. Every other tensor stays as is.

    It takes the weights out of `sparse.model` as it goes, so that memory holds them only once.
    """
    model, saved, config = sparse.model, open_weights(source), read_json(source / "config.json")
    family, weights = family_to_import(config), dict(model.named_parameters())
    own = {name.removeprefix(f"{model.base_model_prefix}."): name for name in model.state_dict()}
    sources = {
        name: [own[part] for part in family.imported_names(name, type(model).__name__) if part in own]
        for name, shape in saved.shapes.items()
        if len(shape) > 1
    }
    pruned = {chosen.name for chosen in sparse.chosen}
    if lacking := sorted(pruned.difference(*sources.values())):
        raise ASPError(f"{source} has no tensor of its own for {first_few(lacking)}. Pass --format paddle.")
    write_json(folder / "config.json", config | {KEY: hf_metadata(sparse, family, sources).to_dict()})
    item_size = sparse.chosen[0].weight.element_size()
    changed = {name: parts for name, parts in sources.items() if pruned.intersection(parts)}

    def take(name: str) -> np.ndarray:
        array = named_bfloat16(to_host(weights[name], copy=True))
        use_array_as_memory(weights.pop(name), np.zeros(1, "float32"))
        return array

    def read(name: str) -> np.ndarray:
        release_freed_memory()
        if name not in changed:
            return convert(saved.tensors[name](), name)
        joined = np.concatenate(list(map(take, changed[name])), -1)
        return family.export_array(changed[name][0], joined, model.config)

    for name in weights.keys() - set().union(*changed.values()):
        use_array_as_memory(weights[name], np.zeros(1, "float32"))
    write_shards(folder, {name: item_size * math.prod(shape) for name, shape in saved.shapes.items()}, read)
    for name in side_files_in(source):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(with_pruning_note(name, (source / name).read_bytes()))
