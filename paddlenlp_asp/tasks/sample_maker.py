"""The inputs that one model takes for a table's row, a line, a chat or a window of token ids."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice

import numpy as np

from ..errors import ASPError, warn_once
from ..models.config import input_names, longest_input
from ..models.families import family_of
from ..texts import Chat, Chunk, Item
from .base import Task
from .chat_check import lost_parts
from .encoding import chat_ids, encode, shared_length, shortened, shortened_chat

Sample = dict[str, np.ndarray]
"""A model's inputs for one text, without padding."""
_LONGEST_DEFAULT = 512


class SampleMaker:
    """Turns text into the samples of one task's model. A sample has up to `length` tokens."""

    def __init__(self, task: Task, length: int | None) -> None:
        if task.tokenizer is None:
            raise ASPError("The model has no tokenizer files, so it cannot read text.")
        most = longest_input(task.config)
        if length is not None and not 2 <= length <= most:
            raise ASPError(f"max_seq_length must be from 2 to the model's {most}, not {length}.")
        self._task = task
        self.tokenizer = task.tokenizer
        self._names = input_names(task.config)
        self.length = length or min(task.modules.max_length or most, most, _LONGEST_DEFAULT)

    def of_item(self, item: Item) -> list[Sample]:
        """Return the samples of one item. A row or a chat is cut off, and running text gives several."""
        if isinstance(item, Chunk):
            samples = self._of_chunk(item)
        elif isinstance(item, tuple):
            samples = self._of_row(item)
        elif item.is_pair and self._task.reads_sentences:
            samples = self._of_row(item.texts)
        else:
            ids = self.ids_of_chat(shortened_chat(item, self.length))
            samples = [self.of_ids(ids[: self.length])]
        return [sample for sample in samples if sample["input_ids"].size]

    def of_windows(self, ids: Iterator[int]) -> Iterator[Sample]:
        """Cut a run of ids into full windows. If it is too short for one, that one is shorter."""
        before, after = self.special_ids if self._task.reads_sentences else ([], [])
        room = max(self.length - len(before + after), 2)
        fewest = 2
        while len(window := list(islice(ids, room))) >= fewest:
            yield self.of_ids(before + window + after)
            fewest = room

    def ids_of_chat(self, chat: Chat, as_prompt: bool = False) -> list[int]:
        """Return all ids of a chat, and warn of what its template leaves out.

        With `as_prompt`, they end where the model's answer begins.
        """
        ids = chat_ids(chat, self.tokenizer, as_prompt)
        for part in lost_parts(chat, self.tokenizer, ids):
            warn_once(f"In some chats, {part}.")
        return ids

    def _of_chunk(self, chunk: Chunk) -> list[Sample]:
        (text,) = self._task.inputs_for((chunk.text,))[0]
        ids = encode(self.tokenizer, text)
        before, after = self.special_ids
        room = max(self.length - len(before + after), 1)
        return [self.of_ids(before + ids[at : at + room] + after) for at in range(0, len(ids), room)]

    def _of_row(self, row: tuple[str, ...]) -> list[Sample]:
        row = tuple(shortened(text, self.length) for text in row)
        if not self._task.modules.uses_template:
            return list(map(self._of_texts, self._task.inputs_for(row)))
        ids = self._by_template(row)
        if len(ids) > self.length:
            # The score is read at the end of the template, so that end stays.
            end = min(shared_length(ids[::-1], self._by_template(("a", "b"))[::-1]), self.length)
            del ids[self.length - end : len(ids) - end]
        return [self.of_ids(ids)]

    def _by_template(self, row: tuple[str, ...]) -> list[int]:
        """Render a reranker's pair as sentence-transformers does."""
        turns = list(zip(("query", "document"), row, strict=False))
        prompt = self._task.modules.prompt
        if prompt:
            turns.insert(0, ("system", prompt))
        messages = [{"role": role, "content": text} for role, text in turns]
        return chat_ids(Chat(messages, "A pair"), self.tokenizer)

    def _of_texts(self, texts: tuple[str, ...]) -> Sample:
        """Encode a text or a pair. A decoder gets the second text of a pair, or else the text itself."""
        truncated = partial(self.tokenizer.encode, max_length=self.length, truncation=True)
        if "decoder_input_ids" in self._names:
            return self.of_ids(truncated(texts[0])["input_ids"], target=truncated(texts[-1])["input_ids"])
        encoded = truncated(*texts)
        return self.of_ids(encoded["input_ids"], encoded.get("token_type_ids"))

    def of_ids(
        self, ids: list[int], segments: list[int] | None = None, target: list[int] | None = None
    ) -> Sample:
        """Check `ids`, and add the other inputs that the model takes. `target` is for its decoder."""
        config = self._task.config
        target = target or ids
        wrong = [index for index in ids + target if not 0 <= index < config.vocab_size]
        if wrong:
            raise ASPError(
                f"The tokenizer gives the id {max(wrong)}, but the model has {config.vocab_size} tokens."
            )
        inputs = {"input_ids": ids}
        # Other families want masks of other shapes, or take none. Their batches have no padding.
        if family_of(config):
            inputs["attention_mask"] = [1] * len(ids)
        if self._task.reads_sentences and "token_type_ids" in self._names and self._has_segments:
            inputs["token_type_ids"] = segments or [0] * len(ids)
        if "decoder_input_ids" in self._names:
            start = config.decoder_start_token_id
            if start is None:
                start = config.pad_token_id or 0
            inputs["decoder_input_ids"] = [start, *target[:-1]]
        return {name: np.array(values, np.int64) for name, values in inputs.items()}

    @cached_property
    def _has_segments(self) -> bool:
        return "token_type_ids" in self.tokenizer.encode("a")

    @cached_property
    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text. Not all of its classes can be asked."""
        bare = encode(self.tokenizer, "a")
        full = self.tokenizer.encode("a")["input_ids"]
        for start in range(len(full)):
            end = start + len(bare)
            if full[start:end] == bare:
                return full[:start], full[end:]
        return full, []
