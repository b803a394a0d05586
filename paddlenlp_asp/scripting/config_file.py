"""Reading a JSON or YAML config into plain values."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from ..errors import ASPError, summary
from ..files import open_text, parse_json_object

MAX_CHARACTERS = 1_000_000


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for each flag's type to read: YAML would make 124 of `2:4` and false of `no`."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a file, without nulls and without keys that start with `_`."""
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ASPError(f"{path} is too large for a config: the limit is {MAX_CHARACTERS:,} characters.")
    if not text.strip():
        raise ASPError(f"{path} is empty.")
    if path.suffix.lower() not in (".yaml", ".yml"):
        settings = parse_json_object(text, str(path), partial(_without_conflicts, path))
    else:
        try:
            # It rejects repeated keys, and aliases that expand to more than 10,000 values. It would
            # take a dollar sign for its own syntax.
            OmegaConf.create(text.replace("$", "S"))
            settings = dict(yaml.load(text, _TextLoader).items())
        except Exception as error:  # the two libraries raise many unrelated types
            raise ASPError(f"{path} is not valid YAML of `name: value` lines: {summary(error)}") from None
    named = ((str(key).strip(), value) for key, value in settings.items())
    return {key: value for key, value in named if value is not None and not key.startswith("_")}


def _without_conflicts(path: Path, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and reject a key with two values. `json` would silently take the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value and not key.startswith("_"):
            raise ASPError(f"{path} sets {key[:80]!r} twice, to different values.")
    return found
