"""The rows of a CSV, TSV or JSON Lines file."""

import csv
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ASPError
from ..files import open_text, parse_json_object

_DELIMITERS = ("\t", ",", ";", "|")
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 20

_Rows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """Cells are text. Each row comes with its line number, for messages, and may lack any cell."""

    name: str
    columns: list[str]
    rows: list[tuple[int, dict[int, str]]]


@dataclass(frozen=True)
class _Reading:
    """A file as one separator splits it, from the header on."""

    rows: _Rows
    named: bool
    """Whether the header has a known heading."""
    bad_quote: int


def read_table(path: Path, is_heading: Callable[[str], bool], encoding: str | None) -> Table:
    """`is_heading` knows a cell that marks the header, which tells it from a title above."""
    with open_text(path, encoding) as file:
        text = file.read()
    if not text.strip():
        raise ASPError(f"{path} is empty.")
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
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
    # Excel's own hint.
    hinted = len(first) == 5 and first.lower().startswith("sep=") and first[4] not in '" '
    delimiters, text = ((first[4],), "\n" + rest) if hinted else (_DELIMITERS, text)
    readings = (_reading(text, delimiter, is_heading) for delimiter in delimiters)
    best = max(readings, key=lambda one: (one.named, _regularity(one.rows)))
    rows = best.rows if best.named else _one_column(text, best.rows, is_heading) or best.rows
    if not rows:
        raise ASPError(f"{path} is empty.")
    if best.bad_quote and rows is best.rows:
        raise ASPError(
            f"Line {best.bad_quote} of {path} has a quote that does not pair up. "
            "Inside quoted text, write each quote twice."
        )
    (_, columns), *body = rows
    for line, cells in body:
        if _filled(cells[len(columns) :]):
            raise ASPError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {len(columns)}. "
                "Put quotes around text that holds the separator."
            )
    return Table(str(path), columns, [(line, dict(enumerate(cells))) for line, cells in body])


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
    named = [at for at in wide if any(is_heading(cell.strip('"')) for cell in rows[at][1])]
    # Without a known heading, rows of one cell are the title.
    return _Reading(rows[(named or wide or [0])[0] :], bool(named), 0 if delimiter == "\t" else bad_quote)


def _one_column(text: str, split: _Rows, is_heading: Callable[[str], bool]) -> _Rows:
    """Nothing if `split` is the likelier reading. Separators that are not quoted are part of the text."""
    rows, bad_quote = _quoted(text, _NO_DELIMITER)
    if bad_quote:
        rows = [(n, [line]) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
        if is_heading(cells[0]):
            return rows[at:]
    is_split = rows and any(delimiter in rows[0][1][0] for delimiter in _DELIMITERS)
    return [] if is_split or (_regularity(split) > 0.5 and 2 * len(split) > len(rows)) else rows


def _quoted(text: str, delimiter: str) -> tuple[_Rows, int]:
    """The rows, and the line of the first whose quotes do not pair up, or 0."""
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
    """The right separator splits the header, and gives every row as many cells."""
    width = len(rows[0][1]) if rows else 0
    return sum(len(cells) == width for _, cells in rows) / len(rows) if width > 1 else 0
