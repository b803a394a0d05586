"""The `hf_origin` key of a model's config: what the model was in Hugging Face's format, for its export."""

from dataclasses import asdict, dataclass

from paddlenlp.transformers import PretrainedConfig

from ..errors import ASPError, check_format
from ..files import Json

KEY = "hf_origin"


@dataclass(frozen=True)
class Origin:
    """What an imported model was in Hugging Face's format."""

    config: Json
    """The original `config.json`."""
    has_pooler: bool = False
    """Whether the weights had a pooler, which some classes keep without using it."""

    def to_dict(self) -> Json:
        """Return the value of the key."""
        return {"format_version": 1, **asdict(self)}


def origin_of(config: PretrainedConfig) -> Origin | None:
    """Return what the config records of its model's import, or None for a model that was not imported."""
    stored = getattr(config, KEY, None)
    if stored is None:
        return None
    if not isinstance(stored, dict) or not isinstance(stored.get("config"), dict):
        raise ASPError(f'"{KEY}" in the checkpoint\'s config.json is damaged.')
    check_format(stored.get("format_version"), f'"{KEY}" in the checkpoint\'s config.json')
    return Origin(stored["config"], bool(stored.get("has_pooler")))
