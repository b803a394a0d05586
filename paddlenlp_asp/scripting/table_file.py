"""The rows of a CSV, TSV, JSON Lines or Parquet file.

The `csv` module parses the cells. The separator is the one that reveals a known heading. `csv.Sniffer`
would be misled by cells of prose: it takes apostrophes for quotes, and commas for the separator.
"""

import csv
import io
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ASPError
from ..files import open_text, parse_json_object
from .formats import Format, format_of, parquet_records

_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 20
_MOST_HEADING_WORDS = 3

_Rows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """Cells are text. Each row comes with its line number, for messages, and may lack any cell."""

    name: str
    columns: list[str]
    rows: list[tuple[int, dict[int, str]]]
    has_header: bool = True
    """Without one, the columns are named by their numbers, from 1."""


@dataclass(frozen=True)
class _Reading:
    """The rows that one separator gives, from the header on."""

    delimiter: str
    rows: _Rows
    has_known_heading: bool
    bad_quote: int
    """The line of the first quote that does not pair up, or 0."""


def read_table(path: Path, is_heading: Callable[[str], bool], encoding: str | None) -> Table:
    """Read a table. `is_heading` recognises a cell of the header, so that titles above it are skipped."""
    kind = format_of(path, encoding)
    if kind is Format.PARQUET:
        return table_of_records(str(path), list(enumerate(parquet_records(path), 1)))
    with open_text(path, encoding) as file:
        text = file.read()
    if not text.strip():
        raise ASPError(f"{path} is empty.")
    if kind is Format.JSON_LINES:
        return table_of_records(str(path), _json_records(text, path))
    return _delimited(text, path, is_heading)


def table_of_records(name: str, records: list[tuple[int, dict[str, Any]]]) -> Table:
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    positions = {column: position for position, column in enumerate(columns)}
    rows = [(n, {positions[key]: _cell(value) for key, value in record.items()}) for n, record in records]
    return Table(name, columns, rows)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return "" if value is None else json.dumps(value, default=str)


def _json_records(text: str, path: Path) -> list[tuple[int, dict[str, Any]]]:
    if text.lstrip().startswith("["):
        records = parse_json_object(f'{{"rows": {text}}}', str(path))["rows"]
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise ASPError(f"{path} must list one JSON object for each example.")
        return list(enumerate(records, 1))
    lines = enumerate(text.split("\n"), 1)
    return [(n, parse_json_object(line, f"Line {n} of {path}")) for n, line in lines if line.strip()]


def _delimited(text: str, path: Path, is_heading: Callable[[str], bool]) -> Table:
    first, _, rest = text.partition("\n")
    # Excel lets a first line such as `sep=;` name the separator.
    hinted = len(first) == 5 and first.lower().startswith("sep=") and first[4] not in '" '
    delimiters, text = ((first[4],), "\n" + rest) if hinted else (_DELIMITERS, text)
    readings = (_reading(text, delimiter, is_heading) for delimiter in delimiters)
    best = max(readings, key=lambda reading: (reading.has_known_heading, _regularity(reading.rows)))
    rows = best.rows if best.has_known_heading else _one_column(text, best.rows, is_heading) or best.rows
    if not rows:
        raise ASPError(f"{path} is empty.")
    if best.bad_quote and rows is best.rows:
        raise ASPError(
            f"Line {best.bad_quote} of {path} has a quote that does not pair up. "
            "Inside quoted text, write each quote twice."
        )
    # Spreadsheets end each row with the separators of their empty columns.
    width = max((at + 1 for _, cells in rows for at, cell in enumerate(cells) if cell.strip()), default=1)
    (_, columns), *body = rows = [(line, cells[:width]) for line, cells in rows]
    is_named = best.has_known_heading or (len(columns) == 1 and is_heading(columns[0]))
    if not (has_header := is_named or not _starts_with_data(rows, best.delimiter)):
        columns, body = [str(number + 1) for number in range(len(columns))], rows
    for line, cells in body:
        if _filled(cells[len(columns) :]):
            raise ASPError(
                f"Line {line} of {path} has {len(cells)} cells, but the first row has {len(columns)}. "
                "Put quotes around text that holds the separator."
            )
    return Table(str(path), columns, [(line, dict(enumerate(cells))) for line, cells in body], has_header)


def is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False


def _starts_with_data(rows: _Rows, delimiter: str) -> bool:
    """Return whether the first row, which has no known heading, is an example and not a header."""
    (_, first), *body = rows
    if len(first) == 1:
        return _is_sentence(first[0])
    # pandas numbers the columns that have no names.
    if all(map(is_number, filter(None, first))):
        return False
    others = [cells for _, cells in body if cells != first and len(cells) == len(first)]
    for at in (0, -1):
        if first[at].strip() and any(cells[at].strip() == first[at].strip() for cells in others):
            return True
    return delimiter == "\t" and (
        is_number(first[0]) or is_number(first[-1]) or any(map(_is_sentence, first))
    )


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > _MOST_HEADING_WORDS or cell.rstrip().endswith(tuple(".!?。！？"))


def _is_header(cells: list[str], rows: _Rows, is_heading: Callable[[str], bool]) -> bool:
    """A word such as `target` may also be a label, which then recurs beside other texts."""
    named = [at for at, cell in enumerate(cells) if is_heading(cell.strip('"'))]
    if len(named) != 1 or not any(map(_is_sentence, cells)):
        return bool(named)
    others = (other for _, other in rows if other != cells and len(other) == len(cells))
    return all(other[named[0]] != cells[named[0]] for other in others)


def _reading(text: str, delimiter: str, is_heading: Callable[[str], bool]) -> _Reading:
    rows, bad_quote = _quoted(text, delimiter)
    # Tab-separated files such as GLUE's quote nothing, and a stray pair of quotes would join their rows.
    if bad_quote or delimiter == "\t":
        plain = [
            (n, cells)
            for n, line in enumerate(text.split("\n"), 1)
            if _filled(cells := line.split(delimiter))
        ]
        if bad_quote or (len(plain) > len(rows) and _regularity(plain) == 1):
            rows = plain
    wide = [at for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if _filled(cells) > 1]
    named = [at for at in wide if _is_header(rows[at][1], rows, is_heading)]
    # Without a known heading, rows of one cell are the title.
    return _Reading(
        delimiter, rows[(named or wide or [0])[0] :], bool(named), 0 if delimiter == "\t" else bad_quote
    )


def _one_column(text: str, split: _Rows, is_heading: Callable[[str], bool]) -> _Rows:
    """Read the file as one column of text, or return no rows if `split` is the likelier reading."""
    rows, bad_quote = _quoted(text, _NO_DELIMITER)
    if bad_quote:
        rows = [(n, [line]) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
        if is_heading(cells[0]):
            return rows[at:]
    is_split = rows and any(delimiter in rows[0][1][0] for delimiter in _DELIMITERS)
    return [] if is_split or (_regularity(split) > 0.5 and 2 * len(split) > len(rows)) else rows


def _quoted(text: str, delimiter: str) -> tuple[_Rows, int]:
    """Return the rows that are not empty, and the line of the first quote that does not pair up, or 0."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if _filled(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return rows, line
    return rows, 0


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(rows: _Rows) -> float:
    """Return the fraction of rows that have as many cells as the header, or 0 if it has only one."""
    width = len(rows[0][1]) if rows else 0
    return sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0
