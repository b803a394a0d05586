"""What kind of data a user's file holds."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from ..errors import ASPError, summary
from ..files import DECOMPRESSORS, open_text

_SNIFFED_CHARACTERS = 1 << 20
_SNIFFED_LINES = 50
_TEXT_HEADING = re.compile(r"(text|sentence)_?[1a]?|review|content|premise|query|文本", re.IGNORECASE)
_PARQUET_ROWS = 1024


class Format(Enum):
    TEXT = (".txt", ".md", ".rst", ".text")
    JSON_LINES = (".jsonl", ".json", ".ndjson")
    TABLE = (".csv", ".tsv")
    PARQUET = (".parquet", ".pq")


def data_suffix(path: Path) -> str:
    """Return the suffix in lower case, looking past that of a compressed file."""
    name = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    return name.suffix.lower()


def format_by_name(path: Path) -> Format | None:
    return next((kind for kind in Format if data_suffix(path) in kind.value), None)


def format_of(path: Path, encoding: str | None) -> Format | None:
    """Return a file's format. Data sets often come as `.txt` or with no suffix, so there the lines decide."""
    named = format_by_name(path)
    if named not in (Format.TEXT, None):
        return named
    lines = _first_lines(path, encoding)
    # In a .txt file, one object may be an example in a manual.
    if lines and _is_record(lines[0], must_have_text=named is Format.TEXT and not _all_records(lines)):
        return Format.JSON_LINES
    return Format.TABLE if _has_text_heading(lines) or _is_labelled_text(lines) else named


def has_text(table: Path, encoding: str | None) -> bool:
    """Return whether a table's first lines show that it holds text."""
    lines = _first_lines(table, encoding)
    return _has_text_heading(lines, fewest_columns=1) or _is_labelled_text(lines)


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    with open_text(path, encoding) as file:
        head = file.read(_SNIFFED_CHARACTERS)
    lines = [line for line in head.split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES] if line.strip()]
    is_cut = len(head) == _SNIFFED_CHARACTERS and 1 < len(lines) < _SNIFFED_LINES
    return lines[:-1] if is_cut else lines


def _has_text_heading(lines: list[str], fewest_columns: int = 2) -> bool:
    cells = [cell.strip('"') for cell in re.split(r"[,;\t]", lines[0].strip())] if lines else []
    is_header = len(cells) >= fewest_columns and all(re.fullmatch(r"\w*", cell) for cell in cells)
    return is_header and any(map(_TEXT_HEADING.fullmatch, cells))


def _all_records(lines: list[str]) -> bool:
    return len(lines) > 1 and all(_is_record(line, must_have_text=False) for line in lines)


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
    return any(len(set(cells)) < len(cells) and all(map(_may_be_label, cells)) for cells in ends)


def _may_be_label(cell: str) -> bool:
    """A word with a colon is the speaker in a transcript."""
    return len(cell.split()) <= 2 and not cell.endswith((":", "："))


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
