"""The `hf_origin` key of a model's config: what the model was in Hugging Face's format, for its export.

Its `config` is the original `config.json`. Its `has_pooler` is whether the weights had a pooler, which some
classes keep without using it.
"""

from paddlenlp.transformers import PretrainedConfig

from ..errors import ASPError, check_format
from ..files import Json

KEY = "hf_origin"


def new_origin(hf_config: Json) -> Json:
    """Return the value of the key for a model with this `config.json`."""
    return {"format_version": 1, "config": hf_config, "has_pooler": False}


def origin_of(config: PretrainedConfig) -> Json:
    """Return the config's own record of its model's import, which is empty if it was not imported."""
    stored = getattr(config, KEY, None)
    if stored is None:
        return {}
    source = f'"{KEY}" in the checkpoint\'s config.json'
    if not isinstance(stored, dict) or not isinstance(stored.get("config"), dict):
        raise ASPError(f"{source} is damaged.")
    check_format(stored.get("format_version"), source)
    return stored
