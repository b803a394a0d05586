"""Chats as training data, in which only the answers count for the loss."""

from dataclasses import replace

import numpy as np
from paddlenlp.utils.log import logger
from tqdm import tqdm

from ..data.text import BUILT_IN, Text
from ..errors import ASPError
from ..files import user_path
from ..runtime.outputs import IGNORED_LABEL
from ..tasks.batches import Batch, batch_of
from ..tasks.encoding import shared_length, shortened_chat
from ..tasks.sample_maker import Sample, SampleMaker
from ..texts import Chat

_BUILT_IN_WORDS = 50


def find_parts(name: str, encoding: str | None) -> dict[str, Text]:
    """Return `train`, `dev` and `test`, as far as they are there. One file is the training part."""
    if name == BUILT_IN:
        return _built_in_parts()
    folder = user_path(name)
    if not folder.is_dir():
        return {"train": Text(name, encoding)}
    parts = {}
    for part in ("train", "dev", "test"):
        found = sorted([*folder.glob(part), *folder.glob(f"{part}.*")])
        if len(found) > 1:
            raise ASPError(f"{name} has both {found[0].name} and {found[1].name}. Keep one.")
        if found:
            parts[part] = Text(found[0], encoding)
    return parts


def _built_in_parts() -> dict[str, Text]:
    """Make a question and an answer of each of Python's help topics."""
    from pydoc_data.topics import topics

    chats = []
    for name, text in sorted(topics.items()):
        words = text.split("\n\n", 1)[-1].split()[:_BUILT_IN_WORDS]
        chats.append({"src": f"What does Python's manual say about {name}?", "tgt": " ".join(words)})
    dev = chats[::10]
    del chats[::10]
    return {"train": Text(chats), "dev": Text(dev)}


def encode_chats(text: Text, maker: SampleMaker, prompt_length: int) -> list[Sample]:
    """Return inputs and their next tokens. A first prompt keeps its last `prompt_length` tokens."""
    samples: list[Sample] = []
    left_out = 0
    for chat in tqdm(text.items(), desc="Tokenizing", unit=" chats", delay=5):
        if not isinstance(chat, Chat):
            raise ASPError(f'{text.name} holds no chats. Each row needs "messages", or "src" and "tgt".')
        before = len(samples)
        for ids, labels in _labelled(shortened_chat(chat, maker.length), maker):
            start = max(int(np.argmax(labels != IGNORED_LABEL)) - prompt_length, 0)
            window = slice(start, start + maker.length + 1)
            sample = {"input_ids": ids[window][:-1], "labels": labels[window][1:]}
            if np.any(sample["labels"] != IGNORED_LABEL):
                samples.append(sample)
        if len(samples) == before:
            left_out += 1
    if not samples:
        raise ASPError(f"No chat in {text.name} has an answer within {maker.length} tokens.")
    if left_out:
        logger.warning(
            f"{left_out} chats in {text.name} are left out: they have no answer within {maker.length} tokens."
        )
    return samples


def _labelled(chat: Chat, maker: SampleMaker) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the chat's ids, beside a copy that has `IGNORED_LABEL` outside the answers.

    Some templates, such as Qwen3's, rewrite earlier answers. Such a turn gets a pair of its own.
    """
    pairs = []
    ids: list[int] = []
    for at in reversed(range(1, len(chat.messages))):
        if chat.messages[at]["role"] != "assistant":
            continue
        prompt = maker.ids_of_chat(replace(chat, messages=chat.messages[:at]), as_prompt=True)
        turn = maker.ids_of_chat(replace(chat, messages=chat.messages[: at + 1]))
        if not turn:
            continue
        if ids[: len(turn)] != turn:
            ids = turn
            labels = np.full(len(ids), IGNORED_LABEL)
            pairs.append((np.array(ids), labels))
        # The prompt's last token may have merged with the answer's first.
        start = shared_length(prompt, turn)
        labels[start : len(turn)] = turn[start:]
    return pairs


def collate_chats(samples: list[Sample], multiple: int) -> Batch:
    """Return a batch with an attention mask, whose length is a multiple of `multiple`."""
    masked = [sample | {"attention_mask": np.ones_like(sample["input_ids"])} for sample in samples]
    return batch_of(masked, multiple)
