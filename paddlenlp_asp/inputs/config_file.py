"""Reading a JSON or YAML config into plain values."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import ASPError
from ..files import open_text, parse_json_object

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for each flag's type to read: YAML would make 124 of `2:4` and false of `no`."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a file, less comments (keys that start with `_`) and nulls."""
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ASPError(f"{path} is too large for a config: the limit is {MAX_CHARACTERS:,} characters.")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    settings = _parse_yaml(text, path) if is_yaml else parse_json_object(text, str(path))
    if _depth(settings) > MAX_DEPTH:
        raise _too_deep(path)
    named = ((str(key).strip(), value) for key, value in settings.items())
    return {key: value for key, value in named if value is not None and not key.startswith("_")}


def _parse_yaml(text: str, path: Path) -> dict[str, Any]:
    try:
        _check_expansion(text, path)
        settings = yaml.load(text, _TextLoader)
    except ASPError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise ASPError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise ASPError(f"{path} must hold `name: value` lines.")
    return settings


def _check_expansion(text: str, path: Path) -> None:
    """Count the values that aliases stand for, without building them."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            # An alias inside its own anchor never ends.
            sizes[event.anchor] = MAX_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise _too_deep(path)
        if count > MAX_VALUES:
            raise ASPError(f"{path} expands to more than {MAX_VALUES:,} values, the limit for a config.")


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while containers := [one for one in level if isinstance(one, (dict, list))]:
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth


def _too_deep(path: Path) -> ASPError:
    return ASPError(f"{path} is nested more than {MAX_DEPTH} deep, the limit for a config.")
