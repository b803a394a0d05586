"""The one reader of labelled data.

`LabelledTable` streams the rows of a table, with their labels as a model knows them. The commands score those
rows. `LabelledData` holds two such tables in memory with their labels as ids, for a script to train on.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ASPError, explaining, first_few, parse_choice, tell_once
from ..files import user_path
from ..storage.digest import digest_of
from ..tasks.labels import (
    MULTI_LABEL,
    REGRESSION,
    SINGLE_LABEL,
    TAG_HEADINGS,
    TAGGING,
    Classes,
    LabelledRow,
    RowError,
    items_in,
    label_key,
    naming_row,
    number_in,
    tags_in,
)
from ..texts import Pairing
from .columns import find_label_column, find_text_columns, listed, select
from .delimited import HEAD_ROWS, first_lines, plain
from .label_checks import check_classes, check_none_missing, check_scores, class_names, find_problem_type
from .records import (
    Format,
    Table,
    conll_table,
    format_of,
    holds_text_column,
    known_headings,
    open_table,
    table_in_memory,
)

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig

_HELD_OUT_SPLITS = ("validation", "validation_matched", "dev", "test")


class LabelledTable:
    """A table, with its columns of text and its column of labels.

    Columns that are not named are found, by `label_headings` and `pairing`. Without `needs_labels`, there may
    be no column of labels, and then each label is empty.
    """

    def __init__(
        self,
        table: Table,
        text_columns: Sequence[str] | None,
        label_column: str | None,
        label_headings: Sequence[str] = (),
        pairing: Pairing = Pairing.EITHER,
        needs_labels: bool = True,
    ) -> None:
        if not table.columns():
            raise ASPError(f"{table.name} has no examples.")
        self.table = table
        self.label_column = label_column or find_label_column(table, label_headings) or ""
        if needs_labels and not self.label_column:
            raise ASPError(
                f"{table.name} has no label column among {listed(table)}. "
                "Give it a header line, or name the column with --label_column."
            )
        self.text_columns = text_columns or find_text_columns(table, self.label_column, pairing)
        self.id_names = table.classes.get(self.label_column, [])
        """If the labels are ids and the data set says what they mean, their names."""

    def __iter__(self) -> Iterator[LabelledRow]:
        """Read the rows from the start, with their labels as the table spells them."""
        count = len(self.text_columns)
        for number, cells in select(self.table, self.text_columns, self.label_column):
            cells = list(map(str.strip, cells))
            yield LabelledRow(tuple(cells[:count]), "".join(cells[count:]), self.table.where(number))

    @cached_property
    def rows(self) -> list[LabelledRow]:
        """All rows, which then stay in memory."""
        rows = list(self)
        if not rows:
            raise ASPError(f"{self.table.name} has no examples.")
        return rows

    @cached_property
    def holds_flags(self) -> bool:
        """Whether a label is a 0 or a 1 for each class. One row cannot tell: `[0, 1]` may list two ids."""
        lists = [items_in(row.label) for row in islice(self, HEAD_ROWS)]
        lengths = set(map(len, lists))
        return (lengths == {2} or max(lengths) > 2) and set(map(label_key, chain(*lists))) <= {0, 1}

    def with_class_names(
        self, rows: Iterable[LabelledRow], classes: Classes, is_multi_label: bool
    ) -> Iterator[LabelledRow]:
        """Yield `rows` of this table, with names in place of flags and of the data set's own ids."""
        names = self._names_by_id(classes)
        for texts, label, place in rows:
            if is_multi_label and self.holds_flags:
                with naming_row(place):
                    label = json.dumps(_flagged(label, classes.names))
            elif names and label.startswith("["):
                label = json.dumps([names.get(item, item) for item in items_in(label)])
            yield LabelledRow(texts, names.get(label, label), place)

    def _names_by_id(self, classes: Classes) -> dict[str, str]:
        """Return the name of each id, or nothing if the model has other names, so that only ids can match."""
        model_ids = [classes.ids_by_key.get(label_key(name)) for name in self.id_names]
        is_reordered = any(model_id not in (None, index) for index, model_id in enumerate(model_ids))
        if is_reordered or None not in model_ids:
            return {str(index): name for index, name in enumerate(self.id_names)}
        if len(self.id_names) <= len(classes.names):
            tell_once(
                f"The labels {first_few(self.id_names)} of {self.table.name} are matched by their ids "
                f"to the model's {first_few(classes.names)}."
            )
        return {}


def _flagged(label: str, names: list[str]) -> list[str]:
    """Return the names for which a list of zeros and ones has a 1."""
    flags = items_in(label)
    if len(flags) != len(names):
        raise RowError(f"has {len(flags)} labels of 0 or 1, and there are {len(names)} classes.")
    return [name for name, flag in zip(names, flags, strict=True) if number_in(flag)]


@dataclass(frozen=True)
class Example:
    """One row of data to train on.

    Args:
        texts: A text or a pair. A tagger's text has one space between its words.
        label: A class's id, a tuple of several, or a score. A tagger's has the id of each word's tag.
    """

    texts: tuple[str, ...]
    label: Any


class LabelledData:
    """The `train` and `validation` examples of a run, its `problem_type`, and the `labels` of its ids."""

    def __init__(self, tables: list[LabelledTable], problem_type: str, classes: Classes) -> None:
        self._tables = tables
        self._classes = classes
        self.problem_type = problem_type
        self.labels = classes.names
        self.text_columns = tables[0].text_columns
        self.train, self.validation = map(self._examples_in, tables)

    def for_head(self, config: PretrainedConfig) -> LabelledData:
        """Return the same rows with the labels and ids of a trained head, or raise if it lacks a label."""
        return LabelledData(self._tables, self.problem_type, Classes.of_config(config))

    def digest(self) -> str:
        """Return a value that changes when a training example does. Checkpoints store it."""
        return digest_of([(example.texts, self._named(example)) for example in self.train])

    def _named(self, example: Example) -> object:
        if self.problem_type == MULTI_LABEL:
            return sorted(self.labels[index] for index in example.label)
        return self.labels[example.label] if self.problem_type == SINGLE_LABEL else example.label

    def _examples_in(self, table: LabelledTable) -> list[Example]:
        examples = []
        for row in table.with_class_names(table.rows, self._classes, self.problem_type == MULTI_LABEL):
            with naming_row(row.place):
                examples.append(Example(row.texts, self._read_label(row)))
        return examples

    def _read_label(self, row: LabelledRow) -> object:
        if self.problem_type == REGRESSION:
            return number_in(row.label)
        if self.problem_type == MULTI_LABEL:
            return tuple(sorted(self._classes.ids_of(row.label)))
        if self.problem_type == TAGGING:
            return tuple(map(self._classes.id_of, tags_in(row.label, row.texts[0])))
        return self._classes.id_of(row.label)


def read_labelled_files(
    train_file: str,
    validation_file: str,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    encoding: str | None = None,
    problem_type: str | None = SINGLE_LABEL,
) -> LabelledData:
    """Read labelled sentences or pairs from two tables.

    Args:
        train_file: The table to learn from. Its labels are the classes.
        validation_file: The table to score on.
        text_columns: One column or a pair, or None to find them.
        label_column: The column of labels, or None to find it.
        encoding: That of the files, or None to detect it.
        problem_type: What a model's config calls this kind of label, or None to find it from the labels.

    Returns:
        The examples of both tables, and the name of each label id.
    """
    named = list(filter(None, [*(text_columns or ()), label_column]))
    train = open_table(user_path(train_file), encoding, named)
    # A short file cannot show that its first row is an example.
    validation = open_table(user_path(validation_file), encoding, named, train.has_headings)
    return _read_sentences(train, validation, text_columns, label_column, problem_type)


def read_labelled_dataset(
    name: str,
    config: str | None,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    problem_type: str | None = SINGLE_LABEL,
) -> LabelledData:
    """Read labelled sentences or pairs from a data set, which needs a train split and a held-out one.

    Args:
        name: A name or a folder for `datasets.load_dataset`.
        config: Its subset, such as `sst2`.
        text_columns: One column or a pair, or None to find them.
        label_column: The column of labels, or None to find it.
        problem_type: What a model's config calls this kind of label, or None to find it from the labels.

    Returns:
        The examples of both splits, and the name of each label id.
    """
    import datasets

    with explaining(f"Cannot load the data set {name!r}"):
        splits = datasets.load_dataset(name, config)
    held_out = [split for split in _HELD_OUT_SPLITS if split in splits]
    if "train" not in splits or not held_out:
        raise ASPError(f"{name} needs a train split and a held-out one, and has {first_few(splits)}.")
    train, validation = (
        table_in_memory(splits[split], f"the {split} split of {name}") for split in ("train", held_out[0])
    )
    return _read_sentences(train, validation, text_columns, label_column, problem_type)


def read_tagged_files(train_file: str, validation_file: str, encoding: str | None = None) -> LabelledData:
    """Read tagged words from two CoNLL files, or from tables with `tokens` and `ner_tags` or `tags`.

    Args:
        train_file: The file to learn from.
        validation_file: The file to score on.
        encoding: That of the files, or None to detect it.

    Returns:
        The sentences of both files, and each tag that occurs in either.
    """
    tables = []
    tags = set()
    for file in (train_file, validation_file):
        table = LabelledTable(_open_tagged(user_path(file), encoding), None, None, TAG_HEADINGS)
        tables.append(table)
        for texts, label, place in table.rows:
            with naming_row(place):
                tags.update(tags_in(label, texts[0]))
    return LabelledData(tables, TAGGING, Classes(tables[0].id_names or sorted(tags)))


def _open_tagged(path: Path, encoding: str | None) -> Table:
    """Open a table, or else a CoNLL file. Tags such as parts of speech do not show that format themselves."""
    has_records = format_of(path, encoding) in (Format.JSON_LINES, Format.PARQUET)
    if has_records or holds_text_column(first_lines(path, encoding)[:1], fewest_columns=2):
        return open_table(path, encoding)
    return conll_table(path, encoding)


def read_unlabelled(
    file: str, text_columns: Sequence[str] | None, train_columns: Sequence[str], encoding: str | None
) -> list[tuple[str, ...]]:
    """Return the texts of every row, even of an empty one, so that each prediction keeps its row's place.

    Without `text_columns`, they come from `train_columns` if the table has those.
    """
    columns = text_columns or train_columns
    table = open_table(user_path(file), encoding, columns)
    headings = table.columns() if table.has_headings else []
    if table.header and len(headings) == 1 and not known_headings(columns).fullmatch(plain(headings[0])):
        raise ASPError(
            f"{file} starts with {headings[0][:30]!r}, which may be a header or a text. "
            "If it is a header, give it as --text_columns. If not, put the line `text` above it."
        )
    has_train_columns = train_columns and set(train_columns) <= set(headings)
    if not (text_columns or has_train_columns):
        pairing = Pairing.PAIR if len(train_columns) > 1 else Pairing.EITHER
        columns = find_text_columns(table, find_label_column(table), pairing)
    if train_columns and len(columns) != len(train_columns):
        raise ASPError(f"The model reads {len(train_columns)} texts a row, and {file} has {len(columns)}.")
    if table.header:
        table = replace(table, rows=partial(table.header.records, skip_nothing=True))
    return [tuple(cells) for _, cells in select(table, columns, keep_empty=True)]


def _read_sentences(
    train_table: Table,
    validation_table: Table,
    text_columns: Sequence[str] | None,
    label_column: str | None,
    problem_type: str | None,
) -> LabelledData:
    train = LabelledTable(train_table, text_columns, label_column)
    validation = LabelledTable(validation_table, train.text_columns, train.label_column)
    problem_type = problem_type or find_problem_type(train.rows, plain(train.label_column))
    problem_type = parse_choice((SINGLE_LABEL, MULTI_LABEL, REGRESSION), "problem_type", problem_type)
    check_none_missing(train.rows + validation.rows, may_be_empty=problem_type == MULTI_LABEL)
    if problem_type == MULTI_LABEL and not train.holds_flags:
        # A short file may have only lists such as [0, 1].
        validation.holds_flags = False
    return LabelledData([train, validation], problem_type, Classes(_labels_of_new_head(train, problem_type)))


def _labels_of_new_head(train: LabelledTable, problem_type: str) -> list[str]:
    if problem_type == REGRESSION:
        check_scores(train.rows)
        return ["score"]
    if train.id_names:
        return train.id_names
    labels = [row.label for row in train.rows]
    if problem_type == SINGLE_LABEL:
        check_classes(train.rows)
        return class_names(labels, train.table.name)
    if train.holds_flags:
        return list(map(str, range(len(items_in(labels[0])))))
    return class_names(chain.from_iterable(map(items_in, labels)), train.table.name)
