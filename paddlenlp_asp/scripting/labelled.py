"""Labelled sentences or pairs, from files or a `datasets` name."""

import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ASPError, first_few, printable
from ..files import user_path
from .columns import HEADINGS, LABEL_COLUMNS, find_label_column, find_text_columns, listed, plain, select
from .digest import digest_of
from .labels import check_labels, label_key
from .table_file import Table, read_table, table_of_records

_HELD_OUT_SPLITS = ("validation", "validation_matched", "dev", "test")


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

    def digest(self) -> str:
        """Return a value that changes when a training example does."""
        return digest_of([(example.texts, self.labels[example.label]) for example in self.train])


def read_labelled_files(
    train_file: str,
    validation_file: str,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    encoding: str | None = None,
) -> LabelledData:
    """Read the examples of two tables. Columns that are not named are found from the header."""
    # A number names a column of a table without a header, and must not be taken for a heading.
    headings = {plain(label_column)} if label_column and not label_column.isdecimal() else LABEL_COLUMNS
    train = read_table(user_path(train_file), lambda cell: plain(cell) in headings, encoding)
    known = headings if train.has_header else ()
    validation = read_table(user_path(validation_file), lambda cell: plain(cell) in known, encoding)
    if validation.has_header and not train.has_header and len(validation.columns) == len(train.columns):
        # A short file cannot show that its first row is an example.
        rows = [(1, dict(enumerate(validation.columns))), *validation.rows]
        validation = Table(validation.name, train.columns, rows, has_header=False)
    return _labelled(train, validation, text_columns, label_column)


def read_texts(path: Path, encoding: str | None = None) -> list[tuple[str, ...]]:
    """Return the sentences or pairs of a table, which need not have labels."""
    table = read_table(path, lambda cell: plain(cell) in HEADINGS, encoding)
    label = find_label_column(table)
    columns = find_text_columns(table, label, "Give that column the heading `text`.")
    _say_columns(table, columns, None)
    return [tuple(cells) for _, cells in select(table, columns)]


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
    if not (label_column := label_column or find_label_column(train)):
        raise ASPError(
            f"{train.name} has no label column among {listed(train)}. "
            "Give it a header line, or name the column with --label_column."
        )
    text_columns = text_columns or find_text_columns(train, label_column, "Name it with --text_columns.")
    if len(text_columns) > 2:
        raise ASPError(f"text_columns takes one column or a pair, not {len(text_columns)}.")
    columns = [*text_columns, label_column]
    train_rows, validation_rows = select(train, columns), select(validation, columns)
    _say_columns(train, text_columns, label_column)
    for table, rows in ((train, train_rows), (validation, validation_rows)):
        if unlabelled := [line for line, cells in rows if not cells[-1]]:
            raise ASPError(f"Line {unlabelled[0]} of {table.name} has no label.")
    check_labels(train_rows, train.name)
    if all(re.fullmatch(r'\[".*"\]', cells[0]) for _, cells in train_rows):
        raise ASPError(f"The texts of {train.name} are lists of words. Join each into one text.")

    # The first spelling names a label, and numbers sort by value so that 0 and 1 keep their ids.
    spellings = {label_key(cells[-1]): cells[-1] for _, cells in reversed(train_rows)}
    keys = sorted(spellings, key=lambda key: (isinstance(key, str), key))
    if len(keys) < 2:
        raise ASPError(f"{train.name} has only the label {spellings[keys[0]]!r}; training needs two or more.")
    ids = {key: index for index, key in enumerate(keys)}
    names = [spellings[key] if isinstance(key, str) else f"{key:.15g}" for key in keys]
    for line, cells in validation_rows:
        if label_key(cells[-1]) not in ids:
            raise ASPError(
                f"Line {line} of {validation.name} has the label {cells[-1][:80]!r}, which the training data "
                f"lacks. It has {first_few((name[:30] for name in names), 10)}."
            )
    examples = (
        [Example(tuple(cells[:-1]), ids[label_key(cells[-1])]) for _, cells in rows]
        for rows in (train_rows, validation_rows)
    )
    return LabelledData(names, *examples)


@functools.cache
def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def _say_columns(table: Table, text_columns: Sequence[str], label_column: str | None) -> None:
    """Print the choice of columns, since a wrong one would train without an error."""
    show = repr if table.has_header else "column {}".format
    label = f", and the label from {show(label_column)}" if label_column else ""
    header = "" if table.has_header else ", which has no header"
    _say(f"In {table.name}{header}, the text comes from {' and '.join(map(show, text_columns))}{label}.")
