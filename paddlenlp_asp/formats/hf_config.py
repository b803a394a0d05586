"""The `config.json` of a model in Hugging Face's format."""

from typing import Any

from paddlenlp.transformers import PretrainedConfig

from .. import metadata
from ..models import origin
from ..models.families import imported_config
from ..models.families.base import ModelFamily

_PADDLES_OWN = (metadata.KEY, origin.KEY, "init_class", "init_args", "use_fast_layer_norm")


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
