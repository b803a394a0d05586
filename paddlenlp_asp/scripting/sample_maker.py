"""The inputs that one model takes for a window of token ids, a table's row or a chat."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ASPError
from ..models.config import input_names, is_encoder, longest_input
from ..models.families import family_of
from .chats import Chat, chat_ids
from .documents import encodable
from .tokens import encode

_DEFAULT_LENGTH = 512

Sample = dict[str, np.ndarray]
"""A model's inputs for one text, without padding."""


class SampleMaker:
    def __init__(self, tokenizer: Any, config: Any, length: int | None) -> None:
        if tokenizer is None:
            raise ASPError("The model has no tokenizer files, so it cannot read text.")
        most = longest_input(config)
        if length is not None and not 2 <= length <= most:
            raise ASPError(f"max_seq_length must be from 2 to the model's {most}, not {length}.")
        self.tokenizer, self._config = tokenizer, config
        self.length = length or min(_DEFAULT_LENGTH, most)
        self._names = input_names(config)
        self._has_decoder = "decoder_input_ids" in self._names
        self.reads_sentences = self._has_decoder or is_encoder(config)
        self._before, self._after = _special_ids(tokenizer) if self.reads_sentences else ([], [])
        self.room = self.length - len(self._before) - len(self._after)
        """How many tokens of text fit between the special tokens."""

    def of_ids(self, ids: list[int]) -> Sample:
        return self._sample({"input_ids": [*self._before, *ids, *self._after]})

    def of_row(self, texts: Sequence[str]) -> Sample | None:
        """Return None for a row with no token. A decoder gets the second text of a pair."""
        if self._has_decoder:
            return self._sample(self._encoded(texts[0]), self._encoded(texts[-1])["input_ids"])
        inputs = self._encoded(*texts)
        return self._sample(inputs) if inputs["input_ids"] else None

    def of_chat(self, chat: Chat) -> Sample | None:
        if self.reads_sentences and chat.is_pair:
            return self.of_row([encodable(message["content"]) for message in chat.messages])
        ids = self.ids_of_chat(chat)[: self.length]
        return self._sample({"input_ids": ids}) if ids else None

    def ids_of_chat(self, chat: Chat, as_prompt: bool = False) -> list[int]:
        if self.tokenizer.chat_template or hasattr(self.tokenizer, "asp_template_error") or not chat.is_pair:
            return chat_ids(chat, self.tokenizer, as_prompt)
        # Without a template, PaddleNLP's finetuning puts the answer straight after the question.
        question, *answer = (encodable(message["content"]) for message in chat.messages)
        ids = self.tokenizer.encode(question, verbose=False)["input_ids"]
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return [*ids, *encode(self.tokenizer, answer[0]), *end] if answer else ids

    def check(self, ids: Sequence[int]) -> None:
        most = self._config.vocab_size
        if wrong := [index for index in ids if not 0 <= index < most]:
            raise ASPError(f"The tokenizer gives the id {max(wrong)}, but the model has {most} tokens.")

    def _encoded(self, *texts: str) -> Mapping[str, list[int]]:
        return self.tokenizer.encode(*texts, max_length=self.length, truncation=True)

    def _sample(self, encoded: Mapping[str, list[int]], target: list[int] | None = None) -> Sample:
        """Without a `target`, a decoder is to repeat the text."""
        ids = encoded["input_ids"]
        self.check([*ids, *(target or ())])
        inputs = {"input_ids": ids}
        # Other families want masks of other shapes, or take none. Their batches have no padding.
        if family_of(self._config):
            inputs["attention_mask"] = [1] * len(ids)
        if "token_type_ids" in encoded and "token_type_ids" in self._names:
            inputs["token_type_ids"] = encoded["token_type_ids"]
        if self._has_decoder:
            starts = (self._config.decoder_start_token_id, self._config.pad_token_id, 0)
            start = next(index for index in starts if index is not None)
            inputs["decoder_input_ids"] = [start, *(target or ids)[:-1]]
        return {name: np.array(values, np.int64) for name, values in inputs.items()}


def _special_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before and after a text. Not all classes can be asked."""
    bare, full = encode(tokenizer, "a"), tokenizer.encode("a")["input_ids"]
    start = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), len(full))
    return full[:start], full[start + len(bare) :]
