"""Reading users' text and JSON files."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from .errors import ASPError, warn_once

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
LFS_POINTER = b"version https://git-lfs"
ARCHIVES = (".7z", ".arrow", ".lz4", ".rar", ".tar", ".tgz", ".zip", ".zst")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SAMPLE_BYTES = 1 << 20
_LEAST_CONFIDENCE = 0.05
_GB18030_CHARACTER = re.compile(rb"[\x81-\xfe]([\x80-\xfe]|[0-9][\x81-\xfe][0-9])")


def user_path(name: str) -> Path:
    """Expand `~` in a name. `Path.expanduser` would raise on a name such as Excel's `~$train.csv`."""
    try:
        return Path(os.path.expanduser(name))
    except ValueError:
        raise ASPError(f"No file can be named {name!r}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, perhaps compressed, without its BOM and with `\\n` line ends.

    The encoding is detected unless given.
    """
    name = encoding_of(path, encoding)
    if not (encoding or name.startswith("utf")):
        warn_once(f"Reading {path} as {name}. If that is wrong, set encoding or save the file as UTF-8.")
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if name == "utf-8" else name)
    except UnicodeError as error:
        cause = f"not valid {name.removesuffix('-sig').upper()} text ({getattr(error, 'reason', error)})"
        raise ASPError(f"{path} is {cause}. Set encoding, or save the file as UTF-8.") from None


def encoding_of(path: Path, given: str | None) -> str:
    """Return Python's name for the `given` encoding, or else for the one that the file seems to have."""
    if not path.is_file():
        raise ASPError(f"{path} is a folder, not a file." if path.is_dir() else f"No such file: {path}")
    if path.suffix.lower() in _SPREADSHEETS:
        raise ASPError(f"{path} is a spreadsheet, which is not read. Export the sheet as CSV.")
    if path.suffix.lower() in ARCHIVES or path.stem.lower().endswith(".tar"):
        raise ASPError(f"Cannot read {path}. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    name = given or _detect(path)
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ASPError(f"Unknown encoding {name[:80]!r}. Examples are utf-8, gb18030 and cp1252.") from None
    return codecs.lookup(name).name


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    errors = (EOFError, OSError, lzma.LZMAError, zlib.error) if decompress else ()
    try:
        with (decompress or open)(path, "rb") as file:
            yield file
    except errors as error:
        raise ASPError(f"Cannot decompress {path}, which may be cut short: {error}") from None


def _detect(path: Path) -> str:
    with _open_bytes(path) as file:
        head = file.read(_SAMPLE_BYTES)
    if head.startswith(LFS_POINTER):
        raise ASPError(f"{path} is a Git LFS pointer, and not the file itself: run git lfs pull.")
    guess = chardet.detect(head, max_bytes=_SAMPLE_BYTES, prefer_superset=True, compat_names=False)
    if (name := guess["encoding"]) is None:
        raise ASPError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if head.isascii():
        return name if name.startswith(("utf-16", "utf-32", "iso2022")) else "utf-8"
    if name.startswith("utf"):
        return name
    # One bad byte would make all of a UTF-8 file decode as other characters.
    text = head.decode(errors="replace")
    if len(text) - len(text.encode("ascii", "ignore")) > 5 * text.count("\ufffd"):
        line = text.partition("\ufffd")[0].count("\n") + 1
        raise ASPError(f"{path} is UTF-8 text, but line {line} has other bytes or is cut short.")
    is_sure = guess["confidence"] >= _LEAST_CONFIDENCE
    is_multibyte = len(head.decode(name, "replace")) < len(head)
    # A few words among English ones fit many encodings. These two are what Excel and Notepad write most.
    if not (is_sure and is_multibyte) and _GB18030_CHARACTER.sub(b"", head).isascii():
        return "gb18030"
    return name if is_multibyte or (is_sure and name != "iso8859-15") else "cp1252"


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
