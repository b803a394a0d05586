"""Reading a JSON or YAML config into plain values."""

import json
from collections.abc import Iterable
from pathlib import Path

import yaml

from ..errors import ASPError, explaining
from ..files import Json, open_text

MAX_CHARACTERS = 1_000_000


class _YamlLoader(yaml.SafeLoader):
    """A loader that rejects repeated keys, and leaves scalars as text for each flag's type to read.

    YAML would make 124 of `2:4`, and false of `no`.
    """

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _without_conflicts((key.value, value.value) for key, value in node.value)
        return node


_YamlLoader.yaml_implicit_resolvers = {
    first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_config(path: Path) -> Json:
    """Return the settings in a file, without nulls and without keys that start with `_`."""
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ASPError(f"{path} is too large for a config: the limit is {MAX_CHARACTERS:,} characters.")
    if not text.strip():
        raise ASPError(f"{path} is empty.")

    language = "YAML" if path.suffix.lower() in (".yaml", ".yml") else "JSON"
    with explaining(f"{path} is not valid {language}"):
        if language == "YAML":
            entries = yaml.load(text, _YamlLoader)
        else:
            entries = json.loads(text, object_pairs_hook=_without_conflicts)
    if not isinstance(entries, dict):
        raise ASPError(f"{path} must hold a {language} object of names and values.")

    settings = {str(key).strip(): value for key, value in entries.items()}
    return {name: value for name, value in settings.items() if value is not None and not name.startswith("_")}


def _without_conflicts(pairs: Iterable[tuple[str, object]]) -> Json:
    """Build a dict, and reject a key with two values. Both parsers would silently take the last."""
    entries: Json = {}
    for key, value in pairs:
        if key in entries and entries[key] != value and not key.startswith("_"):
            raise ValueError(f"it sets {key[:80]!r} twice, to different values")
        entries[key] = value
    return entries
