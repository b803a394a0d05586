"""The inputs that one model takes for a table's row, a line, a chat or a window of token ids."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice

import numpy as np

from ..errors import ASPError
from ..models.config import input_names, longest_input
from ..models.families import family_of
from ..texts import Chat, Chunk, Item
from .base import Task
from .encoding import chat_ids, encode, shared_length, shortened

Sample = dict[str, np.ndarray]
"""A model's inputs for one text, without padding."""


class SampleMaker:
    def __init__(self, task: Task, length: int | None) -> None:
        if task.tokenizer is None:
            raise ASPError("The model has no tokenizer files, so it cannot read text.")
        most = longest_input(task.config)
        if length is not None and not 2 <= length <= most:
            raise ASPError(f"max_seq_length must be from 2 to the model's {most}, not {length}.")
        self._task, self._tokenizer, self._names = task, task.tokenizer, input_names(task.config)
        self.length = length or min(task.default_length, most)

    def of_item(self, item: Item) -> Iterator[Sample]:
        """A row or a chat is cut off at the longest length. Running text gives several samples instead."""
        if isinstance(item, Chat) and not (item.is_pair and self._task.reads_sentences):
            encodings = [{"input_ids": self.ids_of_chat(item)[: self.length]}]
        elif isinstance(item, Chunk):
            encodings = self._pieces(self._task.inputs_for((item.text,))[0][0])
        else:
            row = tuple(message["content"] for message in item.messages) if isinstance(item, Chat) else item
            encodings = self._of_row(row)
        return (self._sample(encoded) for encoded in encodings if encoded["input_ids"])

    def of_windows(self, ids: Iterator[int]) -> Iterator[Sample]:
        """Cut a run of ids into full windows. If it is too short for one, that one is shorter."""
        before, after = self._special_ids if self._task.reads_sentences else ([], [])
        room, fewest = max(self.length - len(before) - len(after), 2), 2
        while len(window := list(islice(ids, room))) >= fewest:
            yield self._sample({"input_ids": [*before, *window, *after]})
            fewest = room

    def ids_of_chat(self, chat: Chat, as_prompt: bool = False) -> list[int]:
        if self._tokenizer.chat_template or not chat.is_pair:
            return chat_ids(chat, self._tokenizer, as_prompt)
        # Without a template, PaddleNLP's finetuning puts the answer straight after the question.
        question, *answer = (message["content"] for message in chat.messages)
        ids = self._tokenizer.encode(question, verbose=False)["input_ids"]
        end = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        return [*ids, *encode(self._tokenizer, answer[0]), *end] if answer else ids

    @cached_property
    def _special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text. Not all of its classes can be asked."""
        bare, full = encode(self._tokenizer, "a"), self._tokenizer.encode("a")["input_ids"]
        start = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), len(full))
        return full[:start], full[start + len(bare) :]

    def _sample(self, encoded: Mapping[str, list[int]]) -> Sample:
        ids, config = encoded["input_ids"], self._task.config
        target = encoded.get("target", ids)
        if wrong := [index for index in (*ids, *target) if not 0 <= index < config.vocab_size]:
            raise ASPError(
                f"The tokenizer gives the id {max(wrong)}, but the model has {config.vocab_size} tokens."
            )
        inputs = {"input_ids": ids}
        # Other families want masks of other shapes, or take none. Their batches have no padding.
        if family_of(config):
            inputs["attention_mask"] = [1] * len(ids)
        if self._task.reads_sentences and "token_type_ids" in self._names and self._has_segments:
            inputs["token_type_ids"] = encoded.get("token_type_ids", [0] * len(ids))
        if "decoder_input_ids" in self._names:
            starts = config.decoder_start_token_id, config.pad_token_id, 0
            inputs["decoder_input_ids"] = [next(index for index in starts if index is not None), *target[:-1]]
        return {name: np.array(values, np.int64) for name, values in inputs.items()}

    @cached_property
    def _has_segments(self) -> bool:
        return "token_type_ids" in self._tokenizer.encode("a")

    def _of_row(self, row: tuple[str, ...]) -> list[dict[str, list[int]]]:
        if not self._task.modules.uses_template:
            return list(map(self._of_texts, self._task.inputs_for(row)))
        ids = self._by_template(row)
        if len(ids) > self.length:
            # The score is read at the end of the template, so that end stays.
            end = min(shared_length(ids[::-1], self._by_template(("a", "b"))[::-1]), self.length)
            ids = ids[: self.length - end] + ids[len(ids) - end :]
        return [{"input_ids": ids}]

    def _by_template(self, row: tuple[str, ...]) -> list[int]:
        """Render a reranker's pair as sentence-transformers does."""
        prompt = self._task.modules.prompt
        messages = [{"role": "system", "content": prompt}] if prompt else []
        for role, text in zip(("query", "document"), row, strict=False):
            messages.append({"role": role, "content": text})
        return chat_ids(Chat(messages, "A pair"), self._tokenizer)

    def _of_texts(self, texts: Sequence[str]) -> dict[str, list[int]]:
        """An encoder-decoder model gets the second text of a pair in its decoder, or else the text itself."""
        texts = [shortened(text, self.length) for text in texts]
        encoded = partial(self._tokenizer.encode, max_length=self.length, truncation=True)
        if "decoder_input_ids" in self._names:
            return dict(encoded(texts[0]), target=encoded(texts[-1])["input_ids"])
        return dict(encoded(*texts))

    def _pieces(self, text: str) -> list[dict[str, list[int]]]:
        (before, after), ids = self._special_ids, encode(self._tokenizer, text)
        room = max(self.length - len(before) - len(after), 1)
        return [{"input_ids": [*before, *ids[at : at + room], *after]} for at in range(0, len(ids), room)]
