"""A script's settings: PaddleNLP's parser, over the values of a config file and then the flags."""

import math
import re
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, field, fields, make_dataclass
from itertools import chain
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

from paddlenlp.trainer import PdArgumentParser, TrainingArguments

from ..errors import ASPError, nearest, short_errors
from ..files import user_path
from .config_file import MAX_CHARACTERS, read_config
from .console import set_verbosity

_Setting = tuple[str, Any, Any]
"""A name, a type and a dataclass field."""


class _Parser(PdArgumentParser):
    """It raises on a mistake, and it takes an empty list."""

    def add_argument(self, *names: str, **options: Any) -> Any:
        return super().add_argument(
            *names, **options | ({"nargs": "*"} if options.get("nargs") == "+" else {})
        )

    def error(self, message: str) -> NoReturn:
        raise ASPError(message)


def parse_arguments(*classes: type, argv: Sequence[str] | None = None, about: str | None = None) -> list[Any]:
    """Build one instance of each dataclass from `[CONFIG] [--name value ...]`. Flags override the file.

    If a class has the setting `verbose`, PaddleNLP's own notes are hidden unless that is true.
    """
    settings = {setting[0]: setting for cls in classes for setting in _settings_of(cls)}
    given = _given(argv, settings)
    if unknown := [name[:80] for name in given if name not in settings and name != "help"]:
        raise ASPError(f"Unknown setting {unknown[0]!r}.{nearest(unknown[0].lower(), settings)}")
    values = _parse(given, settings, about or "")
    if "verbose" in settings:
        set_verbosity(values.get("verbose", False))
    return [_build(cls, values) for cls in classes]


def is_set(name: str, argv: Sequence[str] | None = None) -> bool:
    """Return whether a boolean setting is true, for a script that chooses its argument classes by it."""
    given = _given(argv, settings := {name: (name, bool, False)})
    return name in given and _parse({name: given[name]}, settings, "")[name]


def check_command_line(script: str, required: Sequence[str] = ()) -> None:
    """Exit with a short message unless the `required` settings are given. `script` is the caller's file."""
    with short_errors():
        given = _given(None, {})
        if "help" not in given and (missing := [name for name in required if not given.get(name)]):
            raise ASPError(f"{missing[0]} is required. See {Path(script).name} --help.")


def _settings_of(cls: type) -> Iterator[_Setting]:
    """Yield each field in the form that PaddleNLP's parser takes, which does not know `X | None`."""
    hints = get_type_hints(cls)
    # In the help, PaddleNLP's own flags come last.
    for one in sorted(fields(cls), key=lambda one: one.name in TrainingArguments.__dataclass_fields__):
        hint = get_args(hint)[0] if get_origin(hint := hints[one.name]) in (Union, UnionType) else hint
        help = one.metadata.get("help", "").replace("%", "%%")
        default = None if one.default is MISSING else one.default
        if one.init:
            yield one.name, hint, field(default=default, metadata={"help": help})


def _given(argv: Sequence[str] | None, names: Container[str]) -> dict[str, Any]:
    """Return the values in the config, and over them those of the flags. A bare flag has None."""
    words = list(sys.argv[1:] if argv is None else argv)
    given = read_config(user_path(words.pop(0))) if words and not words[0].startswith("-") else {}
    name = None
    for word in ("--help" if word == "-h" else word for word in words):
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            name = flag.replace("-", "_")
            if name not in names and name.removeprefix("no_") in names and not equals:
                name, equals, value = name.removeprefix("no_"), "=", "false"
            given[name] = [value] if equals else None
        elif name is None:
            raise ASPError(f"Unexpected {word!r}: give one config file, then flags as --name value.")
        else:
            given[name] = [*(given[name] or ()), word]
    return given


def _parse(given: dict[str, Any], settings: dict[str, _Setting], about: str) -> dict[str, Any]:
    usage = f"%(prog)s [CONFIG.json | CONFIG.yaml] [--name value ...]\n\n{about.replace('%', '%%')}"
    parser = _Parser(make_dataclass("Flags", settings.values()), usage=usage)
    words = (_flag(name, value, settings[name][1]) for name, value in given.items())
    parsed = parser.parse_args(["--help"] if "help" in given else list(chain.from_iterable(words)))
    return {name: getattr(parsed, name) for name in given}


def _flag(name: str, value: Any, hint: Any) -> list[str]:
    """Spell a value as the parser needs it. People also write `1e4` for an integer, and `on` for true."""
    if value is None:
        return [f"--{name}"]
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, (list, dict)) for item in items):
        raise ASPError(f"{name} must be one value or a flat list.")
    texts = [str(item).strip() for item in items]
    if sum(map(len, texts)) > MAX_CHARACTERS or any("\0" in text for text in texts):
        raise ASPError(f"{name} must be text of up to {MAX_CHARACTERS:,} characters, without a NUL.")
    if get_origin(hint) is list:
        numbers = re.findall(r"[^\s,\[\]]+", " ".join(texts))
        return [f"--{name}", *(texts if get_args(hint)[0] is str else numbers)]
    if len(texts) > 1 and hint is str and not name.endswith(("_config", "sharding", "split")):
        raise ASPError(f"{name} takes one value, not {len(texts)}.")
    text = " ".join(texts)
    if hint is bool:
        text = {"on": "true", "off": "false"}.get(text.lower(), text)
    return [f"--{name}={_number(name, text, hint) if hint in (int, float) else text}"]


def _number(name: str, text: str, kind: type) -> Any:
    with suppress(ValueError, OverflowError):
        if math.isfinite(number := float(text)) and kind(number) == number:
            return kind(text if text.isdecimal() else number)
    raise ASPError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {text[:80]!r}.")


def _build(cls: type, values: dict[str, Any]) -> Any:
    for one in fields(cls):
        if one.init and one.default is one.default_factory and one.name not in values:
            raise ASPError(f"{one.name} is required: put it in the config, or pass --{one.name}.")
    try:
        return cls(**{one.name: values[one.name] for one in fields(cls) if one.name in values})
    except (ValueError, AssertionError) as error:
        # This is how PaddleNLP's arguments reject a combination.
        raise ASPError(str(error)) from None
