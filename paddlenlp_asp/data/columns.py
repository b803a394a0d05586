"""Which columns of a table hold the text and the label."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

from ..errors import ASPError, first_few, nearest, tell_once
from ..texts import Pairing
from .delimited import NUMBER, Row, plain
from .records import LABEL_HEADINGS, Table, cell_text

_KNOWN_PAIRS = (
    *((name + a, name + b) for name in ("sentence", "text", "question") for a, b in ("12", "ab")),
    ("premise", "hypothesis"),
    ("text", "textpair"),
    ("#1string", "#2string"),
)
_QUERIES = ("query", "question", "anchor", "q")
_PASSAGES = ("passage", "document", "positive", "context", "text", "content")
# These are the passage only if no other column could be.
_LIKELY_PASSAGES = ("sentence", "title", "doc", "answer")
_ID_HEADING = re.compile(r"(?i)|(.*[\s_-]|[a-z]|gu|uu)?id|idx|index|unnamed: ?\d+|序号|编号")
# One or two words with a digit each, such as a date and a time.
_ID = re.compile(r"((?=[!-~]*[0-9])[!-~]+( |$)){1,2}")
# Two words, or a few characters of a script that has no spaces.
_PHRASE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
# Two words may be a name, so this asks for three.
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
# A column with no more values than this is a category, even if they are phrases.
_MOST_CATEGORIES = 5


def find_label_column(table: Table, headings: Sequence[str] = ()) -> str | None:
    """Return the column with one of `headings` or a usual one. Without a header, its values repeat."""
    if table.has_headings:
        for heading, column in product([*headings, *LABEL_HEADINGS.split("|")], table.columns()):
            if plain(column) == heading:
                return column
        return None
    if _is_cola(table):
        return "2"
    distinct_counts = {}
    repeating = []
    for column, cells in reversed(_first_cells(table).items()):
        if cells and not _is_prose(cells, _PHRASE):
            distinct_counts[column] = len(set(cells))
            if 1 < distinct_counts[column] <= len(cells) / 2:
                repeating.append(column)
    if len(table.columns()) < 2 or len(repeating) > 1:
        return None
    return min(repeating or distinct_counts, key=distinct_counts.__getitem__, default=None)


def find_text_columns(table: Table, label: str | None, pairing: Pairing) -> list[str]:
    """Return the columns with known headings, or else those that hold neither ids nor numbers.

    `pairing` decides where the table could give one text or a pair.
    """
    if _is_cola(table):
        return ["4"]
    cells = _first_cells(table)
    # A column such as label_text would give the answer away.
    columns = {
        plain(column): column for column in cells if column != label and not plain(column).startswith("label")
    }
    candidates = [column for column in columns.values() if not _ID_HEADING.fullmatch(column)]
    if len(candidates) > 1:
        candidates = [column for column in candidates if _holds_words(cells[column])]
    for headings in _known_headings(candidates, pairing):
        if columns.keys() >= set(headings):
            return [columns[heading] for heading in headings]

    are_sentences = all(_is_prose(cells[column], _SENTENCE) for column in candidates)
    if len(candidates) == 1 or (len(candidates) == 2 and (pairing is Pairing.PAIR or are_sentences)):
        # A query comes before its passage.
        return sorted(candidates, key=lambda column: not re.search("query|question", plain(column)))
    if not any(cells.values()):
        raise ASPError(f"{table.name} has no examples.")
    raise ASPError(f"{table.name} has no clear text among {listed(table)}. Name it with --text_columns.")


def _known_headings(candidates: list[str], pairing: Pairing) -> list[tuple[str, ...]]:
    """Return the headings of a text or a pair to look for, the best first."""
    known: list[tuple[str, ...]] = list(_KNOWN_PAIRS)
    if pairing is Pairing.SINGLE:
        known.append(("text",))
    passages: tuple[str, ...] = _PASSAGES
    if len(candidates) == 2:
        passages += _LIKELY_PASSAGES
    known += [pair for pair in product(_QUERIES, passages) if set(pair) <= set(map(plain, candidates))]
    if pairing is not Pairing.PAIR or len(candidates) < 2:
        known += [("text",), ("sentence",)]
    return known


def listed(table: Table) -> str:
    """Return a table's columns, for a message."""
    return first_few((repr(column[:30]) for column in table.columns()), 8)


def select(
    table: Table, texts: Sequence[str], label: str | None = None, keep_empty: bool = False
) -> Iterator[Row]:
    """Yield the number of each row, and its cells in the columns `texts` and then `label`."""
    if not 0 < len(texts) < 3:
        raise ASPError(f"text_columns takes one column or a pair, not {len(texts)}.")
    columns = [_column_named(table, name) for name in texts]
    choice = "the text comes from " + " and ".join(_shown(table, column) for column in columns)
    if label:
        columns.append(_column_named(table, label))
        choice += f", and the label from {_shown(table, columns[-1])}"
    if table.header or columns != ["text"]:
        # A wrong choice would give no error, so the user has to see it.
        tell_once(f"In {table.name}, {choice}. {table.header or ''}".strip())

    for number, record in table.rows():
        if record.keys().isdisjoint(columns):
            raise ASPError(
                f"{table.where(number)} has no {columns[0]!r}, only: {first_few(record) or 'nothing'}."
            )
        values = list(map(record.get, columns))
        if any(isinstance(value, (list, dict)) for value in values[: len(texts)]):
            raise ASPError(
                f"{table.where(number)} has a list or an object in place of text. Give one string."
            )
        cells = list(map(cell_text, values))
        if keep_empty or any(map(str.strip, cells)):
            yield number, cells


def _shown(table: Table, column: str) -> str:
    return repr(column) if table.has_headings else f"column {column}"


def _column_named(table: Table, name: str) -> str:
    matches = [column for column in table.columns() if plain(column) == plain(name)]
    if len(matches) > 1:
        raise ASPError(f"{table.name} has two columns named {name!r}.")
    if not matches:
        hint = nearest(name, table.columns()) if table.has_headings else " It has no header: give a number."
        raise ASPError(f"{table.name} has no column {name!r}.{hint}")
    return matches[0]


def _is_cola(table: Table) -> bool:
    """Return whether this is GLUE's CoLA: a source, the label, the author's own mark, and the text."""
    if table.has_headings or len(table.columns()) != 4:
        return False
    return all(row["2"] in ("0", "1") and not row["3"].strip("*?") for row in table.head())


def _first_cells(table: Table) -> dict[str, list[str]]:
    """Return the cells of each column that are not empty, from the first rows."""
    head = table.head()
    cells = {}
    for column in table.columns():
        texts = [cell_text(row.get(column)).strip() for row in head]
        cells[column] = list(filter(None, texts))
    return cells


def _holds_words(cells: list[str]) -> bool:
    """Return False if nearly all cells are numbers, ids or dates, or are one and the same word."""
    if len(cells) > _MOST_CATEGORIES and len(set(cells)) == 1 and re.fullmatch(r"[!-~]+", cells[0]):
        return False
    words = [cell for cell in cells if not (NUMBER.fullmatch(cell) or _ID.fullmatch(cell))]
    return len(words) > 0.1 * len(cells)


def _is_prose(cells: list[str], form: re.Pattern[str]) -> bool:
    """Return whether the cells differ, and most of them have this form."""
    is_varied = len(set(cells)) > min(_MOST_CATEGORIES, len(cells) // 2)
    return is_varied and 2 * len(list(filter(form.search, cells))) > len(cells)
