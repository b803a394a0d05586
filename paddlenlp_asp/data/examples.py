"""The rows or windows of a text on which a model is scored, with their labels if it has any."""

import heapq
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from ..errors import ASPError
from ..scoring.verdict import SCORED_ROWS
from ..tasks.batches import first_tokens
from ..tasks.encoding import encode
from ..tasks.labels import Classes, RowError, label_key
from ..tasks.metrics import EncodedExample
from ..tasks.sample_maker import Sample
from ..texts import Chat, Item, Pairing
from .columns import find_label_column, find_text_columns, listed, select
from .records import Table
from .samples import Samples, spread_rows
from .text import content_of

_Row = tuple[Item, str | None, str]
"""A row, its label, and its place in its file."""


class Examples:
    """With `has_labels`, the labels are read, from `label_column` or else from the column that holds them."""

    def __init__(self, source: Samples, has_labels: bool = False, label_column: str | None = None) -> None:
        self._source, self._task, self._label_column = source, source.task, label_column
        self._reads_labels = has_labels and (source.task.needs_labels or source.task.ranks_by_query)

    def held_out(self) -> list[EncodedExample]:
        """Return examples from the tenth of the text that `prune` and `recover` do not learn from."""
        source = self._source
        if source.has_rows and all(map(source.is_held_out, source.rows())):
            # Then nothing else is left, and they learn from these too.
            return []
        return self.take(SCORED_ROWS, self._task.scored_tokens, held_out=True)

    def take(self, count: int, tokens: float, held_out: bool = False) -> list[EncodedExample]:
        """Return up to `count` examples or `tokens` tokens. A query comes with all its passages."""
        return first_tokens(islice(self._examples(count, held_out), count), tokens)

    def _examples(self, count: int, held_out: bool) -> Iterator[EncodedExample]:
        source = self._source
        if not (source.has_rows or self._reads_labels):
            yield from map(self._of_window, source.split_windows()[1] if held_out else source.windows())
            return
        for item, label, place in self._chosen_rows(count, held_out):
            try:
                yield from self._of_row(item, label)
            except RowError as error:
                raise ASPError(f"{place} {error}") from None

    def _chosen_rows(self, count: int, held_out: bool) -> list[_Row]:
        source = self._source
        rows = self._labelled_rows() if self._reads_labels else ((item, None, "") for item in source.rows())
        if held_out:
            rows = (row for row in rows if source.is_held_out(row[0]))
        if self._task.ranks_by_query:
            return heapq.nsmallest(count, rows, key=lambda row: zlib.crc32(source.key_of(row[0]).encode()))
        return spread_rows(rows, count)

    def _labelled_rows(self) -> Iterator[_Row]:
        """Without a column of labels, which not every task needs, each label is empty."""
        text, task = self._source.text, self._task
        if not text.has_only_records:
            raise ASPError(f"{text.name} is plain text, and has no labels. Give a table, or a CoNLL file.")
        for table in text.tables.values():
            label = self._label_column or find_label_column(table, task.label_headings)
            if task.needs_labels and not label:
                raise ASPError(f"{table.name} has no labels among {listed(table)}. Give --label_column.")
            columns = text.columns or find_text_columns(
                table, label, Pairing.PAIR if task.ranks_by_query else task.pairing
            )
            for number, cells in select(_with_names(table, label, task.classes), columns, label):
                texts = tuple(filter(str.strip, cells[: len(columns)]))
                if texts and self._source.is_in_part(texts):
                    yield texts, cells[-1].strip() if label else "", table.where(number)

    def _of_row(self, item: Item, label: str | None) -> Iterator[EncodedExample]:
        if isinstance(item, Chat) and item.is_pair and self._task.reads_sentences:
            item = tuple(message["content"] for message in item.messages)
        if isinstance(item, tuple):
            rows = [item]
        elif self._task.reads_sentences:
            rows = [
                (piece,) for piece in self._pieces(content_of(item) if isinstance(item, Chat) else item.text)
            ]
        else:
            yield from map(self._of_window, self._source.maker.of_item(item))
            return
        examples = (self._task.example(row, label, self._encode) for row in rows)
        yield from (example for example in examples if example.samples)

    def _of_window(self, sample: Sample) -> EncodedExample:
        text = self._task.tokenizer.decode(sample["input_ids"].tolist(), skip_special_tokens=True)
        if self._task.reads_sentences:
            return self._task.example((text,), None, self._encode)
        return EncodedExample((text,), [sample])

    def _pieces(self, line: str) -> list[str]:
        """Cut a line that is too long for the model into several."""
        tokenizer, room = self._task.tokenizer, max(self._source.maker.length - 2, 1)
        if len(ids := encode(tokenizer, line)) <= room:
            return [line] if ids else []
        return [tokenizer.decode(ids[at : at + room]) for at in range(0, len(ids), room)]

    def _encode(self, texts: tuple[str, ...]) -> list[Sample]:
        return list(self._source.maker.of_item(texts))


def _with_names(table: Table, column: str | None, classes: Classes) -> Table:
    """Replace a data set's own ids by their names, if the model has those. Its order may be another."""
    names = table.classes.get(column or "")
    if not (column and names and all(label_key(name) in classes.ids for name in names)):
        return table

    def named(value: Any) -> Any:
        return (
            list(map(named, value)) if isinstance(value, list) else dict(enumerate(names)).get(value, value)
        )

    return replace(table, rows=lambda: ((at, row | {column: named(row[column])}) for at, row in table.rows()))
