"""One streaming reader of records: the rows of CSV, TSV, JSON Lines, Parquet or CoNLL, or a list's items."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ASPError, explaining
from ..files import DECOMPRESSORS, Json, open_text, parse_json_object
from .delimited import HEAD_CHARACTERS, HEAD_ROWS, LONGEST_RECORD, Header, first_lines, plain
from .tagged import holds_tagged_words, read_sentences, with_text

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

Records = Iterator[tuple[int, Json]]
"""Each record, after the number of its line or row."""
LABEL_HEADINGS = "label|labels|target|class|category|sentiment|标签|goldlabel|isduplicate|quality|score"
"""In their `plain` form, and the likeliest first. The last four are GLUE's."""
_TEXT_HEADINGS = "(text|sentence)[1a]?|review|content|premise|query|文本"
_OTHER_HEADINGS = "(text|sentence|question)(pair|[12ab])?|hypothesis|title|passage|document|#[12]string"
_PARQUET_ROWS = 256
_SNIFFED_LINES = 50


class Format(Enum):
    """A kind of file, with its suffixes."""

    TEXT = (".txt", ".md", ".rst", ".text")
    JSON_LINES = (".jsonl", ".json", ".ndjson")
    DELIMITED = (".csv", ".tsv")
    PARQUET = (".parquet", ".pq")
    CONLL = (".conll", ".iob", ".iob2", ".bio")


@dataclass(frozen=True)
class Table:
    """A source of records that can be read many times."""

    name: str
    rows: Callable[[], Records]
    """Reads from the start at each call."""
    unit: str = "Line"
    """What the number of a record counts."""
    header: Header | None = None
    """How a CSV or TSV file was understood. In other formats, each record names its own columns."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """For each column that holds ids and says what they mean, their names."""

    def head(self) -> list[Json]:
        """Return the first records."""
        return [record for _, record in islice(self.rows(), HEAD_ROWS)]

    def columns(self) -> list[str]:
        """Return the names of the columns that the first records have."""
        if self.header:
            return self.header.columns
        return list(dict.fromkeys(chain.from_iterable(self.head())))

    def where(self, number: int) -> str:
        """Return a record's place, to start a message with."""
        return f"{self.unit} {number} of {self.name}"

    @property
    def has_headings(self) -> bool:
        return self.header is None or self.header.is_present


def open_table(
    path: Path, encoding: str | None, columns: Sequence[str] = (), may_have_header: bool = True
) -> Table:
    """Open a file of records. The `columns` that the user has named help to find its header."""
    name = str(path)
    kind = format_of(path, encoding)
    if kind is Format.PARQUET:
        return Table(name, partial(_parquet_records, path), "Row", classes=_parquet_classes(path))
    if kind is Format.CONLL:
        return conll_table(path, encoding)
    if kind is Format.JSON_LINES:
        lines = first_lines(path, encoding)
        if lines and re.match(r"\s*[\[{]", lines[0]) and not _record_in(lines[0]):
            return Table(name, partial(_json_document_records, path, encoding), "Item")
        return Table(name, partial(_json_lines_records, path, encoding))
    header = Header.of(path, encoding, known_headings(columns), may_have_header)
    return Table(name, header.records, header=header)


def conll_table(path: Path, encoding: str | None) -> Table:
    """Open a file of tagged words, whatever its name. A record is a sentence."""
    return Table(str(path), partial(read_sentences, path, encoding))


def known_headings(columns: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern for the `plain` form of the usual headings, and of `columns`."""
    # A number names a column of a table that has no header.
    named = [re.escape(plain(column)) for column in columns if not column.isdecimal()]
    return re.compile("|".join([LABEL_HEADINGS, _TEXT_HEADINGS, _OTHER_HEADINGS, *named]))


def table_in_memory(items: object, name: str = "the given text") -> Table:
    """Take a `datasets.Dataset`, or a list of strings, of pairs or of dicts."""
    # Looping over a DataFrame or a DatasetDict would give its names, and not its rows.
    if isinstance(items, (Mapping, bytes)) or hasattr(items, "itertuples") or not isinstance(items, Iterable):
        kind = type(items).__name__
        raise ASPError(f"Text is a path, a list of strings or of pairs, or a datasets.Dataset, not a {kind}.")
    if isinstance(items, Iterator):
        items = list(items)
    if isinstance(items, (list, tuple)) and items:
        if all(isinstance(item, str) and os.path.isfile(item) for item in items):
            raise ASPError(f"The items of {name} are the names of files. Give their folder, or one of them.")
        if len({isinstance(item, (list, tuple)) and len(item) == 2 for item in items}) > 1:
            raise ASPError(f"Some items of {name} are pairs, and some are not. Give one kind.")
    features = getattr(items, "features", None)
    classes = _class_names(features.to_dict()) if features else {}
    return Table(name, partial(_item_records, items, name), "Item", classes=classes)


def cell_text(value: object) -> str:
    """Return a value as a CSV file would hold it. A missing one is empty."""
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        return value.encode(errors="replace").decode()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value, default=str)


def data_suffix(path: Path) -> str:
    """Return the suffix in lower case, without that of a compressed file."""
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


def format_by_name(path: Path) -> Format | None:
    """Return the format that a file's suffix stands for, if any."""
    return next((kind for kind in Format if data_suffix(path) in kind.value), None)


def format_of(path: Path, encoding: str | None) -> Format | None:
    """Return a file's format. Data sets often come as `.txt` or with no suffix, so there the lines decide."""
    by_name = format_by_name(path)
    if by_name not in (Format.TEXT, None) and data_suffix(path) != ".tsv":
        return by_name
    lines = first_lines(path, encoding)
    if holds_tagged_words(lines):
        return Format.CONLL
    if by_name is Format.DELIMITED or not lines:
        return by_name
    lines = lines[:_SNIFFED_LINES]
    first, *others = map(_record_in, lines)
    if by_name is None and (first or lines[0].strip() == "{"):
        return Format.JSON_LINES
    # In a .txt file, a single object may be an example in a manual.
    if "text" in first or (first and others and all(others)):
        return Format.JSON_LINES
    return Format.DELIMITED if holds_text_column(lines, fewest_columns=2) else by_name


def holds_text_column(lines: list[str], fewest_columns: int) -> bool:
    """Return whether these lines have a heading for text, or are texts and a label between tabs."""
    if not lines:
        return False
    headings = [cell.strip('"') for cell in re.split(r"[,;\t]", lines[0].strip())]
    is_header = len(headings) >= fewest_columns and re.fullmatch(r"\w*", "".join(headings))
    if is_header and any(re.fullmatch(_TEXT_HEADINGS, plain(cell)) for cell in headings):
        return True
    rows = [list(map(str.strip, line.split("\t"))) for line in lines]
    if set(map(len, rows)) not in ({2}, {3}) or not all(map(all, rows)):
        return False
    return _are_labels([row[0] for row in rows]) or _are_labels([row[-1] for row in rows])


def _are_labels(cells: list[str]) -> bool:
    """Return whether cells repeat and are short. A word with a colon is the speaker in a transcript."""
    return len(set(cells)) < len(cells) and all(re.fullmatch(r"(\S+\s+)?\S*[^\s:：]", cell) for cell in cells)


def _record_in(line: str) -> Json:
    """Return the JSON object that a line is, or else an empty one."""
    if line.startswith('{"') and len(line) >= HEAD_CHARACTERS:
        # The line is longer than what was read.
        return {"text": ""}
    try:
        return parse_json_object(line, "")
    except ASPError:
        return {}


def _json_lines_records(path: Path, encoding: str | None) -> Records:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_RECORD), ""), 1):
            if _within_limit(line, path).strip():
                for record in _records_in(parse_json_object(line, f"Line {number} of {path}")):
                    yield number, record


def _json_document_records(path: Path, encoding: str | None) -> Records:
    """Read a JSON list, or objects that span lines, which have to be parsed at once."""
    with open_text(path, encoding) as file:
        text = _within_limit(file.read(LONGEST_RECORD), path)
    items = []
    end = 0
    # `jq` writes one indented object after another.
    while start := re.compile(r"\S").search(text, end):
        with explaining(f"{path} is not valid JSON"):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        items.append(value)
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    return table_in_memory(items, str(path)).rows()


def _within_limit(text: str, path: Path) -> str:
    if len(text) == LONGEST_RECORD:
        raise ASPError(f"{path} has a JSON value of over {LONGEST_RECORD:,} characters, the limit.")
    return text


def _item_records(items: Iterable[object], name: str) -> Records:
    for number, item in enumerate(items, 1):
        texts = item if isinstance(item, (list, tuple)) else [item]
        if isinstance(item, Mapping):
            for record in _records_in({str(key): value for key, value in item.items()}):
                yield number, record
        elif len(texts) < 3 and all(isinstance(text, str) or not cell_text(text) for text in texts):
            yield number, dict(zip(("text", "text_pair"), texts, strict=False))
        else:
            raise ASPError(f"Item {number} of {name} is not a string, a pair of strings or a dict.")


def _records_in(record: Json) -> list[Json]:
    """Return a record for each question of a SQuAD file, which is one object, or else the record itself."""
    with suppress(LookupError, TypeError):
        questions = [
            {"question": asked["question"], "context": paragraph["context"], "answers": asked.get("answers")}
            for article in record["data"]
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
        if questions:
            return questions
    return [with_text(record)]


def _parquet_records(path: Path) -> Records:
    with _open_parquet(path) as file:
        records = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(_PARQUET_ROWS))
        yield from enumerate(map(with_text, records), 1)


def _parquet_classes(path: Path) -> dict[str, list[str]]:
    """Return the names of ids, which `datasets` saves in a file's metadata."""
    with _open_parquet(path) as file, suppress(AttributeError, LookupError, TypeError, ValueError):
        return _class_names(json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"])
    return {}


@contextmanager
def _open_parquet(path: Path) -> Iterator["ParquetFile"]:
    from pyarrow.parquet import ParquetFile

    with explaining(f"Cannot read {path} as Parquet"), ParquetFile(path, buffer_size=1 << 20) as file:
        yield file


def _class_names(features: Json) -> dict[str, list[str]]:
    """Return the names of each column that is a `datasets.ClassLabel`, or a list of those."""
    classes = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if "names" in feature and feature.get("_type") == "ClassLabel":
            classes[column] = feature["names"]
    return classes
