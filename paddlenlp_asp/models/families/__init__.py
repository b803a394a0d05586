"""The model families that convert to and from Hugging Face's format.

Only those whose logits have been compared with `transformers` are here, because a wrong guess would load
without an error.
"""

from pathlib import Path
from typing import Any

from ...checkpoint.weights import in_hf_layout
from ...errors import ASPError
from ...files import read_json
from .base import ModelFamily
from .bert import Bert
from .gpt2 import GPT2
from .llama import Llama
from .qwen2 import Qwen2

FAMILIES: dict[str, ModelFamily] = {family.hf_type: family for family in (Bert(), Llama(), Qwen2(), GPT2())}


def hf_config_in(folder: Path | None, from_torch: bool | None) -> dict[str, Any] | None:
    """Return the folder's config.json if it is Hugging Face's. `from_torch` is what its weights say."""
    if folder is None or from_torch is False or not (folder / "config.json").is_file():
        return None
    saved = read_json(folder / "config.json")
    can_tell = from_torch or str(saved.get("model_type")) in FAMILIES
    return saved if can_tell and in_hf_layout(saved, from_torch) else None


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
    *first, last = (family.title for family in FAMILIES.values())
    raise ASPError(f"A {class_name} cannot be exported as hf, only {', '.join(first)} and {last} models.")
