"""Reading text as people save it."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from .errors import ASPError

_SAMPLE_BYTES = 1 << 20


def user_path(name: str) -> Path:
    """With `~` expanded. `Path.expanduser` raises on a name such as Excel's `~$train.csv`."""
    try:
        return Path(os.path.expanduser(name))
    except ValueError:
        raise ASPError(f"No file can be named {name!r}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file in whichever encoding it has, without its BOM and with `\\n` line ends."""
    if not path.is_file():
        raise ASPError(f"{path} is a folder, not a file." if path.is_dir() else f"No such file: {path}")
    encoding = _encoding(path)
    try:
        with path.open(encoding=encoding) as text:
            yield text
    except UnicodeError:
        raise ASPError(f"{path} starts as {encoding} text but has other bytes. Save it as UTF-8.") from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" not in sample:
        with suppress(UnicodeError):
            codecs.getincrementaldecoder("utf-8")().decode(sample, final=len(sample) < _SAMPLE_BYTES)
            return "utf-8-sig"
        # No legacy text is nearly all valid UTF-8, but a damaged file would decode as legacy text.
        as_utf8 = sample.decode(errors="replace")
        if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) > 5 * as_utf8.count("\ufffd"):
            line = as_utf8.partition("\ufffd")[0].count("\n") + 1
            raise ASPError(f"{path} is UTF-8 text, but line {line} has other bytes or is cut short.")
        # What Excel and Notepad write in China and in the West. Both often decode, and the library alone
        # takes a lone apostrophe for half a Chinese character.
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
        legacy = "gb18030" if 2 * runs.count(1) < sum(runs) else "cp1252"
        with suppress(UnicodeError):
            # The sample may end inside a character.
            text = codecs.getincrementaldecoder(legacy)().decode(sample)
            if from_bytes(text.encode(legacy), cp_isolation=[legacy], threshold=0.5):
                return legacy
    raise ASPError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def read_json(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        return parse_json_object(file.read(), str(path))


def parse_json_object(text: str, where: str, build: Callable[..., Any] | None = None) -> dict[str, Any]:
    """`build` makes each object from its pairs."""
    try:
        value = json.loads(text, object_pairs_hook=build)
    except ASPError:
        raise
    except (ValueError, RecursionError) as error:
        raise ASPError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ASPError(f"{where} must hold a JSON object, not {type(value).__name__}.")
    return value
