"""Opening users' text and JSON files."""

import bz2
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import chardet

from .errors import ASPError, check_format, warn_once

Json = dict[str, Any]
"""A JSON object, such as a config, a record or a report."""
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
LFS_POINTER = b"version https://git-lfs"
ARCHIVES = (".7z", ".arrow", ".lz4", ".rar", ".tar", ".tgz", ".zip", ".zst")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SAMPLE_BYTES = 1 << 20


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` in a name. `Path.expanduser` would raise on a name such as Excel's `~$train.csv`."""
    try:
        return Path(os.path.expanduser(name))
    except ValueError:
        raise ASPError(f"No file can be named {name!r}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, which may be compressed. Without `encoding`, chardet detects it."""
    suffix = path.suffix.lower()
    if path.is_dir():
        raise ASPError(f"{path} is a folder, not a file.")
    if not path.is_file():
        raise ASPError(f"No such file: {path}")
    if suffix in _SPREADSHEETS:
        raise ASPError(f"{path} is a spreadsheet, which is not read. Export the sheet as CSV.")
    if suffix in ARCHIVES or path.stem.lower().endswith(".tar"):
        raise ASPError(f"Cannot read {path}. Unpack it, or save it as text, JSON Lines, CSV or Parquet.")
    try:
        with DECOMPRESSORS.get(suffix, open)(path, "rb") as file:
            name = encoding or _detect(file.read(_SAMPLE_BYTES), path)
            file.seek(0)
            yield _decoded(file, name)
    except UnicodeError:
        raise ASPError(f"{path} is not valid {name.upper()}. Give --encoding, or save it as UTF-8.") from None
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        if suffix not in DECOMPRESSORS:
            raise
        raise ASPError(f"Cannot decompress {path}, which may be cut short: {error}") from None


def _detect(head: bytes, path: Path) -> str:
    if head.startswith(LFS_POINTER):
        raise ASPError(f"{path} is a Git LFS pointer, and not the file itself: run git lfs pull.")
    era = chardet.EncodingEra.MODERN_WEB
    name = chardet.detect(head, encoding_era=era, max_bytes=_SAMPLE_BYTES, compat_names=False)["encoding"]
    if name is None:
        raise ASPError(f"{path} is not text in a known encoding. Give --encoding, or save it as UTF-8.")
    if not name.startswith(("utf", "ascii")):
        warn_once(f"Reading {path} as {name}, which is a guess. If it is wrong, give --encoding.")
    return "utf-8" if name == "ascii" else name


def _decoded(file: IO[bytes], encoding: str) -> TextIO:
    if encoding.lower() in ("utf-8", "utf8"):
        # This one also skips a byte order mark.
        encoding = "utf-8-sig"
    try:
        return io.TextIOWrapper(file, encoding)
    except (LookupError, ValueError):
        raise ASPError(f"Unknown encoding {encoding[:80]!r}. Examples are gb18030 and cp1252.") from None


def read_json(path: Path) -> Json:
    """Read a file that holds one JSON object."""
    with open_text(path) as file:
        return parse_json_object(file.read(), str(path))


def read_optional_json(path: Path) -> Json:
    """Read a JSON object, or return an empty one if there is no such file."""
    return read_json(path) if path.is_file() else {}


def write_json(path: Path, value: Json) -> None:
    """Write a JSON object with indents. Paths and other values that JSON lacks become text."""
    path.write_text(json.dumps(value, indent=2, default=str) + "\n")


def write_record(path: Path, values: Json) -> None:
    """Write a file of this package's own, with its format version."""
    write_json(path, {"format_version": 1} | values)


def read_record(path: Path) -> Json:
    """Return the values that `write_record` has written, or none if there is no such file."""
    values = read_optional_json(path)
    if values:
        check_format(values.pop("format_version", None), path)
    return values


def parse_json_object(text: str | bytes, where: str) -> Json:
    """Parse one JSON object. `where` names it in errors."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ASPError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ASPError(f"{where} must hold a JSON object, not {type(value).__name__}.")
    return value
