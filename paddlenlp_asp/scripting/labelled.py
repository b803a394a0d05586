"""Labelled sentences or pairs, from files or a `datasets` name."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ASPError, first_few, nearest
from ..files import user_path
from .table_file import Table, read_table, table_of_records

_LABEL_COLUMNS = ("label", "labels", "target", "class", "category", "sentiment", "标签")
_TEXT_COLUMNS = (
    *[(f"{name}1", f"{name}2") for name in ("sentence", "text", "question")],
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "textpair"),
    ("text",),
    ("sentence",),
)
_HELD_OUT_SPLITS = ("validation", "validation_matched", "dev", "test")
_ROW_NUMBER_COLUMNS = ("", "id", "idx", "index", "unnamed:0")
_HEADINGS = {*_LABEL_COLUMNS, *(name for names in _TEXT_COLUMNS for name in names)}
# What spreadsheets and pandas write in place of a number.
_NO_NUMBER = re.compile(r"-|n/?a|nan|null|none|-?inf(inity)?|#.+")


@dataclass(frozen=True)
class Example:
    texts: tuple[str, ...]
    label: int


@dataclass(frozen=True)
class LabelledData:
    labels: list[str]
    """The name of each label id."""
    train: list[Example]
    validation: list[Example]


def read_labelled_files(
    train_file: str,
    validation_file: str,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    encoding: str | None = None,
) -> LabelledData:
    """Read the examples of two tables. Columns that are not named are found from the header."""
    headings = {_plain(label_column)} if label_column else _LABEL_COLUMNS
    train, validation = (
        read_table(user_path(name), lambda cell: _plain(cell) in headings, encoding)
        for name in (train_file, validation_file)
    )
    return _labelled(train, validation, text_columns, label_column)


def read_texts(path: Path, encoding: str | None = None) -> list[tuple[str, ...]]:
    """Return the sentences or pairs of a table, which need not have labels."""
    table = read_table(path, lambda cell: _plain(cell) in _HEADINGS, encoding)
    label = next((column for column in table.columns if _plain(column) in _LABEL_COLUMNS), "")
    columns = _guess_text_columns(table, label, "Give that column the heading `text`.")
    return [tuple(cells) for _, cells in _select(table, columns)]


def read_labelled_dataset(
    name: str, config: str | None, text_columns: Sequence[str] | None, label_column: str | None
) -> LabelledData:
    """Read the examples of a `datasets.load_dataset` name, which needs a train and a held-out split."""
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # it raises a dozen unrelated types
        raise ASPError(f"Cannot load the data set {name!r}: {str(error).strip().splitlines()[0]}") from None
    held_out = next((split for split in _HELD_OUT_SPLITS if split in splits), None)
    if "train" not in splits or not held_out:
        raise ASPError(f"{name} needs a train split and a held-out one, and has {first_few(splits)}.")
    train, validation = (
        table_of_records(f"the {split} split of {name}", list(enumerate(splits[split], 1)))
        for split in ("train", held_out)
    )
    return _labelled(train, validation, text_columns, label_column)


def _labelled(
    train: Table, validation: Table, text_columns: Sequence[str] | None, label_column: str | None
) -> LabelledData:
    label_column = label_column or _guess_label_column(train)
    text_columns = text_columns or _guess_text_columns(train, label_column, "Name it with --text_columns.")
    if len(text_columns) > 2:
        raise ASPError(f"text_columns takes one column or a pair, not {len(text_columns)}.")
    columns = [*text_columns, label_column]
    train_rows, validation_rows = _select(train, columns), _select(validation, columns)
    for table, rows in ((train, train_rows), (validation, validation_rows)):
        if unlabelled := [line for line, cells in rows if not cells[-1]]:
            raise ASPError(f"Line {unlabelled[0]} of {table.name} has no label.")

    _check_labels(train_rows, train.name)

    # The first spelling names a label, and numbers sort by value so that 0 and 1 keep their ids.
    spellings = {_label_key(cells[-1]): cells[-1] for _, cells in reversed(train_rows)}
    keys = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    if len(keys) < 2:
        raise ASPError(f"{train.name} has only the label {spellings[keys[0]]!r}; training needs two or more.")
    ids = {key: index for index, key in enumerate(keys)}
    names = [spellings[key] if isinstance(key, str) else f"{key:.15g}" for key in keys]
    for line, cells in validation_rows:
        if _label_key(cells[-1]) not in ids:
            raise ASPError(
                f"Line {line} of {validation.name} has the label {cells[-1][:80]!r}, which the training data "
                f"lacks. It has {first_few((name[:30] for name in names), 10)}."
            )
    examples = (
        [Example(tuple(cells[:-1]), ids[_label_key(cells[-1])]) for _, cells in rows]
        for rows in (train_rows, validation_rows)
    )
    return LabelledData(names, *examples)


def _check_labels(rows: list[tuple[int, list[str]]], name: str) -> None:
    """Reject what would silently become a class: a missing number, or a row of totals."""
    keys = [_label_key(cells[-1]) for _, cells in rows]
    with_text = {key for key, (_, cells) in zip(keys, rows, strict=True) if any(cells[:-1])}
    words = {key for key in keys if isinstance(key, str)}
    missing = words if len(set(keys) - words) > 1 and all(map(_NO_NUMBER.fullmatch, words)) else set()
    for key, (line, cells) in zip(keys, rows, strict=True):
        if key in missing:
            raise ASPError(
                f"Line {line} of {name} has the label {cells[-1]!r} among labels that are numbers."
            )
        if key not in with_text:
            raise ASPError(f"Line {line} of {name} has no text, nor has any with the label {cells[-1]!r}.")


def _label_key(text: str) -> float | str:
    """Return a key by which `1` and `1.0` are one label, and so are `Positive ` and `positive`."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    return number if math.isfinite(number) else " ".join(text.casefold().split())


def _plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


def _listed(table: Table) -> str:
    return first_few((repr(column[:30]) for column in table.columns), 8)


def _guess_label_column(table: Table) -> str:
    columns = {_plain(column): column for column in table.columns}
    for name in _LABEL_COLUMNS:
        if name in columns:
            return columns[name]
    raise ASPError(
        f"{table.name} has no label column among {_listed(table)}. "
        "Give it a header line, or name the column with --label_column."
    )


def _guess_text_columns(table: Table, label_column: str, remedy: str) -> list[str]:
    columns = {_plain(column): column for column in table.columns if _plain(column) != _plain(label_column)}
    for names in _TEXT_COLUMNS:
        if all(name in columns for name in names):
            return [columns[name] for name in names]
    others = [column for name, column in columns.items() if name not in _ROW_NUMBER_COLUMNS]
    if len(others) not in (1, 2):
        raise ASPError(f"Which of {_listed(table)} in {table.name} is the text? {remedy}")
    return others


def _select(table: Table, columns: list[str]) -> list[tuple[int, list[str]]]:
    plain = [_plain(column) for column in table.columns]
    for column in columns:
        if _plain(column) not in plain:
            raise ASPError(f"{table.name} has no column {column!r}.{nearest(column, table.columns)}")
        if plain.count(_plain(column)) > 1:
            raise ASPError(f"{table.name} has two columns named {column!r}.")
    positions = [plain.index(_plain(column)) for column in columns]
    rows = [(line, [cells.get(position, "").strip() for position in positions]) for line, cells in table.rows]
    # Files joined end to end repeat their header.
    header = [plain[position] for position in positions]
    rows = [(line, cells) for line, cells in rows if any(cells) and list(map(_plain, cells)) != header]
    if not rows:
        raise ASPError(f"{table.name} has no examples.")
    return rows
