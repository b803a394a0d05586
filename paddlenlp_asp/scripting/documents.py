"""Reading raw text in chunks."""

import io
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ..errors import ASPError, first_few
from ..files import open_text, parse_json_object, user_path
from .corpus_folder import corpus_files
from .digest import digest_of_files
from .formats import Format, format_of, parquet_records
from .labelled import read_texts

BUILT_IN = "builtin:pydoc"
"""Python's own help topics: real text that every machine has."""

_CHUNK_CHARACTERS = 1 << 14
# A JSON line is parsed all at once.
_LINE_CHARACTERS = 100_000_000
_OF_RECORDS = (Format.JSON_LINES, Format.PARQUET)

Record = tuple[dict[str, Any], str]
"""An object, and words for where it is."""


@dataclass(frozen=True)
class Chunk:
    text: str
    ends_document: bool


@dataclass(frozen=True)
class RawText:
    """A document is a text file, a line of JSON Lines, or a row. The built-in text has no files."""

    name: str
    files: tuple[Path, ...]
    encoding: str | None = None

    @classmethod
    def at(cls, name: str, encoding: str | None = None) -> "RawText":
        if name == BUILT_IN:
            return cls(name, ())
        path = user_path(name)
        if not name or not path.exists():
            raise ASPError(f"No such file or folder: {name!r}")
        if not path.is_dir():
            return cls(name, (path,), encoding)
        return cls(name, tuple(corpus_files(path, encoding)), encoding)

    def fingerprint(self) -> list[Any]:
        """Return a value that changes when the text does."""
        if not self.files:
            return [chunk.text for chunk in self.chunks()]
        # A copy or an archive may restore a file's time, and the digest of a huge file reads only parts.
        times = [file.stat().st_mtime_ns for file in self.files]
        return [digest_of_files(self.files), times, [file.name for file in self.files], self.encoding]

    def chunks(self) -> Iterator[Chunk]:
        if not self.files:
            from pydoc_data.topics import topics

            yield from (Chunk(text, True) for text in dict.fromkeys(topics[name] for name in sorted(topics)))
        for path in self.files:
            yield from _chunks_of(path, self.encoding)

    def records(self, only: bool = False) -> Iterator[Record]:
        """Yield the objects in the files of JSON Lines or Parquet. With `only`, another file is an error."""
        for path in self.files:
            if (kind := format_of(path, self.encoding)) in _OF_RECORDS:
                yield from _records_of(path, kind, self.encoding)
            elif only:
                raise ASPError(f"{self.name} holds chats, and {path.name} is plain text. Give one kind.")


def _chunks_of(path: Path, encoding: str | None) -> Iterator[Chunk]:
    kind = format_of(path, encoding)
    if kind is Format.TABLE:
        for texts in read_texts(path, encoding):
            yield from _stream(io.StringIO(" ".join(texts)))
    elif kind in _OF_RECORDS:
        for record, where in _records_of(path, kind, encoding):
            yield from _document(record, where)
    else:
        with open_text(path, encoding) as file:
            yield from _stream(file)


def _stream(file: TextIO) -> Iterator[Chunk]:
    pending, has_text = "", False
    while more := file.read(_CHUNK_CHARACTERS):
        pending += more
        has_text = has_text or not more.isspace()
        if not has_text:
            # Blank space is held back, as it may be all there is, but never more than one chunk of it.
            pending = more
        elif len(pending) > _CHUNK_CHARACTERS:
            cut = _boundary(pending)
            yield Chunk(pending[:cut], False)
            pending = pending[cut:]
    if has_text:
        yield Chunk(pending, True)


def _boundary(text: str) -> int:
    """Find a place to cut where tokenizers would cut anyway, best before a space between two words."""
    start = len(text) - _CHUNK_CHARACTERS // 2
    cut = len(text) - 1
    while (cut := text.rfind(" ", start, cut)) > 0:
        if not text[cut - 1].isspace() and not text[cut + 1].isspace():
            return cut
    return text.rfind("\n", start) + 1 or len(text)


def _records_of(path: Path, kind: Format | None, encoding: str | None) -> Iterator[Record]:
    if kind is Format.PARQUET:
        for number, record in enumerate(parquet_records(path, only="text"), 1):
            yield record, f"Row {number} of {path}"
        return
    with open_text(path, encoding) as file:
        for number, line in enumerate(_lines(file, path), 1):
            if line.strip():
                where = f"Line {number} of {path}"
                yield parse_json_object(line, where), where


def _document(record: dict[str, Any], where: str) -> Iterator[Chunk]:
    if "text" not in record:
        raise ASPError(f'{where} has no "text", only: {first_few(record) or "nothing"}.')
    if not isinstance(text := record["text"] or "", str):
        raise ASPError(f'{where} has a "text" that is not a string.')
    yield from _stream(io.StringIO(encodable(text)))


def encodable(text: str) -> str:
    """Replace any half of a surrogate pair, which JSON can spell and no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(_LINE_CHARACTERS):
        if line.lstrip().startswith("[") or line.strip() == "{":
            raise ASPError(
                f'{path} is not JSON Lines: write one object, such as {{"text": ...}}, on each line.'
            )
        if len(line) == _LINE_CHARACTERS and not line.endswith("\n"):
            raise ASPError(f"{path} has a line of over {_LINE_CHARACTERS:,} characters. Save it as .txt.")
        yield line


def weighted_names(input_dir: str) -> list[tuple[float | None, str]]:
    """Return the names in `weight path weight path ...`, or else `input_dir` itself with no weight."""
    words = input_dir.split()
    if len(words) < 2 or len(words) % 2 or os.path.exists(input_dir):
        return [(None, input_dir)]
    try:
        weights = [float(word) for word in words[::2]]
    except ValueError:
        return [(None, input_dir)]
    if not all(0 < weight < math.inf for weight in weights):
        raise ASPError(f"The weights in input_dir must be positive: {input_dir!r}")
    # Scale them so that no sum overflows and no weight rounds to zero.
    scaled = [max(weight / max(weights), 1e-12) for weight in weights]
    return list(zip(scaled, words[1::2], strict=True))


def split_fractions(shares: str) -> list[float]:
    try:
        numbers = [float(share) for share in re.split(r"[,/\s]+", shares.strip())]
    except ValueError:
        numbers = []
    if not 0 < len(numbers) <= 3 or not 0 < sum(numbers) < math.inf or min(numbers) < 0:
        raise ASPError(f"split must be up to three shares, such as 949,50,1, not {shares!r}.")
    return [number / sum(numbers) for number in [*numbers, 0, 0][:3]]
