"""Labelled sentences or pairs, from files or a `datasets` name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..data.columns import LABELS, find_label_column, find_text_columns, listed, select
from ..data.delimited import Rows, plain
from ..data.records import Table, open_table, table_in_memory
from ..errors import ASPError, first_few, parse_choice
from ..files import user_path
from ..storage.digest import digest_of
from ..tasks.labels import RowError, items_in, label_key, number_in
from ..texts import Pairing
from .label_checks import TOTAL, check_labels, problem_of
from .problems import MULTI_LABEL, REGRESSION, SINGLE_LABEL

_HELD_OUT_SPLITS = ("validation", "validation_matched", "dev", "test")
# What spreadsheets, databases, R and pandas write for a missing value.
_MISSING = re.compile(r"|-|\?|\\N|NA|(?i:#?n/a( n/a)?|#na|<na>|-?nan|null|#[a-z/0]+[!?])")


@dataclass(frozen=True)
class Example:
    texts: tuple[str, ...]
    label: Any
    """A class's id, a tuple of several, or a score."""


@dataclass(frozen=True)
class LabelledData:
    labels: list[str]
    """The name of each label id."""
    train: list[Example]
    validation: list[Example]
    problem_type: str = SINGLE_LABEL
    text_columns: Sequence[str] = ()

    def digest(self) -> str:
        """Return a value that changes when a training example does."""
        return digest_of([(example.texts, self._relabelled(example, self.labels)) for example in self.train])

    def in_order(self, labels: list[str], new_ids: list[int]) -> "LabelledData":
        """Return the same examples for other `labels`, in which each present id becomes one of `new_ids`."""
        train, validation = (
            [Example(example.texts, self._relabelled(example, new_ids)) for example in part]
            for part in (self.train, self.validation)
        )
        return replace(self, labels=labels, train=train, validation=validation)

    def _relabelled(self, example: Example, new: Sequence[Any]) -> Any:
        if self.problem_type == MULTI_LABEL:
            return tuple(sorted(new[index] for index in example.label))
        return example.label if self.problem_type == REGRESSION else new[example.label]


def read_labelled_files(
    train_file: str,
    validation_file: str,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    encoding: str | None = None,
    problem_type: str | None = SINGLE_LABEL,
) -> LabelledData:
    """Read two tables. Columns that are not named are found, and so is a `problem_type` of None."""
    # A number names a column of a table without a header, and must not be taken for a heading.
    headings = {plain(label_column)} if label_column and not label_column.isdecimal() else LABELS
    train = open_table(user_path(train_file), encoding, lambda cell: plain(cell) in headings)
    known = headings if train.has_headings else ()
    validation = open_table(user_path(validation_file), encoding, lambda cell: plain(cell) in known)
    if train.header and validation.header and not train.has_headings:
        # A short file cannot show that its first row is an example.
        header = replace(validation.header, columns=train.header.columns, is_present=False)
        validation = replace(validation, rows=header.records, header=header)
    return _labelled(train, validation, text_columns, label_column, problem_type)


def read_labelled_dataset(
    name: str,
    config: str | None,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    problem_type: str | None = SINGLE_LABEL,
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
        table_in_memory(splits[split], f"the {split} split of {name}") for split in ("train", held_out)
    )
    return _labelled(train, validation, text_columns, label_column, problem_type)


def read_unlabelled(
    file: str, named: Sequence[str] | None, usual: Sequence[str], encoding: str | None
) -> list[tuple[str, ...]]:
    """Return the texts of every row, from the columns `named`, or else the `usual` ones if it has those."""
    table = open_table(user_path(file), encoding)
    has_usual = usual and table.has_headings and set(usual) <= set(table.columns())
    columns = named or (
        usual
        if has_usual
        else find_text_columns(
            table, find_label_column(table), Pairing.PAIR if len(usual) > 1 else Pairing.EITHER
        )
    )
    if usual and len(columns) != len(usual):
        raise ASPError(f"The model reads {len(usual)} texts a row, and {file} has {len(columns)}.")
    # A row without text gets a prediction too, so that the others keep their places.
    texts = dict(select(table, columns))
    return [tuple(texts.get(number, [""] * len(columns))) for number, _ in table.rows()]


def _labelled(
    train: Table,
    validation: Table,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    problem_type: str | None,
) -> LabelledData:
    if not (label_column := label_column or find_label_column(train)):
        raise ASPError(
            f"{train.name} has no label column among {listed(train)}. "
            "Give it a header line, or name the column with --label_column."
        )
    text_columns = text_columns or find_text_columns(train, label_column)
    parts = [(table, _rows(table, text_columns, label_column)) for table in (train, validation)]
    problem_type = problem_type or problem_of(parts[0][1])
    for table, rows in parts:
        _check_none_missing(table, rows, may_be_empty=problem_type == MULTI_LABEL)
    readers = {SINGLE_LABEL: _classes, MULTI_LABEL: _label_sets, REGRESSION: _scores}
    names, read = readers[parse_choice(readers, "problem_type", problem_type)](*parts[0])

    def example(table: Table, line: int, cells: list[str]) -> Example:
        try:
            return Example(tuple(cells[:-1]), read(cells[-1]))
        except RowError as error:
            raise ASPError(f"{table.where(line)} {error}") from None

    first, second = ([example(table, *row) for row in rows] for table, rows in parts)
    return LabelledData(names, first, second, problem_type, text_columns)


def _scores(table: Table, rows: Rows) -> tuple[list[str], Callable[[str], Any]]:
    for line, cells in rows:
        if not any(cells[:-1]) or TOTAL.fullmatch(cells[0]):
            raise ASPError(
                f"{table.where(line)} has a score but no text, as a row of totals does. Remove it."
            )
    return ["score"], number_in


def _classes(table: Table, rows: Rows) -> tuple[list[str], Callable[[str], Any]]:
    check_labels(rows, table)
    return _numbered(table, [cells[-1] for _, cells in rows])


def _label_sets(table: Table, rows: Rows) -> tuple[list[str], Callable[[str], Any]]:
    """Each row lists its labels, or else all rows have a 0 or a 1 for each class."""
    lists = [items_in(cells[-1]) for _, cells in rows]
    width, keys = len(lists[0]), {label_key(item) for items in lists for item in items}
    if not (keys <= {0, 1} and all(len(items) == width for items in lists)):
        names, id_of = _numbered(table, [item for items in lists for item in items])
        return names, lambda label: tuple(sorted(set(map(id_of, items_in(label)))))

    def read(label: str) -> tuple[int, ...]:
        if len(flags := list(map(number_in, items_in(label)))) != width:
            raise RowError(f"has {len(flags)} labels, and the training data has {width} in each row.")
        return tuple(index for index, flag in enumerate(flags) if flag)

    return list(map(str, range(width))), read


def _numbered(table: Table, labels: list[str]) -> tuple[list[str], Callable[[str], int]]:
    """The first spelling names a label, and numbers sort by value so that 0 and 1 keep their ids."""
    spellings = {label_key(label): label for label in reversed(labels)}
    keys = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    if len(keys) < 2:
        raise ASPError(
            f"{table.name} has only the label {first_few(map(repr, spellings.values()))}; "
            "training needs two or more."
        )
    ids = {key: index for index, key in enumerate(keys)}
    names = [spellings[key] if isinstance(key, str) else f"{key:.15g}" for key in keys]

    def id_of(label: str) -> int:
        if label_key(label) not in ids:
            raise RowError(
                f"has the label {label[:80]!r}, which the training data lacks. "
                f"It has {first_few((name[:30] for name in names), 10)}."
            )
        return ids[label_key(label)]

    return names, id_of


def _rows(table: Table, text_columns: Sequence[str], label_column: str) -> Rows:
    rows = [(line, list(map(str.strip, cells))) for line, cells in select(table, text_columns, label_column)]
    if not rows:
        raise ASPError(f"{table.name} has no examples.")
    return rows


def _check_none_missing(table: Table, rows: Rows, may_be_empty: bool) -> None:
    for line, cells in rows:
        if _MISSING.fullmatch(cells[-1]) and (cells[-1] or not may_be_empty):
            spelled = f" It has {cells[-1]!r}: if that is a class, give it another name." if cells[-1] else ""
            raise ASPError(f"{table.where(line)} has no label.{spelled}")
