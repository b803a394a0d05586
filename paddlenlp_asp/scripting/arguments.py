"""A script's settings: the values of a config file, and over them those of the flags."""

import math
import re
import sys
from argparse import SUPPRESS
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.argparser import strtobool

from ..command_line import Parser
from ..errors import ASPError, explaining, nearest, parse_choice, short_errors
from ..files import Json, user_path
from ..workflows.options import types_in
from .config_file import MAX_CHARACTERS, read_config
from .console import set_verbosity

# PaddleNLP takes these as one text of several words.
_WORD_LISTS = ("_config", "sharding", "split")


@dataclass(frozen=True)
class _Setting:
    """A field of an argument class, as a flag."""

    kind: type
    help: str = ""


def parse_arguments(*classes: type, argv: Sequence[str] | None = None, about: str | None = None) -> list[Any]:
    """Read the command line `[CONFIG] [--name value ...]`, whose flags override the file.

    If a class has the setting `verbose`, PaddleNLP's own notes are hidden unless that is true.

    Args:
        classes: Dataclasses, whose fields are the settings.
        argv: The command line without the program's name. The default is that of this process.
        about: The text at the top of `--help`.

    Returns:
        One instance of each class.
    """
    settings = _settings_of(classes)
    usage = f"%(prog)s [CONFIG.json | CONFIG.yaml] [--name value ...]\n\n{(about or '').replace('%', '%%')}"
    raw_values, unread = _read(argv, settings, usage)
    if unread and not unread[0].startswith("--"):
        raise ASPError(f"Unexpected {unread[0]!r}: give one config file, then flags as --name value.")
    for name in [*unread, *raw_values]:
        if name not in settings:
            name = name.removeprefix("--").partition("=")[0][:80]
            raise ASPError(f"Unknown setting {name!r}.{nearest(name.lower(), settings)}")

    values = {name: _convert(name, value, settings[name].kind) for name, value in raw_values.items()}
    if "verbose" in settings:
        set_verbosity(values.get("verbose") is True)
    return [_build(cls, values) for cls in classes]


def is_set(name: str, argv: Sequence[str] | None = None) -> bool:
    """Read one boolean setting early, for a script that chooses its argument classes by it.

    Args:
        name: The name of the setting.
        argv: As for `parse_arguments`.

    Returns:
        Whether the config or a flag sets it to true.
    """
    values, _ = _read(argv, {name: _Setting(bool)})
    return _convert(name, values.get(name, False), bool) is True


def check_command_line(script: str, required: Sequence[str] = ()) -> None:
    """Exit with a short message if a required setting is missing, unless the user asks for help.

    Args:
        script: The caller's `__file__`.
        required: The names of the settings that the config or a flag must give.
    """
    with short_errors():
        values, unread = _read(None, dict.fromkeys(required, _Setting(str)))
        for name in required:
            if not values.get(name) and not {"-h", "--help"} & set(unread):
                raise ASPError(f"{name} is required. See {Path(script).name} --help.")


def _settings_of(classes: Sequence[type]) -> dict[str, _Setting]:
    """Return the fields of the classes by name. PaddleNLP's own come last, as they should in the help."""
    settings = {}
    for cls in classes:
        hints = get_type_hints(cls)
        for field in sorted(fields(cls), key=lambda one: one.name in TrainingArguments.__dataclass_fields__):
            kind: Any = types_in(hints[field.name])[0]
            help = field.metadata.get("help", "")
            if field.default not in (MISSING, None):
                help += f" (default: {field.default})"
            if field.init:
                settings[field.name] = _Setting(kind, help.replace("%", "%%"))
    return settings


def _read(
    argv: Sequence[str] | None, settings: Mapping[str, _Setting], usage: str | None = None
) -> tuple[Json, list[str]]:
    """Return the values as they were written, and the words that belong to none of the `settings`.

    With `usage`, the flag `--help` prints the help and exits.
    """
    parser = Parser(usage=usage, add_help=bool(usage), allow_abbrev=False, argument_default=SUPPRESS)
    for name, setting in settings.items():
        if setting.kind is bool:
            parser.add_argument(f"--{name}", nargs="?", const=True, help=setting.help)
            parser.add_argument(f"--no_{name}", dest=name, action="store_false", help=SUPPRESS)
        else:
            nargs = "*" if get_origin(setting.kind) is list else "+"
            parser.add_argument(f"--{name}", nargs=nargs, metavar="VALUE", help=setting.help)

    words = list(sys.argv[1:] if argv is None else argv)
    config = {}
    if words and not words[0].startswith("-"):
        config = read_config(user_path(words.pop(0)))
    flags, unread = parser.read(words)
    return config | vars(flags), unread


def _convert(name: str, value: object, kind: type[Any]) -> object:
    """Return a value from a config, or a flag's words, as the type `kind`."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, (list, tuple, dict)) for item in items):
        raise ASPError(f"{name} must be one value or a flat list.")
    if sum(len(str(item)) for item in items) > MAX_CHARACTERS or "\0" in "".join(map(str, items)):
        raise ASPError(f"{name} must be text of up to {MAX_CHARACTERS:,} characters, without a NUL.")
    words = [str(item).strip() for item in items]
    text = " ".join(words)

    if get_origin(kind) is list:
        item_kind = get_args(kind)[0]
        if get_origin(item_kind) is list:
            return [_convert(name, words, item_kind)]
        if item_kind is not str:
            words = re.findall(r"[^\s,\[\]]+", text)
        return [_convert(name, word, item_kind) for word in words]
    if kind is str and len(words) > 1 and not name.endswith(_WORD_LISTS):
        raise ASPError(f"{name} takes one value, not {len(words)}.")
    if kind in (int, float):
        return _number(name, text, kind)
    if issubclass(kind, Enum):
        return parse_choice([member.value for member in kind], name, text)
    with explaining(f"--{name}"):
        if kind is bool:
            return strtobool({"on": "true", "off": "false"}.get(text.lower(), text))
        return kind(text)


def _number(name: str, text: str, kind: type) -> float:
    """Read a finite number. People also write an integer as `1e4`."""
    with suppress(ValueError, OverflowError):
        number = float(text)
        if math.isfinite(number) and kind(number) == number:
            return kind(text if text.isdecimal() else number)
    wanted = "an integer" if kind is int else "a number"
    raise ASPError(f"{name} must be {wanted}, not {text[:80]!r}.")


def _build(cls: type, values: Json) -> object:
    own_values = {}
    for field in fields(cls):
        if field.name in values:
            own_values[field.name] = values[field.name]
        elif field.init and field.default is MISSING and field.default_factory is MISSING:
            raise ASPError(f"{field.name} is required: put it in the config, or pass --{field.name}.")
    try:
        return cls(**own_values)
    except (ValueError, AssertionError) as error:
        # This is how PaddleNLP's arguments reject a combination.
        raise ASPError(str(error)) from None
