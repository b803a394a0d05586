"""The `asp` key of a model's `config.json`: how the model was pruned. It needs no Paddle to read."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .config import PATTERN_SETTINGS, ASPConfig
from .errors import ASPError, check_format
from .files import Json, read_json, write_json

if TYPE_CHECKING:
    from paddle import nn
    from paddlenlp.transformers import PretrainedConfig

KEY = "asp"
UNUSED = "not used by the model"
# Holds the key for a model that has no config.
_OWN_FILE = "asp.json"
WEIGHTS_FILE_KEY = "transformers_weights"
_PADDLES_FORMAT = "This model is in Paddle's format. Convert it with `paddlenlp-asp export --format hf`."


@dataclass(frozen=True)
class Metadata:
    """The content of the `asp` key."""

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
        """Return a weight's entry in `weights`, which may be one for all blocks."""
        return self.weights.get(name, self.weights.get(without_indices(name)))

    def to_dict(self) -> Json:
        """Return the key as it is stored."""
        stored: Json = {"format_version": 1, **self.settings.pattern_settings()}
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
    # By the start of a name and the number of its block, the ends of the names in that block.
    stacks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        match = re.match(r"(.*?)\b(\d+)(\..*)", name)
        if match:
            prefix, number, suffix = match.groups()
            stacks[prefix][number].add(suffix)

    absent: set[str] = set()
    for prefix, blocks in stacks.items():
        for other in set(map(frozenset, blocks.values())):
            for number, own in blocks.items():
                if own < other:
                    absent.update(prefix + number + suffix for suffix in other - own)
    return absent


def _collapsed(weights: dict[str, int | str]) -> dict[str, int | str]:
    """Give repeated blocks one entry where they all agree, so that the config stays short at any depth."""
    values = defaultdict(set)
    for name, value in weights.items():
        values[without_indices(name)].add(value)
    # An entry for all blocks would claim a pruned weight in those that have none.
    for name in map(without_indices, absent_from_blocks(weights)):
        if any(isinstance(value, int) for value in values[name]):
            values[name].add("absent")
    collapsed = {}
    for name, value in weights.items():
        general_name = without_indices(name)
        all_agree = len(values[general_name]) == 1
        collapsed[general_name if all_agree else name] = value
    return collapsed


def settings_of(metadata: Metadata | None, settings: Json) -> ASPConfig:
    """Complete a user's `settings` with those that a model was pruned with."""
    stored = metadata.settings.pattern_settings() if metadata else {}
    return ASPConfig.parse(**stored | settings)


def find_config(model: nn.Layer) -> tuple[str, PretrainedConfig | None]:
    """Return the name of the outermost layer that has a PaddleNLP config, and that config or None."""
    for name, layer in model.named_sublayers(include_self=True):
        config = vars(layer).get("config")
        if hasattr(config, "to_json_string"):
            return name, config
    return "", None


def config_owner(model: nn.Layer) -> nn.Layer:
    """Return the outermost layer that has a PaddleNLP config, or `model` itself if none has."""
    name, _ = find_config(model)
    return dict(model.named_sublayers(include_self=True))[name]


def config_of(model: nn.Layer) -> PretrainedConfig:
    """Return the PaddleNLP config of a model or of a layer inside it, or None if there is none."""
    return find_config(model)[1]


def keep_transformers_out(config: PretrainedConfig) -> None:
    """Make `transformers` refuse the folders that are saved with `config`.

    It would open one, and give random values to each weight that Paddle names otherwise. This setting names
    its weights file, and it raises an error that quotes a name which is not one.
    """
    vars(config)[WEIGHTS_FILE_KEY] = _PADDLES_FORMAT


def set_metadata(model: nn.Layer, metadata: Metadata | None) -> None:
    """Store `metadata` in the model's config, if it has one. None removes it."""
    config = config_of(model)
    if config is not None:
        keep_transformers_out(config)
        vars(config).pop(KEY, None)
        if metadata:
            vars(config)[KEY] = metadata.to_dict()


@contextmanager
def without_metadata(model: nn.Layer) -> Iterator[None]:
    """Take the key out of the model's config inside a `with` block."""
    entries = _config_entries(model)
    stored = entries.pop(KEY, None)
    try:
        yield
    finally:
        if stored is not None:
            entries[KEY] = stored


def save_metadata_file(model: nn.Layer, folder: str | Path, metadata: Metadata) -> None:
    """Write the key to a file of its own, for a model that is saved without a config.

    The weights get their names in `model`. `metadata` has those in the inner layer that owns the config.
    """
    prefix = find_config(model)[0] + "."
    weights = {}
    for name in model.state_dict():
        entry = metadata.of_weight(name.removeprefix(prefix))
        if entry is not None:
            weights[name] = entry
    write_json(Path(folder, _OWN_FILE), {KEY: replace(metadata, weights=weights).to_dict()})


def model_metadata(model: nn.Layer) -> Metadata | None:
    """Return the key of a model in memory, or None if it has none."""
    return config_metadata(_config_entries(model))


def is_rotated(model: nn.Layer) -> bool:
    """Return whether the model's attention heads may have their values in another basis since pruning."""
    metadata = model_metadata(model)
    return metadata is not None and metadata.rotated


def folder_metadata(folder: str | Path) -> Metadata | None:
    """Return the key of a saved model or a checkpoint, or None if it has none."""
    for path in (Path(folder, _OWN_FILE), Path(folder, "config.json")):
        if path.is_file():
            return config_metadata(read_json(path))
    return None


def config_metadata(config: Json, source: str = "the checkpoint's config.json") -> Metadata | None:
    """Read and check the key in a config's entries. `source` names their file in errors."""
    stored = config.get(KEY)
    if not isinstance(stored, dict):
        return None
    check_format(stored.get("format_version"), f'"{KEY}" in {source}')
    weights = stored.get("weights", {})
    try:
        settings = ASPConfig.parse(**{name: stored.get(name) for name in PATTERN_SETTINGS})
        if not isinstance(weights, dict) or not all(map(_is_axis_or_reason, weights.values())):
            raise ASPError("weights must give each name an axis, 0 or 1, or a reason.")
    except ASPError as error:
        # Without this prefix it would read as a complaint about the user's own flags.
        raise ASPError(f'"{KEY}" in {source} is damaged. {str(error)[:300]}') from None
    return Metadata(
        settings,
        latent=bool(stored.get("latent")),
        weights=weights,
        hf=stored.get("layout") == "hf",
        rotated=bool(stored.get("rotated")),
    )


def _config_entries(model: nn.Layer) -> Json:
    return getattr(config_of(model), "__dict__", {})


def _is_axis_or_reason(value: object) -> bool:
    if type(value) is int:
        return value in (0, 1)
    return isinstance(value, str) and value != ""
