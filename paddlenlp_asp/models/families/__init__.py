"""The model families that convert to and from Hugging Face's format.

Only those whose logits have been compared with `transformers` are here, because a wrong guess would load
without an error.
"""

import re
from pathlib import Path

from paddle import nn
from paddlenlp.transformers import PretrainedConfig

from ... import metadata
from ...errors import ASPError
from ...files import Json, read_optional_json
from ...patches.deberta import fix_deberta
from ...patches.heads import score_last_real_token
from ...storage.weights import in_hf_layout
from .. import origin
from .base import ModelFamily
from .bert import Bert, Ernie
from .deberta import Deberta
from .distilbert import DistilBert
from .electra import Electra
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


def hf_config_in(folder: Path | None, from_torch: bool | None) -> Json:
    """Return the folder's config.json if it is Hugging Face's, and else an empty dictionary.

    `from_torch` is whether PyTorch wrote the weights, or None if their files do not say.
    """
    if folder is None:
        return {}
    saved = read_optional_json(folder / "config.json")
    if not in_hf_layout(saved, from_torch):
        return {}
    is_a_guess = from_torch is None and "transformers_version" not in saved
    if is_a_guess and (any(folder.glob("*.pdparams")) or str(saved["model_type"]) not in FAMILIES):
        return {}
    # An embedder's config may still name the class that it was pretrained as, whose head it has lost.
    if isinstance(saved.get("architectures"), list) and any(folder.glob("[0-9]_Pooling")):
        heads = "For(MaskedLM|CausalLM|PreTraining)|LMHeadModel"
        saved["architectures"] = [re.sub(heads, "Model", str(name)) for name in saved["architectures"]]
    return saved


def imported_config(hf_config: Json) -> PretrainedConfig:
    """Return PaddleNLP's config for one of Hugging Face's, with a copy of the original in it."""
    family = family_to_import(hf_config)
    config = family.import_config(hf_config)
    original = dict(hf_config)
    record = original.pop(metadata.KEY, None)
    config[origin.KEY] = origin.new_origin(original)
    if isinstance(record, dict):
        # Its list of weights has the names and the axes of transformers.
        config[metadata.KEY] = {name: record[name] for name in record if name not in ("weights", "layout")}
    return family.config_class.from_dict(config)


def family_of(config: PretrainedConfig) -> ModelFamily | None:
    """Return the family of a PaddleNLP config, or None if it has none."""
    return next((family for family in FAMILIES.values() if type(config) is family.config_class), None)


def fix_arithmetic(model: nn.Layer) -> None:
    """Make a model compute what its config says, however it was built. A second call changes nothing."""
    owner = metadata.config_owner(model)
    config = metadata.config_of(owner)
    family = family_of(config)
    if origin.origin_of(config) and family:
        family.match_transformers(owner)
    score_last_real_token(owner)
    fix_deberta(owner)


def family_to_import(hf_config: Json) -> ModelFamily:
    """Return the family of a Hugging Face config, or raise if it has none."""
    model_type = str(hf_config.get("model_type"))
    if model_type not in FAMILIES:
        raise ASPError(
            f"Hugging Face models of type {model_type!r} cannot be imported, only {', '.join(FAMILIES)}. "
            "A checkpoint in PaddleNLP's format may be of any type."
        )
    return FAMILIES[model_type]


def family_to_export(class_name: str) -> ModelFamily:
    """Return the family that can export PaddleNLP's class of this name, or raise if none can."""
    for family in FAMILIES.values():
        if class_name in family.classes.values():
            return family
    titles = ", ".join(family.title for family in _ALL)
    raise ASPError(
        f"A {class_name} cannot be exported as hf, only the usual classes of {titles}. "
        "The manual's page on models lists the heads of each."
    )
