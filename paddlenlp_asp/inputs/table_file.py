"""The rows of a CSV, TSV or JSON Lines file."""

import csv
import io
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ASPError
from ..files import open_text, parse_json_object

_DELIMITERS = ("\t", ",", ";", "|")


@dataclass(frozen=True)
class Table:
    """Cells are text. Each row comes with its line number, for messages."""

    name: str
    columns: list[str]
    rows: list[tuple[int, list[str]]]


def read_table(path: Path) -> Table:
    with open_text(path) as file:
        text = file.read()
    if not text.strip():
        raise ASPError(f"{path} is empty.")
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        return table_of_records(str(path), _json_records(text, path))
    return _delimited(text, path)


def table_of_records(name: str, records: list[tuple[int, dict[str, Any]]]) -> Table:
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(line, [_cell(record.get(column)) for column in columns]) for line, record in records]
    return Table(name, columns, rows)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return "" if value is None else json.dumps(value, default=str)


def _json_records(text: str, path: Path) -> list[tuple[int, dict[str, Any]]]:
    if text.lstrip().startswith("["):
        records = parse_json_object(f'{{"rows": {text}}}', str(path))["rows"]
        if not all(isinstance(record, dict) for record in records):
            raise ASPError(f"{path} must list one JSON object for each example.")
        return list(enumerate(records, 1))
    lines = enumerate(text.split("\n"), 1)
    return [(n, parse_json_object(line, f"Line {n} of {path}")) for n, line in lines if line.strip()]


def _delimited(text: str, path: Path) -> Table:
    first, _, rest = text.partition("\n")
    # Excel's own hint.
    hinted = len(first) == 5 and first.lower().startswith("sep=")
    delimiters, text = ((first[4],), "\n" + rest) if hinted else (_DELIMITERS, text)
    readings = [_rows(text, delimiter) for delimiter in delimiters]
    rows = max(readings, key=_regularity)
    header = next((index for index, (_, cells) in enumerate(rows) if _filled(cells) > 1), None)
    if header is None:
        raise ASPError(f"{path} needs a header and two columns or more, split by commas, semicolons or tabs.")
    # Lines of one cell above the header are a title.
    columns = rows[header][1]
    for line, cells in rows[header + 1 :]:
        if _filled(cells[len(columns) :]):
            raise ASPError(
                f"Line {line} of {path} has {len(cells)} cells, but the header has {len(columns)}. "
                "Put quotes around text that holds the separator."
            )
    padding = [""] * len(columns)
    return Table(
        str(path), columns, [(n, (cells + padding)[: len(columns)]) for n, cells in rows[header + 1 :]]
    )


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Read with quoting, or where the quotes do not pair up, as in GLUE's files, without."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        return _parsed(csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        return _parsed(
            csv.reader(io.StringIO(text.replace("\0", "")), delimiter=delimiter, quoting=csv.QUOTE_NONE)
        )


def _parsed(reader: Any) -> list[tuple[int, list[str]]]:
    return [(reader.line_num, cells) for cells in reader if _filled(cells)]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(rows: list[tuple[int, list[str]]]) -> tuple[bool, float]:
    """The right separator splits the header, and gives every row the same number of cells."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    splits_header = any(_filled(cells) > 1 for _, cells in rows[:5])
    return splits_header, max(widths.values(), default=0) / max(len(rows), 1)
