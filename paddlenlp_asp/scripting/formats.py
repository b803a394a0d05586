"""What kind of data a user's file holds."""

import json
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from ..errors import ASPError, summary
from ..files import DECOMPRESSORS, open_text

_SNIFFED_CHARACTERS = 1 << 20
_SNIFFED_LINES = 50
_PARQUET_ROWS = 1024


class Format(Enum):
    TEXT = (".txt", ".md", ".rst", ".text")
    JSON_LINES = (".jsonl", ".json", ".ndjson")
    TABLE = (".csv", ".tsv")
    PARQUET = (".parquet", ".pq")


def format_by_name(path: Path) -> Format | None:
    """Return the format that the suffix names, looking past that of a compressed file."""
    name = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    return next((kind for kind in Format if name.suffix.lower() in kind.value), None)


def format_of(path: Path, encoding: str | None) -> Format | None:
    """Return a file's format. Data sets often come as `.txt` or with no suffix, so there the lines decide."""
    named = format_by_name(path)
    if named not in (Format.TEXT, None):
        return named
    with open_text(path, encoding) as file:
        head = file.read(_SNIFFED_CHARACTERS)
    lines = [line for line in head.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES] if line.strip()]
    if lines and _is_record(lines[0], must_have_text=named is Format.TEXT):
        return Format.JSON_LINES
    if len(head) == _SNIFFED_CHARACTERS and len(lines) < _SNIFFED_LINES:
        lines = lines[:-1]
    return Format.TABLE if _is_labelled_text(lines) else named


def _is_record(line: str, must_have_text: bool) -> bool:
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        return isinstance(record, dict) and ("text" in record or not must_have_text)
    # The line may be longer than what was read.
    return line.startswith('{"') and len(line) == _SNIFFED_CHARACTERS


def _is_labelled_text(lines: list[str]) -> bool:
    """Return whether each line is one or two texts and a label between tabs, as in PaddleNLP's data sets."""
    rows = [[cell.strip() for cell in line.split("\t")] for line in lines]
    if {len(row) for row in rows} not in ({2}, {3}) or not all(map(all, rows)):
        return False
    ends = ([row[at] for row in rows] for at in (0, -1))
    return any(
        len(set(cells)) < len(cells) and all(len(cell.split()) == 1 for cell in cells) for cells in ends
    )


def parquet_records(path: Path, only: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows, a few at a time. If the file has the column `only`, no other is read."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [only] if only in file.schema_arrow.names else None
            for batch in file.iter_batches(_PARQUET_ROWS, columns=columns):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ASPError(f"Cannot read {path} as Parquet: {summary(error)}") from None
