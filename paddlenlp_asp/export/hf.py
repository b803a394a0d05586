"""A model under the names, layouts and settings of `transformers`."""

import json
import math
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
from ..models.families.base import ModelFamily
from ..pruning.sparse_model import SparseModel
from .hf_config import hf_config

_SHARD_BYTES = 5 * 10**9

Sources = dict[str, list[str]]
"""For each tensor in `transformers`, the names of the weights that it is made of."""


def write_hf(model: PretrainedModel, folder: Path, dtype: str, sparse: SparseModel | None) -> None:
    family = family_to_export(kind := type(model).__name__)
    sources = _sources(model, family)
    config = hf_config(model.config, kind, family) | {"dtype": dtype, "torch_dtype": dtype}
    if family.lm_head in sources and family.is_tied(config) and _head_is_embedding(model, family, sources):
        del sources[family.lm_head]
    elif family.lm_head in sources:
        config["tie_word_embeddings"] = False
        if family.lm_bias:
            sources[family.lm_head.replace("weight", "bias")] = sources[family.lm_bias]
    if sparse:
        config[KEY] = _metadata(sparse, sources).to_dict()
    _write_json(folder / "config.json", config)
    _write_weights(model, family, sources, dtype, folder)


def _sources(model: PretrainedModel, family: ModelFamily) -> Sources:
    """Map the names. A tied weight comes once, and the parts of a fused one come in their order."""
    order = {part: index for parts in family.fused.values() for index, part in enumerate(parts)}
    sources: Sources = {}
    for name in sorted(dict(model.named_parameters()), key=lambda name: order.get(_layer_of(name), 0)):
        if new := family.export_name(name, model):
            sources.setdefault(new, []).append(name)
    return dict(sorted(sources.items()))


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0].rpartition(".")[2]


def _head_is_embedding(model: PretrainedModel, family: ModelFamily, sources: Sources) -> bool:
    """Return whether a head that PaddleNLP holds as a copy of the embedding still is one."""
    (name,) = sources[family.lm_head]
    head = family.export_array(name, to_host(model.state_dict()[name]), model.config)
    embeddings = (weight for key, weight in model.named_parameters() if "word_embeddings" in key)
    return any(np.array_equal(head, to_host(weight)) for weight in embeddings)


def _write_weights(
    model: PretrainedModel, family: ModelFamily, sources: Sources, dtype_name: str, folder: Path
) -> None:
    """Convert and write one file at a time, so that no more than one file's arrays are in memory."""
    weights = dict(model.named_parameters())
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype_name == "bfloat16" else dtype_name)

    def converted(new: str) -> np.ndarray:
        array = np.concatenate([to_host(weights[name]) for name in sources[new]], -1)
        return np.ascontiguousarray(family.export_array(sources[new][0], array, model.config), dtype)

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
