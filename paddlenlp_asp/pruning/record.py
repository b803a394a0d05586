"""The settings of a pruned model, kept in its `config.json` where a resume or a check can find them."""

import json
import reprlib
from pathlib import Path
from typing import Any

from ..errors import ASPError
from ..files import read_json
from .settings import Settings

KEY = "asp"
_FORMAT_VERSION = 1
_OWN_FILE = "asp.json"


def write_record(model: Any, settings: Settings | None, latent: bool = False) -> None:
    """Note `settings` in the model's config, or with None remove the note.

    `latent` says that the weights are those of a running SR-STE, which get the pattern only by pruning.
    """
    config = config_of(model)
    if config is None:
        return
    vars(config).pop(KEY, None)
    if settings:
        vars(config)[KEY] = as_stored(settings) | ({"latent": True} if latent else {})


def as_stored(settings: Settings) -> dict[str, Any]:
    return {"format_version": _FORMAT_VERSION, **settings.as_record()}


def recorded_in_model(model: Any) -> Settings | None:
    config = config_of(model)
    return None if config is None else recorded_in_config(vars(config))


def recorded_in_folder(folder: str) -> Settings | None:
    path = next(filter(Path.is_file, (Path(folder, name) for name in (_OWN_FILE, "config.json"))), None)
    return recorded_in_config(read_json(path)) if path else None


def note_latent_weights(folder: str, settings: Settings) -> None:
    """In the checkpoint of a model that has no config to say so."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, _OWN_FILE).write_text(json.dumps({KEY: as_stored(settings) | {"latent": True}}))


def config_of(model: Any) -> Any:
    """Known by its methods, so that `verify` can read a record without importing PaddleNLP."""
    configs = (vars(layer).get("config") for layer in model.sublayers(include_self=True))
    return next((config for config in configs if hasattr(config, "to_json_string")), None)


def recorded_in_config(config: dict[str, Any]) -> Settings | None:
    record = config.get(KEY)
    if not isinstance(record, dict):
        return None
    if record.get("format_version") != _FORMAT_VERSION:
        raise ASPError(
            f"The checkpoint's sparsity settings have format {reprlib.repr(record.get('format_version'))}, "
            f"and this release reads format {_FORMAT_VERSION}. Upgrade paddlenlp-asp."
        )
    try:
        return Settings.parse(
            recipe="sr_ste" if record.get("latent") else "fixed",
            **{name: record.get(name) for name in ("pattern", "mask_algo", "include", "exclude")},
        )
    except ASPError as error:
        # Or it would read as a complaint about the user's own flags.
        raise ASPError(f'"{KEY}" in the checkpoint\'s config.json is damaged. {str(error)[:300]}') from None
