"""Which columns of a table hold the text and the label."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

from ..errors import ASPError, first_few, nearest, tell_once
from ..texts import Pairing
from .delimited import is_number, plain
from .records import Table, cell_text

LABELS: tuple[str, ...] = ("label", "labels", "target", "class", "category", "sentiment", "标签")
# As in GLUE's files.
LABELS += ("goldlabel", "isduplicate", "quality", "score")
_QUERIES = ("query", "question", "anchor", "q")
_PASSAGES = ("passage", "document", "positive", "context", "text", "content")
# These are the passage only if no other column could be.
_LIKELY_PASSAGES = ("sentence", "title", "doc", "answer")
_KNOWN_COLUMNS = (
    *((name + a, name + b) for name in ("sentence", "text", "question") for a, b in ("12", "ab")),
    ("premise", "hypothesis"),
    ("text", "textpair"),
    ("#1string", "#2string"),
)
_ID_HEADING = re.compile(r"|(.*[\s_-]|[a-z]|gu|uu)?id|idx|index|unnamed: ?\d+|序号|编号", re.IGNORECASE)
# One or two words with a digit each, such as a date and a time.
_ID = re.compile(r"((?=[!-~]*[0-9])[!-~]+( |$)){1,2}")
# Two words, or a few characters of a script that has no spaces.
_PHRASE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
# Two words may be a name, so this asks for three.
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
# A column with no more values than this is a category, even if they are phrases.
_MOST_CATEGORIES = 5


def find_label_column(table: Table, headings: Sequence[str] = ()) -> str | None:
    """Return the column with a label's heading. Without a header, it is the one whose values repeat."""
    if table.has_headings:
        names = (*headings, *LABELS)
        return next((column for name in names for column in table.columns() if plain(column) == name), None)
    if _is_cola(table):
        return "2"
    cells = {column: found for column, found in _first_cells(table).items() if found and not _is_prose(found)}
    repeating = [column for column, found in cells.items() if 1 < len(set(found)) <= len(found) / 2]
    if len(table.columns()) < 2 or len(repeating) > 1:
        return None
    return min(repeating or list(cells)[::-1], key=lambda column: len(set(cells[column])), default=None)


def find_text_columns(table: Table, label: str | None, pairing: Pairing = Pairing.EITHER) -> list[str]:
    """Return the columns with known headings, or else those that hold neither ids nor numbers.

    `pairing` decides where the table could give one text or a pair.
    """
    if _is_cola(table):
        return ["4"]
    cells = _first_cells(table)
    # A column such as label_text would give the answer away.
    names = {
        plain(column): column for column in cells if column != label and not plain(column).startswith("label")
    }
    others = [column for column in names.values() if not _ID_HEADING.fullmatch(column)]
    others = [column for column in others if len(others) == 1 or _holds_words(cells[column])]
    singles = [] if pairing is Pairing.PAIR and len(others) > 1 else [("text",), ("sentence",)]
    alone = singles[:1] if pairing is Pairing.SINGLE else []
    passages = _PASSAGES + _LIKELY_PASSAGES if len(others) == 2 else _PASSAGES
    queries = [pair for pair in product(_QUERIES, passages) if set(pair) <= set(map(plain, others))]
    for known in (*_KNOWN_COLUMNS, *alone, *queries, *singles):
        if all(name in names for name in known):
            return [names[name] for name in known]
    is_pair = len(others) == 2 and (
        pairing is Pairing.PAIR or all(_is_prose(cells[name], _SENTENCE) for name in others)
    )
    if len(others) == 1 or is_pair:
        return sorted(others, key=lambda column: not any(word in plain(column) for word in _QUERIES[:2]))
    if not any(cells.values()):
        raise ASPError(f"{table.name} has no examples.")
    raise ASPError(f"Which of {listed(table)} in {table.name} is the text? Name it with --text_columns.")


def listed(table: Table) -> str:
    return first_few((repr(column[:30]) for column in table.columns()), 8)


def select(table: Table, texts: Sequence[str], label: str | None = None) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row that is not empty, and its cells in the columns `texts` and `label`."""
    if not 0 < len(texts) < 3:
        raise ASPError(f"text_columns takes one column or a pair, not {len(texts)}.")
    columns = [_column_named(table, name) for name in (*texts, *filter(None, [label]))]
    if table.header or columns != ["text"]:
        # A wrong choice would give no error, so the user has to see it.
        names = [repr(name) if table.has_headings else f"column {name}" for name in columns]
        chosen = " and ".join(names[: len(texts)]) + (f", and the label from {names[-1]}" if label else "")
        tell_once(f"In {table.name}, the text comes from {chosen}. {table.header or ''}".strip())
    for number, record in table.rows():
        if record.keys().isdisjoint(columns):
            raise ASPError(
                f"{table.where(number)} has no {columns[0]!r}, only: {first_few(record) or 'nothing'}."
            )
        if any(isinstance(record.get(column), (list, dict)) for column in columns[: len(texts)]):
            raise ASPError(
                f"{table.where(number)} has a list or an object in place of text. Give one string."
            )
        if any(map(str.strip, cells := [cell_text(record.get(column)) for column in columns])):
            yield number, cells


def _column_named(table: Table, name: str) -> str:
    found = [column for column in table.columns() if plain(column) == plain(name)]
    if len(found) > 1:
        raise ASPError(f"{table.name} has two columns named {name!r}.")
    if not found:
        hint = nearest(name, table.columns()) if table.has_headings else " It has no header: give a number."
        raise ASPError(f"{table.name} has no column {name!r}.{hint}")
    return found[0]


def _is_cola(table: Table) -> bool:
    """GLUE's CoLA has no header. Its columns are a source, the label, the author's own mark, and the text."""
    rows = [] if table.has_headings else [list(row.values()) for row in table.head()]
    return bool(rows) and all(
        len(row) == 4 and row[1] in ("0", "1") and not row[2].strip("*?") for row in rows
    )


def _first_cells(table: Table) -> dict[str, list[str]]:
    head = table.head()
    return {
        name: [cell for row in head if (cell := cell_text(row.get(name)).strip())] for name in table.columns()
    }


def _holds_words(cells: list[str]) -> bool:
    """Return False if nearly all cells are numbers, ids or dates, or are one and the same word."""
    if len(cells) > _MOST_CATEGORIES and len(set(cells)) == 1 and re.fullmatch(r"[!-~]+", cells[0]):
        return False
    words = [cell for cell in cells if not (is_number(cell) or _ID.fullmatch(cell))]
    return len(words) > 0.1 * len(cells)


def _is_prose(cells: list[str], form: re.Pattern[str] = _PHRASE) -> bool:
    is_varied = len(set(cells)) > min(_MOST_CATEGORIES, len(cells) // 2)
    return is_varied and 2 * sum(bool(form.search(cell)) for cell in cells) > len(cells)
