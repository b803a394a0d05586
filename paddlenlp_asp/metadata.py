"""The `asp` key of a model's `config.json`: how the model was pruned. It needs no Paddle to read."""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .config import PATTERN_SETTINGS, ASPConfig
from .errors import ASPError
from .files import read_json

KEY = "asp"
UNUSED = "not used by the model"
_FORMAT_VERSION = 1
# Holds the key for a model that has no config.
_OWN_FILE = "asp.json"
WEIGHTS_FILE_KEY = "transformers_weights"
_PADDLES_FORMAT = "This model is in Paddle's format. Convert it with `paddlenlp-asp export --format hf`."


@dataclass(frozen=True)
class Metadata:
    settings: ASPConfig
    latent: bool = False
    """Whether the weights are the dense ones of an unfinished recipe, which have the pattern once masked."""
    weights: dict[str, int | str] = field(default_factory=dict)
    """By name, a pruned weight's reduction axis, or the reason why a weight is dense. Old files have none."""
    hf: bool = False
    """Whether those names and axes are the ones of `transformers`."""
    rotated: bool = False
    """Whether the attention heads' values may be in another basis than the dense model's."""

    def of_weight(self, name: str) -> int | str | None:
        return self.weights.get(name, self.weights.get(without_indices(name)))

    def to_dict(self) -> dict[str, Any]:
        stored = {"format_version": _FORMAT_VERSION, **self.settings.pattern_settings()}
        if self.latent:
            stored["latent"] = True
        if self.weights:
            stored["weights"] = _collapsed(self.weights)
        if self.hf:
            stored["layout"] = "hf"
        if self.rotated:
            stored["rotated"] = True
        return stored


def without_indices(name: str) -> str:
    """Put `*` in place of each layer or expert number in a weight's name."""
    return re.sub(r"\b\d+\b", "*", name)


def absent_from_blocks(names: Iterable[str]) -> set[str]:
    """Return the names that a block lacks, where another block has those and all of its own too."""
    blocks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, (re.match(r"(.*?)\b(\d+)(\..*)", name) for name in names)):
        blocks[match[1]][match[2]].add(match[3])
    return {
        prefix + number + lacking
        for prefix, numbered in blocks.items()
        for other in set(map(frozenset, numbered.values()))
        for number, own in numbered.items()
        if own < other
        for lacking in other - own
    }


def _collapsed(weights: dict[str, int | str]) -> dict[str, int | str]:
    """Give repeated blocks one entry where they all agree, so that the config stays short at any depth."""
    values = defaultdict(set)
    for name, value in weights.items():
        values[without_indices(name)].add(value)
    # An entry for all blocks would claim a pruned weight in those that have none.
    for name in map(without_indices, absent_from_blocks(weights)):
        if any(isinstance(value, int) for value in values[name]):
            values[name].add("absent")
    return {
        without_indices(name) if len(values[without_indices(name)]) == 1 else name: value
        for name, value in weights.items()
    }


def settings_of(metadata: Metadata | None, given: dict[str, Any]) -> ASPConfig:
    """Complete the `given` settings with those that a model was pruned with."""
    return ASPConfig.parse(**(metadata.settings.pattern_settings() if metadata else {}) | given)


def find_config(model: Any) -> tuple[str, Any]:
    """Return the name of the outermost layer that has a PaddleNLP config, and that config or None."""
    for name, layer in model.named_sublayers(include_self=True):
        if hasattr(config := vars(layer).get("config"), "to_json_string"):
            return name, config
    return "", None


def config_owner(model: Any) -> Any:
    """Return the outermost layer that has a PaddleNLP config, or `model` itself if none has."""
    return dict(model.named_sublayers(include_self=True))[find_config(model)[0]]


def config_of(model: Any) -> Any:
    return find_config(model)[1]


def keep_transformers_out(config: Any) -> None:
    """Make `transformers` refuse the folders that are saved with `config`.

    It would open one, and give random values to each weight that Paddle names otherwise. This setting names
    its weights file, and it raises an error that quotes a name which is not one.
    """
    vars(config)[WEIGHTS_FILE_KEY] = _PADDLES_FORMAT


def set_metadata(model: Any, metadata: Metadata | None) -> None:
    """Store `metadata` in the model's config, if it has one. None removes it."""
    if (config := config_of(model)) is not None:
        keep_transformers_out(config)
        vars(config).pop(KEY, None)
        if metadata:
            vars(config)[KEY] = metadata.to_dict()


@contextmanager
def without_metadata(model: Any) -> Iterator[None]:
    settings = vars(config) if (config := config_of(model)) is not None else {}
    stored = settings.pop(KEY, None)
    try:
        yield
    finally:
        if stored is not None:
            settings[KEY] = stored


def save_metadata_file(model: Any, folder: str | Path, metadata: Metadata | None) -> None:
    """Write the key to a file of its own, if the model has no config to hold it."""
    if metadata and config_of(model) is None:
        Path(folder, _OWN_FILE).write_text(json.dumps({KEY: metadata.to_dict()}))


def model_metadata(model: Any) -> Metadata | None:
    config = config_of(model)
    return None if config is None else config_metadata(vars(config))


def is_rotated(model: Any) -> bool:
    """Return whether the model's attention heads may have their values in another basis since pruning."""
    metadata = model_metadata(model)
    return metadata is not None and metadata.rotated


def folder_metadata(folder: str | Path) -> Metadata | None:
    path = next(filter(Path.is_file, (Path(folder, name) for name in (_OWN_FILE, "config.json"))), None)
    return config_metadata(read_json(path)) if path else None


def config_metadata(config: dict[str, Any], source: str = "the checkpoint's config.json") -> Metadata | None:
    stored = config.get(KEY)
    if not isinstance(stored, dict):
        return None
    if stored.get("format_version") != _FORMAT_VERSION:
        raise ASPError(
            f"The checkpoint's sparsity settings have format {reprlib.repr(stored.get('format_version'))}, "
            f"and this release reads format {_FORMAT_VERSION}. Upgrade paddlenlp-asp."
        )
    weights = stored.get("weights", {})
    try:
        settings = ASPConfig.parse(**{name: stored.get(name) for name in PATTERN_SETTINGS})
        if not isinstance(weights, dict) or not all(map(_is_axis_or_reason, weights.values())):
            raise ASPError("weights must give each name an axis, 0 or 1, or a reason.")
    except ASPError as error:
        # Without this prefix it would read as a complaint about the user's own flags.
        raise ASPError(f'"{KEY}" in {source} is damaged. {str(error)[:300]}') from None
    is_hf = stored.get("layout") == "hf"
    return Metadata(settings, bool(stored.get("latent")), weights, is_hf, bool(stored.get("rotated")))


def _is_axis_or_reason(value: Any) -> bool:
    return value in (0, 1) if type(value) is int else isinstance(value, str) and bool(value)
