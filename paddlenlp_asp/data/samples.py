"""A user's text as one model's samples. Only the samples that are used are tokenized."""

import heapq
import math
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, filterfalse, islice
from typing import TypeVar

from paddlenlp.utils.log import logger
from tqdm import tqdm

from ..errors import ASPError
from ..tasks.base import Task
from ..tasks.batches import first_tokens
from ..tasks.encoding import encode, end_of_text
from ..tasks.sample_maker import Sample, SampleMaker
from ..texts import Chat, Chunk, Item
from .split import HELD_OUT_TOKENS, is_held_out, quarter_of, split_running_text
from .text import Text, chunks_in, content_of

_ROWS_AT_FIRST = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_Row = TypeVar("_Row")


class Samples:
    """The samples that one task's model gets from a text, each of up to `length` tokens.

    A row is a table's row, a chat, or for an encoder a line. A text without rows is cut into windows.
    """

    def __init__(self, text: Text, task: Task, length: int | None) -> None:
        self.text = text
        self.task = task
        self.maker = SampleMaker(task, length)
        self.has_rows = text.has_only_records or (task.reads_sentences and not text.token_files)
        self._spread_rows = cache(lambda count: spread_rows(self.rows(), count))

    def first(self, count: int | None) -> list[Sample]:
        """Return up to `count` samples: rows from all through the text, or windows from its start."""
        samples = self._of_rows(self._spread()) if self.has_rows else self.windows()
        return list(islice(samples, count))

    def take(self, count: int | None) -> list[Sample]:
        """Return the `first` samples, or raise if there is none."""
        samples = self.first(count)
        if not samples:
            raise ASPError(f"{self.text.name} has no text, or only one token.")
        return samples

    def split(
        self, count: int | None = None, tokens: float = math.inf, held_out_tokens: int = HELD_OUT_TOKENS
    ) -> tuple[list[Sample], list[Sample]]:
        """Return up to `count` samples or `tokens` tokens to learn from, and some held-out samples.

        What is held out depends on the text alone, so two commands agree on it whatever their options.
        """
        if self.has_rows:
            to_learn = self._of_rows(filterfalse(self.is_held_out, self._spread()))
            to_score = self._of_rows(filter(self.is_held_out, self._spread()))
        else:
            to_learn, to_score = self.split_windows()
        samples = first_tokens(islice(to_learn, count), tokens)
        held_out = first_tokens(to_score, held_out_tokens)
        if not (samples and held_out):
            # The text is too short to have both kinds, so its last sample is held out.
            samples = self.take(_ROWS_AT_FIRST)
            held_out = []
            if len(samples) > 1:
                held_out.append(samples.pop())
        if count and len(samples) < count:
            logger.warning(f"{self.text.name} gives only {len(samples)} of the {count} samples.")
        return first_tokens(samples[:count], tokens), held_out

    def windows(self) -> Iterator[Sample]:
        """Yield windows from the start of the text, with the end-of-text token between its documents."""
        return self.maker.of_windows(self._ids())

    def split_windows(self) -> list[Iterator[Sample]]:
        """Return the windows to learn from, and the held-out ones."""
        return list(map(self.maker.of_windows, split_running_text(self._ids())))

    def rows(self) -> Iterator[Item]:
        """Yield the rows of the text's part, in the order of its files."""
        return filter(self.is_in_part, self._all_rows())

    def is_held_out(self, row: Item) -> bool:
        """Return whether a row, or its query, is in the held-out tenth."""
        return is_held_out(self._content_of(row))

    def is_in_part(self, row: Item) -> bool:
        """Return whether a row, or its query, is in one of the quarters that are read."""
        quarters = self.text.part.quarters
        return len(quarters) == 4 or quarter_of(self.key_of(row)) in quarters

    def key_of(self, row: Item) -> str:
        """Return what the rows that must stay in one part of the text have in common."""
        # A file of tagged words has other spaces than the same sentences have as plain text.
        return self._content_of(row).replace(" ", "").casefold()

    def keys(self) -> frozenset[str]:
        """Return the key of each row, and of each of its texts or lines. Another text can leave those out."""
        keys = set()
        for row in self.rows():
            keys.add(self.key_of(row))
            if not isinstance(row, Chat):
                texts = row.text.split("\n") if isinstance(row, Chunk) else row
                keys.update(self.key_of(Chunk(text)) for text in texts)
        return frozenset(keys - {""})

    def _content_of(self, row: Item) -> str:
        """Return the words of a row. For a task that ranks by query, return only those of the query."""
        if self.task.ranks_by_query and isinstance(row, tuple):
            row = row[:1]
        return content_of(row)

    def _of_rows(self, rows: Iterable[Item]) -> Iterator[Sample]:
        return chain.from_iterable(map(self.maker.of_item, rows))

    def _spread(self) -> Iterator[Item]:
        """Yield all rows in the order of `spread_rows`, because a table may be sorted by label.

        The text is read again for each eightfold number of rows, so memory grows only with what is used.
        """
        done = 0
        count = _ROWS_AT_FIRST
        while True:
            rows = self._spread_rows(count)
            yield from rows[done:]
            if len(rows) < count:
                return
            done = count
            count *= 8

    def _all_rows(self) -> Iterator[Item]:
        for item in self._items(whole_lines=True):
            if isinstance(item, Chunk):
                yield from map(Chunk, filter(str.strip, item.text.split("\n")))
            elif isinstance(item, tuple) and len(item) == 1 and self.task.reads_documents:
                yield from chunks_in(item)
            else:
                yield item

    def _items(self, whole_lines: bool) -> Iterator[Item]:
        """Yield what is not left out. With `whole_lines`, a chunk ends at the end of a line if it can."""
        rest = ""
        for item in self.text.items(self.task.pairing):
            if isinstance(item, tuple):
                # A row has the same spaces and line ends in any format.
                item = tuple(re.sub("\r\n?", "\n", text.strip()) for text in item)
            if isinstance(item, Chunk) and whole_lines:
                lines = re.split("(?<=\n)", rest + item.text)
                rest = ""
                if len(lines) > 1 and not item.ends_document:
                    rest = lines.pop()
                text = "".join(line for line in lines if self._is_read(Chunk(line)))
                if text.strip():
                    yield Chunk(text, item.ends_document)
            elif self._is_read(item):
                yield item

    def _is_read(self, item: Item) -> bool:
        left_out = self.text.part.without
        return not left_out or self.key_of(item) not in left_out

    def _ids(self) -> Iterator[int]:
        """Yield the ids of the text's part. The quarters take turns, with one window each."""
        quarters = self.text.part.quarters
        length = self.maker.length
        return (index for at, index in enumerate(self._all_ids()) if at // length % 4 in quarters)

    def _all_ids(self) -> Iterator[int]:
        for tokens in self.text.token_files:
            yield from tokens.ids()
        tokenizer = self.task.tokenizer
        after_document = False
        for item in self._items(whole_lines=bool(self.text.part.without)):
            if isinstance(item, Chat):
                yield from self.maker.ids_of_chat(item)
                continue
            for chunk in chunks_in(item):
                if after_document:
                    yield from end_of_text(tokenizer)
                yield from encode(tokenizer, chunk.text)
                after_document = chunk.ends_document


def spread_rows(rows: Iterable[_Row], count: int) -> list[_Row]:
    """Return `count` rows, in an order whose every beginning is spread evenly through all."""
    # Multiples of the golden ratio fill a range evenly, and follow no period that the rows may have.
    numbered = enumerate(tqdm(rows, desc="Reading", unit=" rows", delay=5))
    chosen = heapq.nsmallest(count, numbered, key=lambda pair: pair[0] * _GOLDEN_RATIO % 1)
    return [row for _, row in chosen]
