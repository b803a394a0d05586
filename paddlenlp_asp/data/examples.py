"""The rows or windows of a text on which a model is scored, with their labels if it has any."""

import heapq
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice

from ..errors import ASPError
from ..scoring.verdict import SCORED_ROWS
from ..tasks.batches import first_tokens
from ..tasks.classify import MultiLabel
from ..tasks.encoding import encode
from ..tasks.labels import naming_row
from ..tasks.metrics import EncodedExample
from ..tasks.sample_maker import Sample
from ..texts import Chunk, Item, Pairing
from .labels import LabelledTable
from .samples import Samples, spread_rows
from .text import content_of

_Row = tuple[Item, str | None, str]
"""A row, its label, and its place in its file."""


class Examples:
    """Chooses the examples to score a model on, and encodes them for its task.

    With `has_labels`, the labels are read too, from `label_column` or else from the column that holds them.
    """

    def __init__(self, source: Samples, has_labels: bool = False, label_column: str | None = None) -> None:
        self._source = source
        self._task = source.task
        self._label_column = label_column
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
        if source.has_rows or self._reads_labels:
            for item, label, place in self._chosen_rows(count, held_out):
                with naming_row(place):
                    yield from self._of_row(item, label)
        else:
            windows = source.split_windows()[1] if held_out else source.windows()
            yield from map(self._of_window, windows)

    def _chosen_rows(self, count: int, held_out: bool) -> list[_Row]:
        source = self._source
        rows = self._labelled_rows() if self._reads_labels else ((item, None, "") for item in source.rows())
        if held_out:
            rows = (row for row in rows if source.is_held_out(row[0]))
        if self._task.ranks_by_query:
            return heapq.nsmallest(count, rows, key=lambda row: zlib.crc32(source.key_of(row[0]).encode()))
        return spread_rows(rows, count)

    def _labelled_rows(self) -> Iterator[_Row]:
        text = self._source.text
        task = self._task
        if not text.has_only_records:
            raise ASPError(f"{text.name} is plain text, and has no labels. Give a table, or a CoNLL file.")
        pairing = Pairing.PAIR if task.ranks_by_query else task.pairing
        for table in text.tables.values():
            labelled = LabelledTable(
                table, text.columns, self._label_column, task.label_headings, pairing, task.needs_labels
            )
            rows = labelled.with_class_names(labelled, task.classes, isinstance(task, MultiLabel))
            for texts, label, place in rows:
                texts = tuple(filter(None, texts))
                if texts and self._source.is_in_part(texts):
                    yield texts, label, place

    def _of_row(self, item: Item, label: str | None) -> Iterable[EncodedExample]:
        if isinstance(item, tuple):
            rows = [item]
        elif not self._task.reads_sentences:
            return map(self._of_window, self._source.maker.of_item(item))
        elif isinstance(item, Chunk):
            rows = self._pieces(item.text)
        elif item.is_pair:
            rows = [item.texts]
        else:
            rows = self._pieces(content_of(item))
        examples = (self._task.example(row, label, self._source.maker.of_item) for row in rows)
        return (example for example in examples if example.samples)

    def _of_window(self, sample: Sample) -> EncodedExample:
        text = self._task.tokenizer.decode(sample["input_ids"].tolist(), skip_special_tokens=True)
        if self._task.reads_sentences:
            return self._task.example((text,), None, self._source.maker.of_item)
        return EncodedExample((text,), [sample])

    def _pieces(self, line: str) -> list[tuple[str, ...]]:
        """Return a line as a row, or as several if it is too long for the model."""
        tokenizer = self._task.tokenizer
        room = max(self._source.maker.length - 2, 1)
        ids = encode(tokenizer, line)
        if 0 < len(ids) <= room:
            return [(line,)]
        return [(tokenizer.decode(ids[start : start + room]),) for start in range(0, len(ids), room)]
