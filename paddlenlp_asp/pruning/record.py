"""The settings of a pruned model, kept in its `config.json` where a resume or a check can find them."""

from pathlib import Path
from typing import Any

from paddle import nn
from paddlenlp.transformers import PretrainedConfig

from ..errors import ASPError
from ..files import read_json
from .settings import Settings

KEY = "asp"
FORMAT_VERSION = 1


def write_record(model: nn.Layer, settings: Settings | None, latent: bool = False) -> None:
    """Note `settings` in the model's config, or with None remove the note.

    `latent` says that the weights are those of a running SR-STE, which get the pattern only by pruning.
    """
    config = _config_of(model)
    if config is None:
        return
    vars(config).pop(KEY, None)
    if settings:
        vars(config)[KEY] = {"format_version": FORMAT_VERSION, **settings.as_record()} | (
            {"latent": True} if latent else {}
        )


def recorded_in_model(model: nn.Layer) -> Settings | None:
    config = _config_of(model)
    return None if config is None else _read(vars(config))


def recorded_in_folder(folder: str) -> Settings | None:
    path = Path(folder, "config.json")
    return _read(read_json(path)) if path.is_file() else None


def _config_of(model: nn.Layer) -> PretrainedConfig | None:
    configs = (vars(layer).get("config") for layer in model.sublayers(include_self=True))
    return next((config for config in configs if isinstance(config, PretrainedConfig)), None)


def _read(config: dict[str, Any]) -> Settings | None:
    record = config.get(KEY)
    if not isinstance(record, dict):
        return None
    if record.get("format_version") != FORMAT_VERSION:
        raise ASPError(
            f"The checkpoint's sparsity settings have format {record.get('format_version')!r}, and this "
            f"release reads format {FORMAT_VERSION}. Upgrade paddlenlp-asp."
        )
    return Settings.parse(
        recipe="sr_ste" if record.get("latent") else "fixed",
        **{name: record.get(name) for name in ("pattern", "mask_algo", "include", "exclude")},
    )
