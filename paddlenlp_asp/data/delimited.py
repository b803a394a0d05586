"""CSV and TSV files. Their first lines show the separator and the header, and the rest is streamed.

The separator is the one that reveals a known heading. `csv.Sniffer` is misled by cells of prose: it takes
apostrophes for quotes, and commas for the separator.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path

from ..errors import ASPError
from ..files import open_text

HEAD_ROWS = 200
HEAD_CHARACTERS = 1 << 20
LONGEST_RECORD = 100_000_000
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_NO_SEPARATOR = "\x1f"
_NO_HEADINGS = re.compile("(?!)")
_MOST_TITLE_ROWS = 20
# Four words, or a mark that ends a sentence.
_SENTENCE = re.compile(r"\S\s+\S+\s+\S+\s+\S|[.!?。！？]$")

Row = tuple[int, list[str]]
"""A row's line number and its cells."""
Headings = re.Pattern[str]
"""Matches the `plain` form of each heading that is known."""


def plain(heading: str) -> str:
    """Return a heading in lower case, without quotes and the marks between its words."""
    return re.sub(r'[\s_"-]', "", heading).casefold()


def first_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines at the start of a file that are not blank."""
    with open_text(path, encoding) as file:
        head = file.read(HEAD_CHARACTERS)
    if len(head) == HEAD_CHARACTERS:
        # The last line is incomplete.
        head = head.rsplit("\n", 1)[0]
    return list(filter(str.strip, head.split("\n")))[:HEAD_ROWS]


@dataclass(frozen=True)
class _Dialect:
    """How the lines of one file split into cells."""

    path: Path
    encoding: str | None
    separator: str
    has_quotes: bool = True

    def rows(self, keep_empty: bool = False) -> Iterator[Row]:
        """Yield the rows that have text. `keep_empty` adds those such as `,,`, but no blank lines."""
        with open_text(self.path, self.encoding) as file:
            for line, cells in self.split(file, strict=True):
                if any(cells) or (cells and keep_empty):
                    yield line, cells

    def split(self, lines: Iterable[str], strict: bool) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
        quote = '"' if self.has_quotes else None
        reader = csv.reader(
            lines, delimiter=self.separator, quotechar=quote, strict=strict, skipinitialspace=True
        )
        line = 1
        try:
            for cells in reader:
                yield line, list(map(str.strip, cells))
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
    def of(cls, path: Path, encoding: str | None, headings: Headings, may_be_present: bool) -> "Header":
        """Read the start of a file. A row with known `headings` is its header, whatever comes above it."""
        if not may_be_present:
            headings = _NO_HEADINGS
        lines = first_lines(path, encoding)
        # Excel lets a first line such as `sep=;` name the separator.
        hint = re.match(r'(?i)sep=([^" ])\n', "\n".join(lines))
        dialect = _Dialect(path, encoding, hint[1] if hint else _find_separator(path, lines, headings))
        if dialect.separator in ("\t", _NO_SEPARATOR) and not _has_quotes(dialect):
            dialect = replace(dialect, has_quotes=False)
        numbered = list(islice(dialect.rows(), bool(hint), HEAD_ROWS))
        if not numbered:
            raise ASPError(f"{path} is empty.")

        rows = [cells for _, cells in numbered]
        start, is_named = _first_row(rows, headings)
        # Spreadsheets end each row with the separators of their empty columns.
        width = max(index + 1 for cells in rows[start:] for index, cell in enumerate(cells) if cell)
        first, *others = (cells[:width] for cells in rows[start:])
        is_present = is_named or (may_be_present and not _is_example(first, others, path))
        columns = first if is_present else [str(index + 1) for index in range(len(first))]
        title = " ".join(map(" ".join, rows[:start])).strip()
        return cls(dialect, numbered[start][0], columns, is_present, title[:60])

    def records(self, skip_nothing: bool = False) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line number and cells. `skip_nothing` keeps empty rows and repeated headers."""
        width = len(self.columns)
        for line, cells in self.dialect.rows(skip_nothing):
            # Files that were joined end to end repeat their header.
            is_repeat = self.is_present and cells[:width] == self.columns and not skip_nothing
            if line < self.line + self.is_present or is_repeat:
                continue
            if any(cells[width:]):
                raise ASPError(
                    f"Line {line} of {self.dialect.path} has {len(cells)} cells, but the first row has "
                    f"{width}. Put quotes around text that holds the separator."
                )
            yield line, dict(zip_longest(self.columns, cells[:width], fillvalue=""))

    def __str__(self) -> str:
        role = "the header" if self.is_present else "the first row of data"
        if self.title:
            role += f". The title above it is skipped: {self.title!r}"
        return f"Line {self.line} is {role}."


def _find_separator(path: Path, lines: list[str], headings: Headings) -> str:
    """Return the separator that reveals a known heading, or else that gives most rows the same width."""
    trials = {}
    for separator in "\t,;|":
        dialect = _Dialect(path, None, separator, has_quotes=separator != "\t")
        rows = [cells for _, cells in dialect.split(lines, strict=False) if any(cells)]
        start, is_named = _first_row(rows, headings)
        widths = list(map(len, rows[start:]))
        if widths and widths[0] > 1:
            trials[separator] = is_named, widths.count(widths[0]) / len(widths), len(widths)
    if not trials:
        return _NO_SEPARATOR
    best = max(trials, key=lambda separator: trials[separator][:2])
    is_named, regularity, row_count = trials[best]
    if is_named:
        return best

    is_one_column = any(headings.fullmatch(plain(line)) for line in lines[:_MOST_TITLE_ROWS])
    # Outside a CSV file, a mark that a space always follows is punctuation.
    is_punctuation = all(line.count(best) == line.count(f"{best} ") for line in lines)
    is_prose = best != "\t" and (".tsv" in path.suffixes or (is_punctuation and ".csv" not in path.suffixes))
    starts_split = best in lines[0] or 2 * row_count > len(lines)
    if regularity > 0.5 and starts_split and not (is_one_column or is_prose):
        return best
    return _NO_SEPARATOR


def _has_quotes(dialect: _Dialect) -> bool:
    """Return whether quotes enclose cells. GLUE's files quote nothing, so there a quote is text."""
    try:
        row_count = sum(1 for _ in dialect.rows())
    except ASPError:
        return False
    # Two stray quotes may pair up and join rows, which are all of one width without them.
    widths = Counter(len(cells) for _, cells in replace(dialect, has_quotes=False).rows())
    return len(widths) > 1 or 1 in widths or widths.total() == row_count


def _first_row(rows: list[list[str]], headings: Headings) -> tuple[int, bool]:
    """Return the index at which the table starts, below any title, and whether a known heading is there."""
    top = list(enumerate(rows[:_MOST_TITLE_ROWS]))
    wide = [index for index, cells in top if sum(map(bool, cells)) > 1]
    # In a single column, most headings could also be a row of the data.
    narrow = [index for index, cells in top if index == 0 or plain(cells[0]) in ("text", "sentence")]
    for index in wide or narrow:
        row = rows[index]
        known = [column for column, cell in enumerate(row) if headings.fullmatch(plain(cell))]
        # A word such as `target` is a label, and no heading, if other rows have it beside other texts.
        if len(known) > 1 or (known and not _repeats(row, known[0], rows)):
            return index, True
    return min(wide, default=0), False


def _repeats(row: list[str], column: int, rows: list[list[str]]) -> bool:
    """Return whether another row has the same text in this column."""
    others = [cells[column] for cells in rows if cells != row and len(cells) == len(row)]
    return row[column] in filter(None, others)


def _is_example(first: list[str], others: list[list[str]], path: Path) -> bool:
    """Return whether a first row that has no known heading is data, and not a header."""
    if any(map(_SENTENCE.search, first)):
        return True
    if len(first) == 1:
        # Plain text has no header.
        return " " in first[0] or not re.search(r"(?i)\.[ct]sv", path.name)
    # pandas numbers the columns that have no names.
    if first == list(map(str, range(len(first)))) or first[:2] == ["", "0"]:
        return False
    return any(_repeats(first, column, others) or NUMBER.fullmatch(first[column]) for column in (0, -1))
