"""A model under the names, layouts and settings of `transformers`."""

import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ..files import write_json
from ..masks.arrays import to_host
from ..metadata import KEY, WEIGHTS_FILE_KEY
from ..models import origin
from ..models.extras import extras_of
from ..models.families import family_to_export, imported_config
from ..models.families.base import ModelFamily
from ..models.hf_folder import Sources, hf_metadata, write_shards
from ..pruning.sparse_model import SparseModel

_PADDLES_OWN = (KEY, origin.KEY, WEIGHTS_FILE_KEY, "init_class", "init_args", "use_fast_layer_norm")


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
    unused = {
        new: family.export_array(name, array, model.config)
        for name, array in extras_of(model).unused.items()
        if (new := family.export_name(name, model)) and new not in sources
    }
    if sparse:
        matrices: Sources = {new: [] for new, array in unused.items() if array.ndim > 1}
        config[KEY] = hf_metadata(sparse, family, sources | matrices).to_dict()
    write_json(folder / "config.json", config)
    _write_weights(model, family, sources, unused, dtype, folder)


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
    model: PretrainedModel,
    family: ModelFamily,
    sources: Sources,
    unused: dict[str, np.ndarray],
    dtype_name: str,
    folder: Path,
) -> None:
    weights = dict(model.named_parameters())
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype_name == "bfloat16" else dtype_name)

    def converted(new: str) -> np.ndarray:
        if new in unused:
            return unused[new]
        array = np.concatenate([to_host(weights[name]) for name in sources[new]], -1)
        return np.ascontiguousarray(family.export_array(sources[new][0], array, model.config), dtype)

    sizes = {
        new: dtype.itemsize * sum(math.prod(weights[name].shape) for name in names)
        for new, names in sources.items()
    }
    write_shards(folder, sizes | {new: array.nbytes for new, array in unused.items()}, converted)


def hf_config(config: PretrainedConfig, kind: str, family: ModelFamily) -> dict[str, Any]:
    """Return the settings for the class `kind`: an imported model's own, with what has changed since."""
    now = _settings(config, kind, family)
    if (source := origin.origin_of(config)) is None:
        return now
    imported = imported_config(source.config)
    before = _settings(imported, (imported.architectures or [kind])[0], family)
    kept = {name: value for name, value in source.config.items() if name in now or name not in before}
    changed = {name: value for name, value in now.items() if name not in before or value != before[name]}
    return kept | changed | {"architectures": now["architectures"]}


def _settings(config: PretrainedConfig, kind: str, family: ModelFamily) -> dict[str, Any]:
    """Translate what the family knows, and pass on each setting that PaddleNLP does not know."""
    known = {*vars(family.config_class()), *_PADDLES_OWN}
    saved = config.to_dict(saving_file=True)
    unknown = {name: value for name, value in saved.items() if name not in known}
    return unknown | family.export_config(config, kind)
