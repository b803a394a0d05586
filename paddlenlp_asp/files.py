"""Reading users' text and JSON files."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from .errors import ASPError, warn_once

_SAMPLE_BYTES = 1 << 20
# A few letters fit several code pages about equally well. These are what Excel and Notepad write most often.
_PRIORS = {"cp1252": 1.2, "gb18030": 1.2}


def user_path(name: str) -> Path:
    """Expand `~` in a name. `Path.expanduser` would raise on a name such as Excel's `~$train.csv`."""
    try:
        return Path(os.path.expanduser(name))
    except ValueError:
        raise ASPError(f"No file can be named {name!r}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file without its BOM and with `\\n` line ends. The encoding is detected unless given."""
    name = encoding_of(path, encoding)
    if not (encoding or name.startswith("utf")):
        warn_once(f"Reading {path} as {name}. If that is wrong, set encoding or save the file as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig" if name == "utf-8" else name) as text:
            yield text
    except UnicodeError as error:
        cause = f"not valid {name.removesuffix('-sig').upper()} text ({getattr(error, 'reason', error)})"
        raise ASPError(f"{path} is {cause}. Set encoding, or save the file as UTF-8.") from None


def encoding_of(path: Path, given: str | None) -> str:
    """Return Python's name for the `given` encoding, or else for the one that the file seems to have."""
    if not path.is_file():
        raise ASPError(f"{path} is a folder, not a file." if path.is_dir() else f"No such file: {path}")
    name = given or _detect(path)
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ASPError(f"Unknown encoding {name[:80]!r}. Examples are utf-8, gb18030 and cp1252.") from None
    return codecs.lookup(name).name


def _detect(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    # Lines of plain ASCII say nothing about the encoding, and would drown out the few that do.
    sample = b" ".join(line for line in re.findall(rb"[\0 -\xff]+", head) if not line.isascii() or 0 in line)
    options: dict[str, Any] = {"max_bytes": _SAMPLE_BYTES, "prefer_superset": True, "compat_names": False}
    guesses = chardet.detect_all(sample, True, encoding_era=chardet.EncodingEra.MODERN_WEB, **options)
    best = max(guesses, key=lambda guess: guess["confidence"] * _PRIORS.get(guess["encoding"] or "", 1))
    if best["encoding"] is None:
        raise ASPError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    # One bad byte would make all of a UTF-8 file decode as other characters.
    text = head.decode(errors="replace")
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if not best["encoding"].startswith("utf") and non_ascii > 5 * text.count("\ufffd"):
        line = text.partition("\ufffd")[0].count("\n") + 1
        raise ASPError(f"{path} is UTF-8 text, but line {line} has other bytes or is cut short.")
    return best["encoding"]


def read_json(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        return parse_json_object(file.read(), str(path))


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def parse_json_object(text: str, where: str, build: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Parse one JSON object. `where` names it in errors, and `build` makes each object from its pairs."""
    try:
        value = json.loads(text, object_pairs_hook=build)
    except ASPError:
        raise
    except (ValueError, RecursionError) as error:
        raise ASPError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ASPError(f"{where} must hold a JSON object, not {type(value).__name__}.")
    return value
