"""A script's settings: PaddleNLP's parser, over the values of a config file and then the flags."""

import math
import re
import sys
from argparse import SUPPRESS, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, field, fields, make_dataclass
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

from paddlenlp.trainer import PdArgumentParser, TrainingArguments

from ..errors import ASPError, nearest, short_errors
from ..files import user_path
from .config_file import MAX_CHARACTERS, read_config
from .console import set_verbosity


class _Parser(PdArgumentParser):
    """It returns only the values that are given, takes `1e4` for an integer, and takes an empty list."""

    def add_argument(self, *names: str, **options: Any) -> Any:
        if options.get("type") in (int, float):
            options["type"] = partial(_number, options["type"])
        if options.get("nargs") == "+":
            options["nargs"] = "*"
        if options.get("action") == "store_false":
            options["help"] = SUPPRESS
        options.pop("required", None)
        return super().add_argument(*names, **options | {"default": SUPPRESS})

    def error(self, message: str) -> NoReturn:
        raise ASPError(message)


def parse_arguments(*classes: type, argv: Sequence[str] | None = None, about: str | None = None) -> list[Any]:
    """Build one instance of each dataclass from `[CONFIG] [--name value ...]`. Flags override the file.

    If a class has the setting `verbose`, PaddleNLP's own notes are hidden unless that is true.
    """
    settings = {setting[0]: setting for cls in classes for setting in _settings_of(cls)}
    usage = "%(prog)s [CONFIG.json | CONFIG.yaml] [--name value ...]"
    layout = {"usage": usage, "description": about, "formatter_class": RawDescriptionHelpFormatter}
    parser = _Parser(make_dataclass("Flags", settings.values()), allow_abbrev=False, **layout)
    given, unknown = parser.parse_known_args(
        _words(argv, {name: hint for name, hint, _ in settings.values()})
    )
    if unknown:
        name = unknown[0].removeprefix("--").partition("=")[0][:80]
        raise ASPError(f"Unknown setting {name!r}.{nearest(name.lower(), settings)}")
    if "verbose" in settings:
        set_verbosity(getattr(given, "verbose", False))
    return [_build(cls, vars(given)) for cls in classes]


def is_set(name: str, argv: Sequence[str] | None = None) -> bool:
    """Return whether a boolean setting is true, for a script that chooses its argument classes by it."""
    parser = _Parser(make_dataclass("Flags", [(name, bool, True)]), add_help=False, allow_abbrev=False)
    return getattr(parser.parse_known_args(_words(argv, {}))[0], name, False)


def check_command_line(script: str, required: Sequence[str] = ()) -> None:
    """Exit with a short message unless the `required` settings are given. `script` is the caller's file."""
    with short_errors():
        given = {word.partition("=")[0] for word in _words(None, {})}
        for name in required if given.isdisjoint(("-h", "--help")) else ():
            if f"--{name}" not in given:
                raise ASPError(f"{name} is required. See {Path(script).name} --help.")


def _settings_of(cls: type) -> list[tuple[str, Any, Any]]:
    """Return each field in the form that PaddleNLP's parser takes, which does not know `X | None`."""
    hints, settings = get_type_hints(cls), []
    # In the help, PaddleNLP's own flags come last.
    for one in sorted(fields(cls), key=lambda one: one.name in TrainingArguments.__dataclass_fields__):
        hint = get_args(hint)[0] if get_origin(hint := hints[one.name]) in (Union, UnionType) else hint
        default = "" if one.default in (None, MISSING) else f" (default: {one.default})"
        help = (one.metadata.get("help", "") + default).replace("%", "%%")
        if one.init:
            # The default True gives each boolean its --no_ flag.
            settings.append((one.name, hint, field(default=True, metadata={"help": help})))
    return settings


def _words(argv: Sequence[str] | None, hints: dict[str, Any]) -> list[str]:
    """Return the config's settings as flags, followed by the flags of the command line."""
    words = list(sys.argv[1:] if argv is None else argv)
    config = read_config(user_path(words.pop(0))) if words and not words[0].startswith("-") else {}
    given = {
        name: "" if value == [] and get_origin(hints.get(name)) is not list else value
        for name, value in config.items()
    }
    if words and not words[0].startswith("-"):
        raise ASPError(f"Unexpected {words[0]!r}: give one config file, then flags as --name value.")
    values: list[str] = []
    for word in words:
        if word.startswith("--") or word == "-h":
            name, equals, value = word.removeprefix("--").partition("=")
            given.pop(name := "help" if word == "-h" else name.replace("-", "_"), None)
            given[name] = values = [value] if equals else []
        else:
            values.append(word)
    return [word for name, value in given.items() for word in _flag(name, value, hints.get(name))]


def _flag(name: str, value: Any, hint: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if (
        any(isinstance(item, (list, dict)) for item in items)
        or sum(len(str(item)) for item in items) > MAX_CHARACTERS
    ):
        raise ASPError(f"{name} must be one value or a flat list, of up to {MAX_CHARACTERS:,} characters.")
    texts = [str(item).strip() for item in items]
    if any("\0" in text for text in texts):
        raise ASPError(f"{name} must be text without a NUL character.")
    if get_origin(hint) is list:
        numbers = get_args(hint)[0] is not str
        return [f"--{name}", *(re.findall(r"[^\s,\[\]]+", " ".join(texts)) if numbers else texts)]
    if hint is bool:
        texts = [{"on": "true", "off": "false"}.get(text.lower(), text) for text in texts]
    if len(texts) > 1 and hint is str and not name.endswith(("_config", "sharding", "split")):
        raise ASPError(f"{name} takes one value, not {len(texts)}.")
    return [f"--{name}={' '.join(texts)}" if texts else f"--{name}"]


def _number(kind: type, text: str) -> Any:
    with suppress(ValueError, OverflowError):
        if math.isfinite(number := float(text)) and kind(number) == number:
            return kind(text if text.isdecimal() else number)
    raise ArgumentTypeError(f"must be {'an integer' if kind is int else 'a number'}, not {text[:80]!r}")


def _build(cls: type, values: dict[str, Any]) -> Any:
    for one in fields(cls):
        if one.init and one.default is one.default_factory and one.name not in values:
            raise ASPError(f"{one.name} is required: put it in the config, or pass --{one.name}.")
    try:
        return cls(**{one.name: values[one.name] for one in fields(cls) if one.name in values})
    except (ValueError, AssertionError) as error:
        # This is how PaddleNLP's arguments reject a combination.
        raise ASPError(str(error)) from None
