"""Reading a JSON or YAML config into plain values."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..errors import ASPError
from ..files import open_text, parse_json_object

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 10_000


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for each flag's type to read: YAML would make 124 of `2:4` and false of `no`."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
# So does an explicit `!!int`. Sets, dates and bytes are no setting's type.
_TextLoader.yaml_constructors = {
    tag: yaml.SafeLoader.construct_yaml_str if str(tag).endswith((":bool", ":int", ":float")) else construct
    for tag, construct in yaml.SafeLoader.yaml_constructors.items()
    if not str(tag).endswith((":binary", ":omap", ":pairs", ":set", ":timestamp"))
}


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a file, without nulls and without keys that start with `_`."""
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ASPError(f"{path} is too large for a config: the limit is {MAX_CHARACTERS:,} characters.")
    if not text.strip():
        raise ASPError(f"{path} is empty.")
    if path.suffix.lower() in (".yaml", ".yml"):
        settings = _parse_yaml(text, path)
    else:
        settings = parse_json_object(text, str(path), partial(_without_conflicts, path))
    _check_limits(settings, path)
    named = ((str(key).strip(), value) for key, value in settings.items())
    return {key: value for key, value in named if value is not None and not key.startswith("_")}


def _without_conflicts(path: Path, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and reject a key with two values. JSON and YAML readers silently take the last."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value and not key.startswith("_"):
            raise ASPError(f"{path} sets {key[:80]!r} twice, to different values.")
    return found


def _parse_yaml(text: str, path: Path) -> dict[str, Any]:
    try:
        _check_expansion(text, path)
        root = yaml.compose(text, _TextLoader)
        if not isinstance(root, yaml.MappingNode):
            raise ASPError(f"{path} must hold `name: value` lines.")
        scalars = (pair for pair in root.value if all(isinstance(node, yaml.ScalarNode) for node in pair))
        _without_conflicts(path, ((key.value, value.value) for key, value in scalars))
        return _TextLoader("").construct_document(root)
    except ASPError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ASPError(f"{path} is not valid YAML: {cause[:300]}") from None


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
        _check_bounds(path, len(opened), count)


def _check_limits(settings: dict[str, Any], path: Path) -> None:
    """Check the size level by level. Aliases can repeat a long text, and nest deeper than the file does."""
    level: list[Any] = [settings]
    depth = values = characters = 0
    while containers := [value for value in level if isinstance(value, (dict, list))]:
        level = [
            item for value in containers for item in (value.values() if isinstance(value, dict) else value)
        ]
        depth += 1
        values += len(level)
        characters += sum(len(value) for value in level if isinstance(value, str))
        _check_bounds(path, depth, values, characters)


def _check_bounds(path: Path, depth: int, values: int, characters: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ASPError(f"{path} is nested more than {MAX_DEPTH} deep, the limit for a config.")
    for count, most, unit in ((values, MAX_VALUES, "values"), (characters, MAX_CHARACTERS, "characters")):
        if count > most:
            raise ASPError(f"{path} expands to more than {most:,} {unit}, the limit for a config.")
