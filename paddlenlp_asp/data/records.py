"""One streaming reader of records: the rows of CSV, TSV, JSON Lines, Parquet or CoNLL, or a list's items."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from ..errors import ASPError, summary
from ..files import DECOMPRESSORS, open_text, parse_json_object
from .delimited import HEAD_CHARACTERS, HEAD_ROWS, LONGEST_RECORD, Header, IsHeading, first_lines, is_heading

Record = dict[str, Any]
_PARQUET_ROWS = 256
_TAGGED_WORD = re.compile(r"\S+([ \t]\S+){0,3}[ \t](O|[BIESLU]-\S+)\s*")


class Format(Enum):
    TEXT = (".txt", ".md", ".rst", ".text")
    JSON_LINES = (".jsonl", ".json", ".ndjson")
    DELIMITED = (".csv", ".tsv")
    PARQUET = (".parquet", ".pq")
    CONLL = (".conll", ".iob", ".iob2", ".bio")


@dataclass(frozen=True)
class Table:
    name: str
    rows: Callable[[], Iterator[tuple[int, Record]]]
    """Reads from the start at each call, and gives each record with the number of its line or row."""
    unit: str = "Line"
    header: Header | None = None
    """How a CSV or TSV file was understood. In other formats, each record names its own columns."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """For each column that holds ids and says what they mean, their names."""

    def head(self) -> list[Record]:
        return [record for _, record in islice(self.rows(), HEAD_ROWS)]

    def columns(self) -> list[str]:
        keys = (key for record in self.head() for key in record)
        return self.header.columns if self.header else list(dict.fromkeys(keys))

    def where(self, number: int) -> str:
        return f"{self.unit} {number} of {self.name}"

    @property
    def has_headings(self) -> bool:
        return self.header is None or self.header.is_present


def open_table(path: Path, encoding: str | None, known: IsHeading = is_heading) -> Table:
    """Open a file of records. `known` recognises a heading, so that a title above the header is skipped."""
    kind = format_of(path, encoding)
    if kind is Format.PARQUET:
        return Table(str(path), lambda: enumerate(map(_with_text, _parquet_records(path)), 1), "Row")
    if kind is Format.JSON_LINES:
        return Table(str(path), partial(_json_records, path, encoding))
    if kind is Format.CONLL:
        return Table(str(path), partial(_conll_records, path, encoding))
    header = Header.of(path, encoding, known)
    return Table(str(path), header.records, header=header)


def table_in_memory(items: Any, name: str = "the given text") -> Table:
    """Take a `datasets.Dataset`, or a list of strings, of pairs or of dicts."""
    # Looping over a DataFrame or a DatasetDict would give its names, and not its rows.
    if isinstance(items, (Mapping, bytes)) or hasattr(items, "itertuples") or not isinstance(items, Iterable):
        kind = type(items).__name__
        raise ASPError(f"Text is a path, a list of strings or of pairs, or a datasets.Dataset, not a {kind}.")
    items = list(items) if isinstance(items, Iterator) else items
    if isinstance(items, (list, tuple)) and items:
        if all(isinstance(item, str) and os.path.isfile(item) for item in items):
            raise ASPError(f"The items of {name} are the names of files. Give their folder, or one of them.")
        if len({isinstance(item, (list, tuple)) and len(item) == 2 for item in items}) > 1:
            raise ASPError(f"Some items of {name} are pairs, and some are not. Give one kind.")

    features = {
        name: getattr(kind, "feature", kind)
        for name, kind in (getattr(items, "features", None) or {}).items()
    }
    classes = {name: kind.names for name, kind in features.items() if hasattr(kind, "int2str")}

    def rows() -> Iterator[tuple[int, Record]]:
        for number, item in enumerate(items, 1):
            texts = list(item) if isinstance(item, (list, tuple)) else [item]
            if isinstance(item, Mapping):
                yield number, _with_text({str(key): value for key, value in item.items()})
            elif len(texts) < 3 and all(isinstance(text, str) or not cell_text(text) for text in texts):
                yield number, dict(zip(("text", "text_pair"), texts, strict=False))
            else:
                raise ASPError(f"Item {number} of {name} is not a string, a pair of strings or a dict.")

    return Table(name, rows, "Item", classes=classes)


def cell_text(value: Any) -> str:
    """Return a value as a CSV file would hold it. A missing one is empty."""
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return value.encode(errors="replace").decode()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    return "" if is_missing else json.dumps(value, default=str)


def data_suffix(path: Path) -> str:
    """Return the suffix in lower case, without that of a compressed file."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def format_by_name(path: Path) -> Format | None:
    return next((kind for kind in Format if data_suffix(path) in kind.value), None)


def format_of(path: Path, encoding: str | None) -> Format | None:
    """Return a file's format. Data sets often come as `.txt` or with no suffix, so there the lines decide."""
    if (named := format_by_name(path)) not in (Format.TEXT, None) and data_suffix(path) != ".tsv":
        return named
    lines = first_lines(path, encoding)
    if len(lines) > 1 and all(map(_TAGGED_WORD.fullmatch, lines[:200])):
        return Format.CONLL
    if named is Format.DELIMITED:
        return named
    records = list(map(_record_in, lines[:50]))
    # In a .txt file, a single object may be an example in a manual.
    if records and records[0] and ("text" in records[0] or not named or (len(records) > 1 and all(records))):
        return Format.JSON_LINES
    return Format.DELIMITED if holds_text_column(lines[:50], fewest_columns=2) else named


def holds_text_column(lines: list[str], fewest_columns: int) -> bool:
    """Return whether these lines have a heading for text, or are texts and a label between tabs."""
    cells = [cell.strip('"') for cell in re.split(r"[,;\t]", lines[0].strip())] if lines else []
    if (
        len(cells) >= fewest_columns
        and all(re.fullmatch(r"\w*", cell) for cell in cells)
        and any(
            re.fullmatch(r"(?i)(text|sentence)_?[1a]?|review|content|premise|query|文本", cell)
            for cell in cells
        )
    ):
        return True
    rows = [[cell.strip() for cell in line.split("\t")] for line in lines]
    if {len(row) for row in rows} not in ({2}, {3}) or not all(map(all, rows)):
        return False
    # A label repeats and is short. A word with a colon is the speaker in a transcript.
    ends = [{row[at] for row in rows} for at in (0, -1)]
    return any(
        len(end) < len(rows) and all(re.fullmatch(r"(\S+\s+)?\S*[^\s:：]", c) for c in end) for end in ends
    )


def _record_in(line: str) -> Record:
    with suppress(ValueError, RecursionError):
        return record if isinstance(record := json.loads(line), dict) else {}
    # The line may be longer than what was read.
    return {"text": ""} if line.startswith('{"') and len(line) >= HEAD_CHARACTERS else {}


def _json_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Record]]:
    """Read JSON Lines, or one JSON list of objects, which has to be parsed at once."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_RECORD), ""), 1):
            is_list = re.match(r"\s*\[\s*({|$)", line)
            line += file.read(LONGEST_RECORD - len(line)) if is_list else ""
            if len(line) == LONGEST_RECORD:
                raise ASPError(f"{path} has a JSON value of over {LONGEST_RECORD:,} characters, the limit.")
            if is_list:
                records = parse_json_object(f'{{"": {line}}}', str(path))[""]
                yield from table_in_memory(records, str(path)).rows()
            elif line.strip():
                record = parse_json_object(line, f"Line {number} of {path}")
                yield from ((number, row) for row in _questions_in(record) or [_with_text(record)])


def _with_text(record: Record) -> Record:
    """Give a record that has only a list of words, as a tagger's data does, their text too."""
    words = record.get("tokens") or record.get("words")
    if "text" in record or not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        return record
    return record | {"text": " ".join("".join(word.split()) or "_" for word in words)}


def _questions_in(record: Record) -> list[Record]:
    """Return the rows of a SQuAD file, which is a single object, or nothing for any other record."""
    try:
        return [
            {"question": asked["question"], "context": paragraph["context"], "answers": asked.get("answers")}
            for article in record["data"]
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        return []


def _conll_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Record]]:
    """Read a word from the start of each line and its tag from the end. A blank line ends a sentence."""
    with open_text(path, encoding) as file:
        lines = ((number, line.split()) for number, line in enumerate(file, 1))
        for is_sentence, group in groupby(lines, lambda line: line[1][:1] not in ([], ["-DOCSTART-"])):
            if is_sentence:
                numbers, rows = zip(*group, strict=True)
                text, tags = " ".join(row[0] for row in rows), [row[-1] for row in rows if len(row) > 1]
                yield numbers[0], {"text": text, "tags": tags}


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(_PARQUET_ROWS):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ASPError(f"Cannot read {path} as Parquet: {summary(error)}") from None
