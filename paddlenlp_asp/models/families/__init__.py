"""The model families that convert to and from Hugging Face's format.

Only those whose logits have been compared with `transformers` are here, because a wrong guess would load
without an error.
"""

import re
from pathlib import Path
from typing import Any

from paddlenlp.transformers import PretrainedConfig

from ... import metadata
from ...errors import ASPError
from ...files import read_json
from ...patches.deberta import fix_deberta
from ...patches.heads import score_last_real_token
from ...storage.weights import in_hf_layout
from .. import origin
from .base import ModelFamily
from .bert import Bert
from .deberta import Deberta
from .distilbert import DistilBert
from .electra import Electra
from .ernie import Ernie
from .gpt2 import GPT2
from .llama import Llama
from .mistral import Mistral
from .mpnet import MPNet
from .qwen2 import Qwen2, Qwen3
from .roberta import Roberta, XLMRoberta

_ALL = (
    Bert,
    DistilBert,
    Roberta,
    XLMRoberta,
    Ernie,
    Electra,
    MPNet,
    Deberta,
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    GPT2,
)
FAMILIES: dict[str, ModelFamily] = {family.hf_type: family() for family in _ALL}


def hf_config_in(folder: Path | None, from_torch: bool | None) -> dict[str, Any] | None:
    """Return the folder's config.json if it is Hugging Face's. `from_torch` is what its weights say."""
    if folder is None or from_torch is False or not (folder / "config.json").is_file():
        return None
    saved = read_json(folder / "config.json")
    by_transformers = "transformers_version" in saved
    if from_torch is None and not by_transformers and any(folder.glob("*.pdparams")):
        return None
    can_tell = from_torch or by_transformers or str(saved.get("model_type")) in FAMILIES
    if not (can_tell and in_hf_layout(saved, from_torch)):
        return None
    # An embedder's config may still name the class that it was pretrained as, whose head it has lost.
    if isinstance(names := saved.get("architectures"), list) and any(folder.glob("[0-9]_Pooling")):
        heads = "For(MaskedLM|CausalLM|PreTraining)|LMHeadModel"
        saved["architectures"] = [re.sub(heads, "Model", str(name)) for name in names]
    return saved


def imported_config(hf_config: dict[str, Any]) -> PretrainedConfig:
    """Return PaddleNLP's config for one of Hugging Face's, with a copy of the original in it."""
    family = family_to_import(hf_config)
    original = origin.Origin({name: value for name, value in hf_config.items() if name != metadata.KEY})
    config = family.import_config(hf_config) | {origin.KEY: original.to_dict()}
    if isinstance(record := config.get(metadata.KEY), dict):
        # Its list of weights has the names and the axes of transformers.
        config[metadata.KEY] = {name: record[name] for name in record if name not in ("weights", "layout")}
    return family.config_class.from_dict(config)


def family_of(config: PretrainedConfig) -> ModelFamily | None:
    return next((family for family in FAMILIES.values() if type(config) is family.config_class), None)


def fix_arithmetic(model: Any) -> None:
    """Make a model compute what its config says, however it was built. A second call changes nothing."""
    owner = metadata.config_owner(model)
    config = metadata.config_of(owner)
    if origin.origin_of(config) and (family := family_of(config)):
        family.match_transformers(owner)
    score_last_real_token(owner)
    fix_deberta(owner)


def family_to_import(hf_config: dict[str, Any]) -> ModelFamily:
    model_type = hf_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ASPError(
            f"Hugging Face models of type {model_type!r} cannot be imported, only {', '.join(FAMILIES)}. "
            "A checkpoint in PaddleNLP's format may be of any type."
        )
    return FAMILIES[model_type]


def family_to_export(class_name: str) -> ModelFamily:
    for family in FAMILIES.values():
        if class_name in family.classes.values():
            return family
    for family in FAMILIES.values():
        if class_name.startswith(f"{family.config_class.__name__.removesuffix('Config')}For"):
            raise ASPError(
                f"A {class_name} cannot be exported as hf, only {', '.join(family.classes.values())}."
            )
    *first, last = (family.title for family in FAMILIES.values())
    raise ASPError(
        f"A {class_name} cannot be exported as hf, only the usual classes of {', '.join(first)} and {last}."
    )
