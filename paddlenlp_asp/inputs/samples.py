"""A user's text as a model's inputs, to calibrate or evaluate on. No more of it is read than is used."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from paddlenlp.utils.log import logger

from ..errors import ASPError
from ..files import user_path
from .documents import RawText
from .labelled import read_texts
from .tokens import encode

_DEFAULT_LENGTH = 512
_TABLE_ROWS = 16


def is_encoder(config: Any) -> bool:
    return any(family in config.model_type for family in ("bert", "ernie", "electra"))


class Samples:
    """A CSV or TSV file gives a sample a row. Anything else is one run of text, cut into windows."""

    def __init__(self, name: str) -> None:
        self._name = name
        path = user_path(name)
        self._source = read_texts(path) if path.suffix.lower() in (".csv", ".tsv") else RawText.at(name)

    def batches(self, tokenizer: Any, config: Any, count: int, length: int | None) -> list[dict[str, Any]]:
        length = _checked_length(tokenizer, config, length)
        if isinstance(self._source, RawText):
            added = tokenizer.num_special_tokens_to_add() if is_encoder(config) else 0
            windows = self.windows(tokenizer, config, count, length - added)
            rows = [tokenizer.build_inputs_with_special_tokens(one) if added else one for one in windows]
            return [{"input_ids": [row], "attention_mask": [[1] * len(row)]} for row in rows]
        encoded = [
            tokenizer(*texts, max_length=length, truncation=True, return_attention_mask=True)
            # From all through it, since a table may be sorted by label.
            for texts in self._source[:: max(len(self._source) // count, 1)][:count]
        ]
        _check_ids([one for row in encoded for one in row["input_ids"]], config)
        return [
            dict(tokenizer.pad(encoded[at : at + _TABLE_ROWS])) for at in range(0, len(encoded), _TABLE_ROWS)
        ]

    def windows(
        self, tokenizer: Any, config: Any, count: int | None, length: int | None
    ) -> Iterator[list[int]]:
        """Whole windows from the start, without special tokens. A shorter text gives what it has."""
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
        if isinstance(self._source, RawText):
            pieces = ((piece.text, piece.ends_document) for piece in self._source.pieces())
        else:
            pieces = ((" ".join(texts), True) for texts in self._source)
        between = False
        for text, ends_document in pieces:
            yield from [tokenizer.eos_token_id] * (between and tokenizer.eos_token_id is not None)
            yield from encode(tokenizer, text)
            between = ends_document


def _checked_length(tokenizer: Any, config: Any, length: int | None) -> int:
    if tokenizer is None:
        raise ASPError("The model has no tokenizer files, so it cannot read text.")
    most = getattr(config, "max_position_embeddings", None) or float("inf")
    if length is not None and not 2 <= length <= most:
        raise ASPError(f"max_seq_length must be from 2 to the model's {most}, not {length}.")
    return length or int(min(_DEFAULT_LENGTH, most))


def _check_ids(ids: list[int], config: Any) -> None:
    if max(ids, default=0) >= config.vocab_size:
        raise ASPError(
            f"The tokenizer gives the id {max(ids)}, but the model has {config.vocab_size} tokens."
        )
