"""A user's text as one model's samples and batches. Only the samples that are used are tokenized."""

import heapq
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, filterfalse, islice
from typing import TypeVar

from paddlenlp.utils.log import logger
from tqdm import tqdm

from ..errors import ASPError
from ..storage.digest import digest_of
from ..tasks.base import Task
from ..tasks.batches import first_tokens
from ..tasks.encoding import encode
from ..tasks.sample_maker import Sample, SampleMaker
from ..texts import Chat, Chunk, Item
from .text import Text, chunks_of, content_of

# A tenth of a text is held out: nothing calibrates or trains on it. This many of its tokens are used.
_HELD_OUT_EVERY, HELD_OUT_TOKENS = 10, 4096
_ROWS_AT_FIRST = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_Row = TypeVar("_Row")


class Samples:
    """A sample is a table's row, a chat, or for an encoder a line. Any other text is cut into windows."""

    def __init__(self, text: Text, task: Task, length: int | None) -> None:
        self.text, self.task, self.maker = text, task, SampleMaker(task, length)
        self.has_rows = text.has_only_records or (task.reads_sentences and not text.token_files)
        self._spread_rows = cache(lambda count: spread_rows(self.rows(), count))

    def take(self, count: int | None) -> list[Sample]:
        if not (taken := self.first(count)):
            raise ASPError(f"{self.text.name} has no text, or only one token.")
        return taken

    def first(self, count: int | None) -> list[Sample]:
        return list(islice(self._of_rows(self.spread()) if self.has_rows else self.windows(), count))

    def split(
        self, count: int | None = None, tokens: float = math.inf, held_out_tokens: int = HELD_OUT_TOKENS
    ) -> tuple[list[Sample], list[Sample]]:
        """Return up to `count` samples or `tokens` tokens to learn from, and some held-out samples.

        What is held out depends on the text alone, so two commands agree on it whatever their options.
        """
        others, held_out = self._split_rows() if self.has_rows else self.split_windows()
        samples, kept = first_tokens(islice(others, count), tokens), first_tokens(held_out, held_out_tokens)
        if not (samples and kept):
            # The text is too short to have both kinds, so its last sample is held out.
            every = self.take(_ROWS_AT_FIRST)
            samples, kept = (every[:-1], every[-1:]) if len(every) > 1 else (every, [])
        if count and len(samples) < count:
            logger.warning(f"{self.text.name} gives only {len(samples)} of the {count} samples.")
        return first_tokens(samples[:count], tokens), kept

    def windows(self) -> Iterator[Sample]:
        """Yield windows from the start of the text, with the end-of-text token between its documents."""
        return self.maker.of_windows(self._ids())

    def in_file_order(self) -> Iterator[Sample]:
        return self._of_rows(self.rows()) if self.has_rows else self.windows()

    def is_held_out(self, row: Item) -> bool:
        """Go by a row's content or query, which gives the same answer in any file, order and format."""
        return zlib.crc32(self._content_of(row).encode()) % _HELD_OUT_EVERY == 0

    def _split_rows(self) -> tuple[Iterator[Sample], Iterator[Sample]]:
        others, held_out = (
            filterfalse(self.is_held_out, self.spread()),
            filter(self.is_held_out, self.spread()),
        )
        return self._of_rows(others), self._of_rows(held_out)

    def split_windows(self) -> tuple[Iterator[Sample], Iterator[Sample]]:
        """Hold out the last tenth of the text's beginning, which needs no reading to the end."""
        ids, windows = self._ids(), self.maker.of_windows
        start = list(islice(ids, _HELD_OUT_EVERY * HELD_OUT_TOKENS))
        cut = len(start) - len(start) // _HELD_OUT_EVERY
        return windows(chain(start[:cut], ids)), windows(iter(start[cut:]))

    def _of_rows(self, rows: Iterable[Item]) -> Iterator[Sample]:
        return chain.from_iterable(map(self.maker.of_item, rows))

    def spread(self) -> Iterator[Item]:
        """Yield all rows, in an order whose every beginning is spread evenly through the text.

        A table may be sorted by label. The text is read again for each eightfold number of rows.
        """
        done, count = 0, _ROWS_AT_FIRST
        while len(rows := self._spread_rows(count)) == count:
            yield from rows[done:]
            done, count = count, 8 * count
        yield from rows[done:]

    def rows(self) -> Iterator[Item]:
        return filter(self.is_in_part, self._all_rows())

    def is_in_part(self, row: Item) -> bool:
        quarters = self.text.part.quarters
        # A CRC here would not be independent of the one that holds rows out.
        return len(quarters) == 4 or int(digest_of(self.key_of(row)), 16) % 4 in quarters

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
        return content_of(row[:1] if isinstance(row, tuple) and self.task.ranks_by_query else row)

    def _all_rows(self) -> Iterator[Item]:
        for item in self._items(whole_lines=True):
            if isinstance(item, Chunk):
                yield from map(Chunk, filter(str.strip, item.text.split("\n")))
            elif isinstance(item, tuple) and len(item) == 1 and self.task.reads_documents:
                yield from chunks_of(item[0])
            else:
                yield item

    def _items(self, whole_lines: bool) -> Iterator[Item]:
        """Yield what is not left out, with the spaces and line ends that a row would have in any format."""
        rest = ""
        for item in self.text.items(self.task.pairing):
            if isinstance(item, tuple):
                item = tuple(re.sub("\r\n?", "\n", text.strip()) for text in item)
            if isinstance(item, Chunk) and whole_lines:
                lines = re.split("(?<=\n)", rest + item.text)
                rest = "" if item.ends_document or len(lines) == 1 else lines.pop()
                text = "".join(line for line in lines if self._is_kept(Chunk(line)))
                yield from [Chunk(text, item.ends_document)] if text.strip() else []
            elif self._is_kept(item):
                yield item

    def _is_kept(self, item: Item) -> bool:
        left_out = self.text.part.without
        return not left_out or self.key_of(item) not in left_out

    def _ids(self) -> Iterator[int]:
        quarters, length = self.text.part.quarters, self.maker.length
        return (index for at, index in enumerate(self._all_ids()) if at // length % 4 in quarters)

    def _all_ids(self) -> Iterator[int]:
        for tokens in self.text.token_files:
            yield from chain.from_iterable(ids.tolist() for ids in tokens.chunks())
        tokenizer, after_document = self.task.tokenizer, False
        for item in self._items(whole_lines=bool(self.text.part.without)):
            if isinstance(item, Chat):
                yield from self.maker.ids_of_chat(item)
                continue
            for chunk in [item] if isinstance(item, Chunk) else chunks_of(" ".join(item)):
                if after_document and tokenizer.eos_token_id is not None:
                    yield tokenizer.eos_token_id
                yield from encode(tokenizer, chunk.text)
                after_document = chunk.ends_document


def spread_rows(rows: Iterable[_Row], count: int) -> list[_Row]:
    """Return `count` rows, in an order whose every beginning is spread evenly through all."""
    # Multiples of the golden ratio fill a range evenly, and follow no period that the rows may have.
    numbered = enumerate(tqdm(rows, desc="Reading", unit=" rows", delay=5))
    return [row for _, row in heapq.nsmallest(count, numbered, key=lambda row: row[0] * _GOLDEN_RATIO % 1)]
