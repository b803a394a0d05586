"""A user's text as a model's inputs, to calibrate or evaluate on. No more of it is read than is used."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import user_path
from ..models.config import is_encoder
from .documents import Chunk
from .formats import Format, format_of
from .labelled import read_texts
from .tokens import TokenFile, encode, indexed_prefixes, sources_at

_DEFAULT_LENGTH = 512
_TABLE_ROWS = 16


class Samples:
    """Each row of a table is a sample. Anything else is one run of text, cut into windows."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        self._name, path = name, user_path(name)
        is_table = path.is_file() and not indexed_prefixes(name) and format_of(path, encoding) is Format.TABLE
        self._rows = read_texts(path, encoding) if is_table else []
        self._sources = [] if is_table else sources_at(name, encoding)

    def batches(self, tokenizer: Any, config: Any, count: int, length: int | None) -> list[dict[str, Any]]:
        length = _checked_length(tokenizer, config, length)
        if not self._rows:
            added = tokenizer.num_special_tokens_to_add() if is_encoder(config) else 0
            windows = self.windows(tokenizer, config, count, length - added)
            rows = [tokenizer.build_inputs_with_special_tokens(ids) if added else ids for ids in windows]
            return [{"input_ids": [row], "attention_mask": [[1] * len(row)]} for row in rows]
        encoded = [
            tokenizer(*texts, max_length=length, truncation=True, return_attention_mask=True)
            # Take rows from all through the table, since it may be sorted by label.
            for texts in self._rows[:: max(len(self._rows) // count, 1)][:count]
        ]
        _check_ids([token for row in encoded for token in row["input_ids"]], config)
        starts = range(0, len(encoded), _TABLE_ROWS)
        return [dict(tokenizer.pad(encoded[start : start + _TABLE_ROWS])) for start in starts]

    def windows(
        self, tokenizer: Any, config: Any, count: int | None, length: int | None
    ) -> Iterator[list[int]]:
        """Yield full windows from the start, without special tokens. A shorter text gives what it has."""
        length = _checked_length(tokenizer, config, length)
        ids, made = self._ids(tokenizer), 0
        while made != count and len(window := list(islice(ids, length))) >= (length if made else 2):
            _check_ids(window, config)
            yield window
            made += 1
        if not made:
            raise ASPError(f"{self._name} has no text, or only one token.")
        if count and made < count:
            logger.warning(f"{self._name} fills only {made} of the {count} windows of {length} tokens.")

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
