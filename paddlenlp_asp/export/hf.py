"""A model under the names, layouts and settings of `transformers`."""

import json
import math
import re
from dataclasses import replace
from glob import escape
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from paddlenlp.transformers import PretrainedModel
from safetensors.numpy import save_file

from ..masks.arrays import to_host
from ..metadata import KEY, Metadata
from ..models.families import family_to_export
from ..models.families.base import ModelFamily, inverse
from ..pruning.sparse_model import SparseModel

_SHARD_BYTES = 5 * 10**9
_UNTIED_HEADS = ("lm_head.weight", "cls.predictions.decoder.weight")

Sources = dict[str, list[str]]
"""For each tensor in `transformers`, the names of the weights that it is made of."""


def write_hf(model: PretrainedModel, folder: Path, dtype: str, sparse: SparseModel | None) -> None:
    family = family_to_export(kind := type(model).__name__)
    sources = _sources(model, family)
    config = family.export_config(model.config) | {"dtype": dtype, "torch_dtype": dtype}
    config["architectures"] = [inverse(family.classes)[kind]]
    config["tie_word_embeddings"] = not any(name in sources for name in _UNTIED_HEADS)
    if "Classification" in kind:
        config["id2label"] = labels = {int(index): label for index, label in model.config.id2label.items()}
        config["label2id"] = {label: index for index, label in labels.items()}
        config["problem_type"] = model.config.problem_type
    if sparse:
        config[KEY] = _metadata(sparse, sources).to_dict()
    _write_json(folder / "config.json", config)
    _write_weights(model, family, sources, dtype, folder)


def _sources(model: PretrainedModel, family: ModelFamily) -> Sources:
    """Map the names. A tied weight comes once, and the parts of a fused one come in their order."""
    prefix = f"{model.base_model_prefix}."
    order = {part: index for parts in family.fused.values() for index, part in enumerate(parts)}
    sources: Sources = {}
    for name in sorted(dict(model.named_parameters()), key=lambda name: order.get(name.split(".")[-2], 0)):
        if new := family.export_name(name.removeprefix(prefix), type(model).__name__):
            sources.setdefault(f"{family.prefix}.{new}" if name.startswith(prefix) else new, []).append(name)
    return dict(sorted(sources.items()))


def _write_weights(
    model: PretrainedModel, family: ModelFamily, sources: Sources, dtype_name: str, folder: Path
) -> None:
    """Convert and write one file at a time, so that no more than one file's arrays are in memory."""
    weights = dict(model.named_parameters())
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype_name == "bfloat16" else dtype_name)

    def converted(new: str) -> np.ndarray:
        array = np.concatenate([to_host(weights[name]) for name in sources[new]], -1)
        is_linear_head = new in _UNTIED_HEADS and array.shape[0] == model.config.hidden_size
        transpose = is_linear_head or re.search(family.transposed, sources[new][0])
        return np.ascontiguousarray(array.T if transpose else array, dtype)

    split = split_state_dict_into_shards_factory(
        sources,
        get_storage_size=lambda names: dtype.itemsize * sum(math.prod(weights[name].shape) for name in names),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: converted(name) for name in names}, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _metadata(sparse: SparseModel, sources: Sources) -> Metadata:
    """List the weights that globs decided by their new names, which the globs themselves would not match."""
    reasons = {candidate.name: candidate.reason for candidate in sparse.candidates}
    by_default = SparseModel(sparse.model, replace(sparse.settings, include=(), exclude=())).report.pruned
    matrices = {escape(new): names for new, names in sources.items() if names[0] in reasons}
    pruned = {new for new, names in matrices.items() if not any(reasons[name] for name in names)}
    usual = {new for new, names in matrices.items() if names[0] in by_default}
    return Metadata(replace(sparse.settings, include=tuple(pruned - usual), exclude=tuple(usual - pruned)))
