"""A user's text as a model's inputs, to calibrate or evaluate on. No more of it is read than is used."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import user_path
from ..models.config import is_encoder
from .documents import Chunk, RawText
from .formats import Format, format_of
from .labelled import read_texts
from .tokens import TokenFile, encode, indexed_prefixes, sources_at

_DEFAULT_LENGTH = 512
_BATCH_TOKENS = 1024
_SPARE_WINDOWS = 16
_SPARE_ROWS = 256

Sample = dict[str, np.ndarray]
"""A model's inputs for one text, without padding."""


class Samples:
    """Each row of a table is a sample. Anything else is one run of text, cut into windows."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        self._name, path = name, user_path(name)
        is_table = path.is_file() and not indexed_prefixes(name) and format_of(path, encoding) is Format.TABLE
        self._rows = read_texts(path, encoding) if is_table else []
        self._sources = [] if is_table else sources_at(name, encoding)

    def take(
        self, tokenizer: Any, config: Any, count: int | None, length: int | None, by_line: bool = False
    ) -> list[Sample]:
        """Return up to `count` samples. With `by_line`, an encoder gets each line of a text by itself."""
        length = _checked_length(tokenizer, config, length)
        if self._rows:
            return _encoded_rows(_spread(self._rows, count), tokenizer, config, length)
        added = tokenizer.num_special_tokens_to_add() if is_encoder(config) else 0
        if added and by_line and not any(isinstance(source, TokenFile) for source in self._sources):
            windows = islice(self._lines(tokenizer, config, max(length - added, 1)), count)
        else:
            windows = islice(self._windows(tokenizer, config, max(length - added, 2)), count)
        rows = (tokenizer.build_inputs_with_special_tokens(ids) if added else ids for ids in windows)
        if samples := [_sample({"input_ids": row, "attention_mask": [1] * len(row)}) for row in rows]:
            return samples
        raise self._no_text()

    def split(
        self, tokenizer: Any, config: Any, count: int, length: int | None
    ) -> tuple[list[Sample], list[Sample]]:
        """Return `count` samples, and a few others. A text that falls short gives up a tenth for those."""
        if len(self._rows) > count:
            chosen, length = (
                _spread(range(len(self._rows)), count),
                _checked_length(tokenizer, config, length),
            )
            spare = _spread(sorted(set(range(len(self._rows))) - set(chosen)), _SPARE_ROWS)
            samples = _encoded_rows([self._rows[at] for at in (*chosen, *spare)], tokenizer, config, length)
        else:
            samples = self.take(tokenizer, config, count + _SPARE_WINDOWS, length)
        if len(samples) >= count:
            return samples[:count], samples[count:]
        if not self._rows:
            logger.warning(f"{self._name} fills only {len(samples)} of the {count} windows.")
        return [sample for at, sample in enumerate(samples) if at % 10 < 9], samples[9::10]

    def windows(
        self, tokenizer: Any, config: Any, count: int | None, length: int | None
    ) -> Iterator[list[int]]:
        """Yield full windows from the start, without special tokens. A shorter text gives what it has."""
        length, made = _checked_length(tokenizer, config, length), 0
        for window in islice(self._windows(tokenizer, config, length), count):
            yield window
            made += 1
        if not made:
            raise self._no_text()
        if count and made < count:
            logger.warning(f"{self._name} fills only {made} of the {count} windows of {length} tokens.")

    def _windows(self, tokenizer: Any, config: Any, length: int) -> Iterator[list[int]]:
        ids, fewest = self._ids(tokenizer), 2
        while len(window := list(islice(ids, length))) >= fewest:
            _check_ids(window, config)
            yield window
            fewest = length

    def _lines(self, tokenizer: Any, config: Any, length: int) -> Iterator[list[int]]:
        rest = ""
        for chunk in (chunk for source in self._sources for chunk in cast(RawText, source).chunks()):
            lines = (rest + chunk.text).split("\n")
            rest = "" if chunk.ends_document or len(lines) == 1 else lines.pop()
            for ids in (encode(tokenizer, line) for line in lines if line.strip()):
                _check_ids(ids, config)
                yield from (ids[start : start + length] for start in range(0, len(ids), length))

    def _no_text(self) -> ASPError:
        return ASPError(f"{self._name} has no text, or only one token.")

    def _ids(self, tokenizer: Any) -> Iterator[int]:
        chunks: Iterable[Chunk] = (Chunk(" ".join(texts), True) for texts in self._rows)
        for source in self._sources:
            if isinstance(source, TokenFile):
                for ids in source.chunks():
                    yield from ids.tolist()
            else:
                chunks = source.chunks()
        between = False
        for chunk in chunks:
            if between and tokenizer.eos_token_id is not None:
                yield tokenizer.eos_token_id
            yield from encode(tokenizer, chunk.text)
            between = chunk.ends_document


def in_batches(samples: list[Sample], tokens: int = _BATCH_TOKENS) -> list[Sample]:
    """Put samples of about one length into batches of up to `tokens` tokens, padded on the right."""
    groups: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample["input_ids"])):
        if not groups or (len(groups[-1]) + 1) * len(groups[-1][0]["input_ids"]) > tokens:
            groups.append([])
        groups[-1].append(sample)
    return [{name: _padded([sample[name] for sample in group]) for name in group[0]} for group in groups]


def first_tokens(samples: list[Sample], tokens: int) -> list[Sample]:
    """Return the first samples, up to the one with which they reach `tokens` tokens."""
    return samples[: np.searchsorted(np.cumsum([len(sample["input_ids"]) for sample in samples]), tokens) + 1]


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    return np.stack([np.pad(row, (0, len(rows[0]) - len(row))) for row in rows])


def _spread(rows: Sequence[Any], count: int | None) -> Sequence[Any]:
    """Take rows from all through a table, since it may be sorted by label."""
    return rows[:: max(len(rows) // count, 1)][:count] if count else rows


def _encoded_rows(rows: Sequence[tuple[str, ...]], tokenizer: Any, config: Any, length: int) -> list[Sample]:
    encoded = (
        tokenizer(*texts, max_length=length, truncation=True, return_attention_mask=True) for texts in rows
    )
    samples = [_sample(inputs) for inputs in encoded if inputs["input_ids"]]
    for sample in samples:
        _check_ids(sample["input_ids"].tolist(), config)
    return samples


def _sample(inputs: Mapping[str, list[int]]) -> Sample:
    return {name: np.array(values, np.int64) for name, values in inputs.items()}


def _checked_length(tokenizer: Any, config: Any, length: int | None) -> int:
    if tokenizer is None:
        raise ASPError("The model has no tokenizer files, so it cannot read text.")
    most = getattr(config, "max_position_embeddings", None) or float("inf")
    if length is not None and not 2 <= length <= most:
        raise ASPError(f"max_seq_length must be from 2 to the model's {most}, not {length}.")
    return length or int(min(_DEFAULT_LENGTH, most))


def _check_ids(ids: list[int], config: Any) -> None:
    most = config.vocab_size
    if wrong := [index for index in ids if not 0 <= index < most]:
        raise ASPError(f"The tokenizer gives the id {max(wrong)}, but the model has {most} tokens.")
