"""A user's text as a model's inputs, to calibrate or evaluate on. No more of it is read than is used."""

import math
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import user_path
from .chats import holds_chats, read_chats
from .documents import Chunk, RawText
from .formats import Format, format_of
from .labelled import read_texts
from .sample_maker import Sample, SampleMaker
from .tokens import TokenFile, encode, indexed_prefixes, sources_at

_BATCH_TOKENS = 1024
# One part in so many of a text is held out: `prune` never calibrates on it, and `recover` scores on it alone.
_HELD_OUT_EVERY = 10
_FEW_SAMPLES = 256
# A tenth of these is enough to judge a pruned model on.
_FEWEST_TOKENS_READ = 1 << 15


class Samples:
    """A sample is a table's row, a chat, or for an encoder a line. Any other text is cut into windows."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        self._name, path = name, user_path(name)
        is_table = path.is_file() and not indexed_prefixes(name) and format_of(path, encoding) is Format.TABLE
        self._rows = read_texts(path, encoding) if is_table else []
        self._sources = [] if is_table else sources_at(name, encoding)
        self._chats = [text for text in self._sources if isinstance(text, RawText) and holds_chats(text)]

    def take(self, tokenizer: Any, config: Any, count: int | None, length: int | None) -> list[Sample]:
        """Return up to `count` samples."""
        maker = SampleMaker(tokenizer, config, length)
        if self._has_records(maker):
            made = (sample for _, sample in self._records(maker, _spread(self._rows, count)))
        else:
            made = (maker.of_ids(window) for window in _windows(self._ids(maker), max(maker.room, 2)))
        if samples := list(islice(made, count)):
            return samples
        raise self._no_text()

    def count_for(self, tokenizer: Any, config: Any, tokens: int, length: int | None) -> int:
        """Return about how many samples have `tokens` tokens in all."""
        few = self.take(tokenizer, config, _FEW_SAMPLES, length)
        return math.ceil(tokens * len(few) / sum(len(sample["input_ids"]) for sample in few))

    def split(
        self, tokenizer: Any, config: Any, count: int | None, length: int | None
    ) -> tuple[list[Sample], list[Sample]]:
        """Return up to `count` samples to learn from, and held-out ones. None takes the entire text.

        What is held out depends on the text alone, so two commands agree on it whatever their options.
        """
        maker = SampleMaker(tokenizer, config, length)
        split = self._split_records if self._has_records(maker) else self._split_windows
        samples, held_out = split(maker, count)
        if not (samples or held_out):
            raise self._no_text()
        if not (samples and held_out):
            # The text is too short to have both kinds, so its last sample stands in.
            every = samples or held_out
            samples, held_out = (every[:-1], every[-1:]) if len(every) > 1 else (every, [])
        return samples[:count], held_out

    def windows(
        self, tokenizer: Any, config: Any, count: int | None, length: int | None
    ) -> Iterator[list[int]]:
        """Yield full windows from the start, without special tokens. A shorter text gives what it has."""
        maker, made = SampleMaker(tokenizer, config, length), 0
        for window in islice(_windows(self._ids(maker), maker.length), count):
            maker.check(window)
            yield window
            made += 1
        if not made:
            raise self._no_text()
        if count and made < count:
            logger.warning(f"{self._name} fills only {made} of the {count} windows of {maker.length} tokens.")

    def chat_prompts(self, tokenizer: Any, config: Any) -> Iterator[list[int]]:
        """Yield the ids of each chat up to its first answer, or nothing if the text holds no chats."""
        maker = SampleMaker(tokenizer, config, None)
        for chat in read_chats(self._chats[0]) if self._chats else ():
            yield maker.ids_of_chat(chat.prompt(), as_prompt=True)

    def _has_records(self, maker: SampleMaker) -> bool:
        is_text = not any(isinstance(source, TokenFile) for source in self._sources)
        return bool(self._rows or self._chats) or (maker.reads_sentences and is_text)

    def _split_records(self, maker: SampleMaker, count: int | None) -> tuple[list[Sample], list[Sample]]:
        parts: tuple[list[Sample], list[Sample]] = [], []
        rows = [
            row
            for held_out, most in ((False, count), (True, count and _FEW_SAMPLES))
            for row in _spread([row for row in self._rows if _is_held_out(" ".join(row)) == held_out], most)
        ]
        for text, sample in self._records(maker, rows):
            parts[_is_held_out(text)].append(sample)
            if count and not rows and len(parts[0]) > max(count, _FEW_SAMPLES):
                break
        return parts

    def _split_windows(self, maker: SampleMaker, count: int | None) -> tuple[list[Sample], list[Sample]]:
        """Hold out the end of the text. Of a long one, read only enough to stay clear of that."""
        room = max(maker.room, 2)
        ids = np.fromiter(
            islice(self._ids(maker), count and 2 * count * room + _FEWEST_TOKENS_READ), np.int64
        )
        samples, held_out = (
            [maker.of_ids(window) for window in _windows(map(int, part), room)]
            for part in np.split(ids, [len(ids) - len(ids) // _HELD_OUT_EVERY])
        )
        if count and 0 < len(samples) < count:
            logger.warning(f"{self._name} fills only {len(samples)} of the {count} windows.")
        return samples, held_out

    def _records(self, maker: SampleMaker, rows: Iterable[Sequence[str]]) -> Iterator[tuple[str, Sample]]:
        """Yield the text and the sample of each of `rows`, or if this is no table, of each chat or line."""
        made: Iterable[tuple[str, Sample | None]]
        if self._rows:
            made = ((" ".join(row), maker.of_row(row)) for row in rows)
        elif self._chats:
            chats = read_chats(self._chats[0])
            made = (
                (" ".join(said["content"] for said in chat.messages), maker.of_chat(chat)) for chat in chats
            )
        else:
            made = (
                (line, maker.of_ids(ids)) for line, ids in self._lines(maker.tokenizer, max(maker.room, 1))
            )
        return ((text, sample) for text, sample in made if sample)

    def _lines(self, tokenizer: Any, length: int) -> Iterator[tuple[str, list[int]]]:
        """Yield each line with its ids. A long one comes several times, with `length` of them each time."""
        rest = ""
        for chunk in (chunk for source in self._sources for chunk in cast(RawText, source).chunks()):
            lines = (rest + chunk.text).split("\n")
            rest = "" if chunk.ends_document or len(lines) == 1 else lines.pop()
            for line in filter(str.strip, lines):
                ids = encode(tokenizer, line)
                yield from ((line, ids[start : start + length]) for start in range(0, len(ids), length))

    def _no_text(self) -> ASPError:
        return ASPError(f"{self._name} has no text, or only one token.")

    def _ids(self, maker: SampleMaker) -> Iterator[int]:
        chunks: Iterable[Chunk] = (Chunk(" ".join(texts), True) for texts in self._rows)
        for source in self._sources:
            if isinstance(source, TokenFile):
                for ids in source.chunks():
                    yield from ids.tolist()
            elif self._chats:
                for chat in read_chats(source):
                    yield from maker.ids_of_chat(chat)
            else:
                chunks = source.chunks()
        between, tokenizer = False, maker.tokenizer
        for chunk in chunks:
            if between and tokenizer.eos_token_id is not None:
                yield tokenizer.eos_token_id
            yield from encode(tokenizer, chunk.text)
            between = chunk.ends_document


def _is_held_out(text: str) -> bool:
    """Go by the content, so that a row has the same part in any file, order and format."""
    words = " ".join(unicodedata.normalize("NFC", text).split())
    return zlib.crc32(words.encode(errors="replace")) % _HELD_OUT_EVERY == 0


def _windows(ids: Iterator[int], length: int) -> Iterator[list[int]]:
    fewest = 2
    while len(window := list(islice(ids, length))) >= fewest:
        yield window
        fewest = length


def in_batches(samples: list[Sample], tokens: int = _BATCH_TOKENS) -> list[Sample]:
    """Put samples of about one length into batches of up to `tokens` tokens, padded on the right.

    Samples without a mask cannot be padded, so they go together only with those of the same length.
    """
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=_lengths, reverse=True):
        fits = groups and (len(groups[-1]) + 1) * len(groups[-1][0]["input_ids"]) <= tokens
        if not (fits and ("attention_mask" in sample or _lengths(sample) == _lengths(groups[-1][0]))):
            groups.append([])
        groups[-1].append(sample)
    return [{name: _padded([sample[name] for sample in group]) for name in group[0]} for group in groups]


def first_tokens(samples: list[Sample], tokens: int) -> list[Sample]:
    """Return the first samples, up to the one with which they reach `tokens` tokens."""
    return samples[: np.searchsorted(np.cumsum([len(sample["input_ids"]) for sample in samples]), tokens) + 1]


def _lengths(sample: Sample) -> list[int]:
    return [len(values) for values in sample.values()]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    return np.stack([np.pad(row, (0, len(rows[0]) - len(row))) for row in rows])


def _spread(rows: Sequence[Any], count: int | None) -> Sequence[Any]:
    """Take rows from all through a table, since it may be sorted by label."""
    if not count or count >= len(rows):
        return rows
    # An integer stride will do, unless it stops well short of the end.
    if len(rows) % count <= len(rows) / 10:
        return rows[:: len(rows) // count][:count]
    return [rows[at * len(rows) // count] for at in range(count)]
