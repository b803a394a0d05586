"""Reading raw text in chunks."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ..errors import ASPError, first_few
from ..files import encoding_of, open_text, parse_json_object, user_path

BUILT_IN = "builtin:pydoc"
"""Python's own help topics: real text that every machine has."""

_TEXT, _JSON_LINES = (".txt", ".md", ".rst", ".text"), (".jsonl", ".json", ".ndjson")
_CHUNK_CHARACTERS = 1 << 14
# A JSON line is parsed all at once.
_LINE_CHARACTERS = 100_000_000


@dataclass(frozen=True)
class Chunk:
    text: str
    ends_document: bool


@dataclass(frozen=True)
class RawText:
    """Text files. Each is one document, as is each line of JSON Lines. The built-in text has no files."""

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
        files = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _TEXT + _JSON_LINES
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
        if not files:
            raise ASPError(f"The corpus is empty: {name} has no .txt, .md, .jsonl, .bin or _ids.npy file.")
        return cls(name, tuple(files), encoding)

    def fingerprint(self) -> list[Any]:
        """Return a value that changes when the text does."""
        if not self.files:
            return [chunk.text for chunk in self.chunks()]
        files = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        # Unicode is left out, so that the caches of releases without `encoding` keep their names.
        encodings = (encoding_of(file, self.encoding) for file in self.files)
        return [*files, *(name for name in encodings if not name.startswith("utf"))]

    def chunks(self) -> Iterator[Chunk]:
        if not self.files:
            from pydoc_data.topics import topics

            yield from (Chunk(text, True) for text in dict.fromkeys(topics[name] for name in sorted(topics)))
        for path in self.files:
            with open_text(path, self.encoding) as file:
                yield from _records(file, path) if path.suffix.lower() in _JSON_LINES else _stream(file)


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


def _records(file: TextIO, path: Path) -> Iterator[Chunk]:
    for number, line in enumerate(_lines(file, path), 1):
        if line.strip():
            record = parse_json_object(line, where := f"Line {number} of {path}")
            if "text" not in record:
                raise ASPError(f'{where} has no "text", only: {first_few(record) or "nothing"}.')
            if not isinstance(text := record["text"] or "", str):
                raise ASPError(f'"text" on line {number} of {path} is not a string.')
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            yield from _stream(io.StringIO(text.encode(errors="replace").decode()))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(_LINE_CHARACTERS):
        if line.lstrip().startswith("[") or line.strip() == "{":
            raise ASPError(f'{path} is not JSON Lines: write one {{"text": ...}} object on each line.')
        if len(line) == _LINE_CHARACTERS and not line.endswith("\n"):
            raise ASPError(f"{path} has a line of over {_LINE_CHARACTERS:,} characters. Save it as .txt.")
        yield line
