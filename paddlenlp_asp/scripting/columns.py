"""Which columns of a table hold the text and the label."""

import re
from collections import Counter

from ..errors import ASPError, first_few, nearest
from .table_file import Table, is_number

LABEL_COLUMNS = ("label", "labels", "target", "class", "category", "sentiment", "标签")
_TEXT_COLUMNS = (
    *[(f"{name}1", f"{name}2") for name in ("sentence", "text", "question")],
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("query", "title"),
    ("text", "textpair"),
    ("text",),
    ("sentence",),
)
HEADINGS = {*LABEL_COLUMNS, *(name for names in _TEXT_COLUMNS for name in names), "文本"}
_ID_HEADING = re.compile(r"|(.*[\s_-]|[a-z]|gu|uu)?id|idx|index|unnamed: ?\d+|序号|编号", re.IGNORECASE)
_ID = re.compile(r"[!-~]*[0-9][!-~]*")
# Two words, or a few characters of a script that has no spaces.
_PROSE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
# Two words may be a name.
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{4}")
# A column with no more values than this is a category, even if they are phrases.
_MOST_CATEGORIES = 5

Rows = list[tuple[int, list[str]]]


def plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


def find_label_column(table: Table) -> str | None:
    """Return the column with a label's heading. Without a header, it is the one whose values repeat."""
    if not table.has_header:
        cells = {column: _cells(table, column) for column in table.columns if not _is_prose(table, column)}
        variety = {column: len(set(found)) for column, found in cells.items() if found}
        repeating = [column for column, count in variety.items() if 1 < count <= len(cells[column]) / 2]
        if len(table.columns) < 2 or len(repeating) > 1:
            return None
        return min(repeating or list(variety)[::-1], key=variety.__getitem__, default=None)
    columns = {plain(column): column for column in table.columns}
    return next((columns[name] for name in LABEL_COLUMNS if name in columns), None)


def find_text_columns(table: Table, label_column: str | None, remedy: str) -> list[str]:
    """Return the columns with a known heading, or else those that are neither ids nor numbers."""
    columns = {plain(column): column for column in table.columns}
    if label_column is not None:
        columns.pop(plain(label_column), None)
    for names in _TEXT_COLUMNS:
        if all(name in columns for name in names):
            return [columns[name] for name in names]
    # A column such as label_text would give the answer away.
    others = [column for name, column in columns.items() if not name.startswith("label")]
    others = [column for column in others if not _ID_HEADING.fullmatch(column.strip())]
    if len(others) > 1:
        others = [column for column in others if not _holds_no_text(table, column)]
    if len(others) == 1 or (
        len(others) == 2 and all(_is_prose(table, column, _SENTENCE) for column in others)
    ):
        return others
    raise ASPError(f"Which of {listed(table)} in {table.name} is the text? {remedy}")


def listed(table: Table) -> str:
    return first_few((repr(column[:30]) for column in table.columns), 8)


def select(table: Table, columns: list[str]) -> Rows:
    """Return each row's line number and its cells in `columns`."""
    names = [plain(column) for column in table.columns]
    for column in columns:
        if plain(column) not in names:
            hint = nearest(column, table.columns) if table.has_header else " It has no header: give a number."
            raise ASPError(f"{table.name} has no column {column!r}.{hint}")
        if names.count(plain(column)) > 1:
            raise ASPError(f"{table.name} has two columns named {column!r}.")
    positions = [names.index(plain(column)) for column in columns]
    rows = [(line, [cells.get(position, "").strip() for position in positions]) for line, cells in table.rows]
    # Files joined end to end repeat their header.
    header = [names[position] for position in positions] if table.has_header else None
    rows = [(line, cells) for line, cells in rows if any(cells) and list(map(plain, cells)) != header]
    if not rows:
        raise ASPError(f"{table.name} has no examples.")
    return rows


def _cells(table: Table, column: str) -> list[str]:
    position = table.columns.index(column)
    return [cell for _, cells in table.rows if (cell := cells.get(position, "").strip()) and cell != column]


def _holds_no_text(table: Table, column: str) -> bool:
    """Return whether nearly all cells are numbers, ids or dates."""
    cells = _cells(table, column)
    coded = Counter(is_number(cell) or all(map(_ID.fullmatch, cell.split())) for cell in cells)
    return coded[False] <= 0.1 * len(cells)


def _is_prose(table: Table, column: str, form: re.Pattern[str] = _PROSE) -> bool:
    cells = _cells(table, column)
    is_varied = len(set(cells)) > min(_MOST_CATEGORIES, len(cells) // 2)
    return is_varied and 2 * sum(bool(form.search(cell)) for cell in cells) > len(cells)
