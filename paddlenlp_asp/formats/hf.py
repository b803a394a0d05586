"""A model under the names, layouts and settings of `transformers`."""

from pathlib import Path

import numpy as np
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ..files import Json, write_json
from ..masks.arrays import to_host
from ..metadata import KEY, WEIGHTS_FILE_KEY
from ..models import origin
from ..models.config import saved_class_name
from ..models.extras import extras_of
from ..models.families import family_to_export, imported_config
from ..models.families.base import ModelFamily
from ..models.hf_folder import Sources, hf_metadata, write_shards
from ..pruning.sparse_model import SparseModel

_PADDLES_OWN = (KEY, origin.KEY, WEIGHTS_FILE_KEY, "init_class", "init_args", "use_fast_layer_norm")


def write_hf(model: PretrainedModel, folder: Path, dtype: str, sparse: SparseModel | None) -> None:
    """Write the config and the weights. With `sparse`, the config records which weights are pruned."""
    family = family_to_export(type(model).__name__)
    weights = {name: to_host(weight) for name, weight in model.named_parameters()}
    sources = _sources(model, family)
    config = hf_config(model) | {"dtype": dtype, "torch_dtype": dtype}

    def exported(hf_name: str) -> np.ndarray:
        names = sources[hf_name]
        joined = np.concatenate([weights[name] for name in names], -1)
        return family.export_array(names[0], joined, model.config)

    if family.lm_head in sources:
        # PaddleNLP may hold a tied head as a copy of the embedding, which training can have changed.
        embeddings = [weights[name] for name in weights if "word_embeddings" in name]
        is_copy = any(np.array_equal(exported(family.lm_head), embedding) for embedding in embeddings)
        if family.is_tied(config) and is_copy:
            del sources[family.lm_head]
        else:
            config["tie_word_embeddings"] = False
            if family.lm_bias:
                sources[family.lm_head.replace("weight", "bias")] = sources[family.lm_bias]

    item_size = np.dtype(dtype).itemsize
    sizes = {hf_name: item_size * sum(weights[name].size for name in sources[hf_name]) for hf_name in sources}
    unused = {}
    for name, array in extras_of(model).unused.items():
        hf_name = family.export_name(name, model)
        if hf_name and hf_name not in sources:
            unused[hf_name] = family.export_array(name, array, model.config)
            sizes[hf_name] = array.nbytes
            if array.ndim > 1:
                sources[hf_name] = []

    def read(hf_name: str) -> np.ndarray:
        if hf_name in unused:
            return unused[hf_name]
        return np.ascontiguousarray(exported(hf_name), dtype)

    if sparse:
        config[KEY] = hf_metadata(sparse, family, sources).to_dict()
    write_json(folder / "config.json", config)
    write_shards(folder, sizes, read)


def _sources(model: PretrainedModel, family: ModelFamily) -> Sources:
    """Map the names. A tied weight comes once, and a model holds the parts of a fused one in their order."""
    sources: Sources = {}
    for name, _ in model.named_parameters():
        hf_name = family.export_name(name, model)
        if hf_name:
            sources.setdefault(hf_name, []).append(name)
    return dict(sorted(sources.items()))


def hf_config(model: PretrainedModel) -> Json:
    """Return the model's config for `transformers`. An imported model keeps its own, with later changes."""
    kind = type(model).__name__
    family = family_to_export(kind)
    now = _settings(model.config, kind, family)
    source = origin.origin_of(model.config)
    if not source:
        return now
    imported = imported_config(source["config"])
    at_import = _settings(imported, saved_class_name(imported) or kind, family)
    dropped = at_import.keys() - now.keys()
    original = {name: value for name, value in source["config"].items() if name not in dropped}
    changed = {name: value for name, value in now.items() if (name, value) not in at_import.items()}
    return original | changed | {"architectures": now["architectures"]}


def _settings(config: PretrainedConfig, kind: str, family: ModelFamily) -> Json:
    """Translate what the family knows, and pass on each setting that PaddleNLP does not know."""
    known = {*vars(family.config_class()), *_PADDLES_OWN}
    unknown = {name: value for name, value in config.to_dict(saving_file=True).items() if name not in known}
    return unknown | family.export_config(config, kind)
