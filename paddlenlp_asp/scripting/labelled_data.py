"""Labelled sentences or pairs, from files or a `datasets` name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..data.columns import LABELS, find_label_column, find_text_columns, listed, select
from ..data.delimited import Rows, plain
from ..data.records import Table, open_table, table_in_memory
from ..errors import ASPError, first_few
from ..files import user_path
from ..storage.digest import digest_of
from ..tasks.labels import label_key
from .label_checks import check_labels

_HELD_OUT_SPLITS = ("validation", "validation_matched", "dev", "test")
# What spreadsheets, databases, R and pandas write for a missing value.
_MISSING = re.compile(r"|-|\?|\\N|NA|(?i:#?n/a( n/a)?|#na|<na>|-?nan|null|#[a-z/0]+[!?])")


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
    headings = {plain(label_column)} if label_column and not label_column.isdecimal() else LABELS
    train = open_table(user_path(train_file), encoding, lambda cell: plain(cell) in headings)
    known = headings if train.has_headings else ()
    validation = open_table(user_path(validation_file), encoding, lambda cell: plain(cell) in known)
    if train.header and validation.header and not train.has_headings:
        # A short file cannot show that its first row is an example.
        header = replace(validation.header, columns=train.header.columns, is_present=False)
        validation = replace(validation, rows=header.records, header=header)
    return _labelled(train, validation, text_columns, label_column)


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
        table_in_memory(splits[split], f"the {split} split of {name}") for split in ("train", held_out)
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
    text_columns = text_columns or find_text_columns(train, label_column)
    train_rows, validation_rows = (_rows(table, text_columns, label_column) for table in (train, validation))
    check_labels(train_rows, train)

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
                f"{validation.where(line)} has the label {cells[-1][:80]!r}, which the training data "
                f"lacks. It has {first_few((name[:30] for name in names), 10)}."
            )
    examples = (
        [Example(tuple(cells[:-1]), ids[label_key(cells[-1])]) for _, cells in rows]
        for rows in (train_rows, validation_rows)
    )
    return LabelledData(names, *examples)


def _rows(table: Table, text_columns: Sequence[str], label_column: str) -> Rows:
    rows = [(line, list(map(str.strip, cells))) for line, cells in select(table, text_columns, label_column)]
    if not rows:
        raise ASPError(f"{table.name} has no examples.")
    for line, cells in rows:
        if _MISSING.fullmatch(cells[-1]):
            spelled = f" It has {cells[-1]!r}: if that is a class, give it another name." if cells[-1] else ""
            raise ASPError(f"{table.where(line)} has no label.{spelled}")
    return rows
