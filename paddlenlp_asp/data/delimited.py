"""CSV and TSV files. Their first lines show the separator and the header, and the rest is streamed.

The separator is the one that reveals a known heading. `csv.Sniffer` is misled by cells of prose: it takes
apostrophes for quotes, and commas for the separator.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path

from ..errors import ASPError
from ..files import open_text

HEAD_ROWS, HEAD_CHARACTERS = 200, 1 << 20
LONGEST_RECORD = 100_000_000
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS = 20
_HEADING = re.compile(
    r"labels?|target|class|category|sentiment|标签|文本|(text|sentence|question)(pair|[12ab])?"
    r"|premise|hypothesis|query|title|passage|document|#[12]string"
)

Rows = list[tuple[int, list[str]]]
"""Each row's line number and its cells."""
IsHeading = Callable[[str], bool]


def plain(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading).casefold()


def is_heading(cell: str) -> bool:
    return bool(_HEADING.fullmatch(plain(cell)))


def is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell))
    except ValueError:
        return False


def first_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines at the start of a file that are not blank."""
    with open_text(path, encoding) as file:
        lines = (head := file.read(HEAD_CHARACTERS)).split("\n")
    is_cut = len(head) == HEAD_CHARACTERS and len(lines) > 1
    return list(filter(str.strip, lines[:-1] if is_cut else lines))


@dataclass(frozen=True)
class _Dialect:
    path: Path
    encoding: str | None
    delimiter: str
    has_quotes: bool = True

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        with open_text(self.path, self.encoding) as file:
            yield from self.split(file, strict=True)

    def split(self, lines: Iterable[str], strict: bool) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
        quote = '"' if self.has_quotes else None
        reader = csv.reader(
            lines, delimiter=self.delimiter, quotechar=quote, strict=strict, skipinitialspace=True
        )
        line = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error:
            raise ASPError(
                f"Line {line} of {self.path} has a quote that does not pair up. "
                "Inside quoted text, write each quote twice."
            ) from None


@dataclass(frozen=True)
class Header:
    """The first row of a table, and how to read the rows after it."""

    dialect: _Dialect
    line: int
    columns: list[str]
    """Without a header, the columns are named by their numbers, from 1."""
    is_present: bool
    title: str
    """The start of what comes before the first row, which is skipped."""

    @classmethod
    def of(cls, path: Path, encoding: str | None, known: IsHeading) -> "Header":
        lines = first_lines(path, encoding)[:HEAD_ROWS]
        # Excel lets a first line such as `sep=;` name the separator.
        hint = re.fullmatch(r'(?i)sep=([^" ])', lines[0]) if lines else None
        dialect = _Dialect(path, encoding, hint[1] if hint else _find_delimiter(path, lines, known))
        if dialect.delimiter in ("\t", _NO_DELIMITER) and not _has_quotes(dialect):
            dialect = replace(dialect, has_quotes=False)
        if not (rows := list(islice(dialect.rows(), bool(hint), HEAD_ROWS))):
            raise ASPError(f"{path} is empty.")
        start, is_named = _first_row(rows, known)
        # Spreadsheets end each row with the separators of their empty columns.
        width = max(at + 1 for _, cells in rows[start:] for at, cell in enumerate(cells) if cell)
        first, *others = (cells[:width] for _, cells in rows[start:])
        is_present = is_named or not _is_example(first, others)
        columns = first if is_present else [str(number + 1) for number in range(len(first))]
        title = " ".join(cell for _, cells in rows[:start] for cell in cells).strip()
        return cls(dialect, rows[start][0], columns, is_present, title[:60])

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        width = len(self.columns)
        for line, cells in self.dialect.rows():
            # Files that were joined end to end repeat their header.
            if line < self.line or (self.is_present and cells[:width] == self.columns):
                continue
            if any(cells[width:]):
                raise ASPError(
                    f"Line {line} of {self.dialect.path} has {len(cells)} cells, but the first row has "
                    f"{width}. Put quotes around text that holds the separator."
                )
            yield line, dict(zip_longest(self.columns, cells[:width], fillvalue=""))

    def __str__(self) -> str:
        skipped = f" The title above it is skipped: {self.title!r}." if self.title else ""
        return f"Line {self.line} is {'the header' if self.is_present else 'the first row of data'}.{skipped}"


def _find_delimiter(path: Path, lines: list[str], known: IsHeading) -> str:
    def reading(delimiter: str) -> tuple[bool, float, int]:
        """Return whether it shows a known heading, the share of rows as wide as the first, and the rows."""
        rows = list(_Dialect(path, None, delimiter, delimiter != "\t").split(lines, strict=False))
        start, is_named = _first_row(rows, known)
        widths = [len(cells) for _, cells in rows[start:]] or [1]
        regularity = widths.count(widths[0]) / len(widths) if widths[0] > 1 else 0
        return is_named and regularity > 0, regularity, len(widths)

    best = max(_DELIMITERS, key=lambda delimiter: reading(delimiter)[:2])
    is_named, regularity, count = reading(best)
    if is_named or any(known(line.strip('" ')) for line in lines[:_MOST_TITLE_ROWS]):
        return best if is_named else _NO_DELIMITER
    if ".tsv" in path.suffixes and not any("\t" in line for line in lines):
        return _NO_DELIMITER
    starts_split = lines and best in lines[0] and regularity > 0.5
    return best if starts_split or (regularity > 0.5 and 2 * count > len(lines)) else _NO_DELIMITER


def _has_quotes(dialect: _Dialect) -> bool:
    """Files such as GLUE's quote nothing. There a quote is text, even if it pairs up with a later one."""
    try:
        rows = sum(1 for _ in dialect.rows())
    except ASPError:
        return False
    widths = Counter(len(cells) for _, cells in replace(dialect, has_quotes=False).rows())
    return len(widths) > 1 or 1 in widths or widths.total() == rows


def _first_row(rows: Rows, known: IsHeading) -> tuple[int, bool]:
    """Return where the table starts, below any title, and whether that row has a known heading."""
    first = [cells for _, cells in rows[:_MOST_TITLE_ROWS]]
    wide = [at for at, cells in enumerate(first) if sum(map(bool, cells)) > 1]
    # In a single column, most headings could also be a row of the data.
    narrow = [at for at, cells in enumerate(first) if not at or plain(cells[0]) in ("text", "sentence")]
    for at in wide or narrow:
        named = [column for column, cell in enumerate(first[at]) if known(cell.strip('"'))]
        # A word such as `target` is a label, and no heading, if other rows have it beside other texts.
        others = [cells for _, cells in rows if cells != first[at] and len(cells) == len(first[at])]
        if len(named) > 1 or (named and all(cells[named[0]] != first[at][named[0]] for cells in others)):
            return at, True
    return (wide or [0])[0], False


def _is_example(first: list[str], others: list[list[str]]) -> bool:
    """Return whether a first row that has no known heading is data, and not a header."""
    if len(first) == 1:
        return " " in first[0] or _is_sentence(first[0])
    # pandas numbers the columns that have no names.
    if first == [str(number) for number in range(len(first))] or first[:2] == ["", "0"]:
        return False
    rows = [cells for cells in others if cells != first and len(cells) == len(first)]
    repeats = any(first[at] and cells[at] == first[at] for cells in rows for at in (0, -1))
    return repeats or any(map(_is_sentence, first)) or is_number(first[0]) or is_number(first[-1])


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 3 or cell.endswith(tuple(".!?。！？"))
