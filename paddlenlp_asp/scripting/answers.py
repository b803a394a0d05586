"""Chats as training data, in which only the answers count for the loss."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from paddlenlp.utils.log import logger
from tqdm import tqdm

from ..data.text import BUILT_IN, Text
from ..errors import ASPError
from ..files import user_path
from ..runtime.outputs import IGNORED_LABEL
from ..tasks.encoding import shared_length
from ..tasks.sample_maker import Sample, SampleMaker
from ..texts import Chat

_BUILT_IN_WORDS = 50


def find_parts(name: str, encoding: str | None) -> dict[str, Text]:
    """Return `train`, `dev` and `test`, as far as they are there. One file is the training part."""
    if name == BUILT_IN:
        chats = _built_in_chats()
        return {"train": Text([chat for at, chat in enumerate(chats) if at % 10]), "dev": Text(chats[::10])}
    if not (folder := user_path(name)).is_dir():
        return {"train": Text(name, encoding)}
    parts: dict[str, Text] = {}
    for part in ("train", "dev", "test"):
        found = sorted(path for glob in (part, f"{part}.*") for path in folder.glob(glob))
        if len(found) > 1:
            raise ASPError(f"{name} has both {found[0].name} and {found[1].name}. Keep one.")
        if found:
            parts[part] = Text(found[0], encoding)
    return parts


def _built_in_chats() -> list[dict[str, str]]:
    from pydoc_data.topics import topics

    starts = {
        name: " ".join(text.split("\n\n", 1)[-1].split()[:_BUILT_IN_WORDS]) for name, text in topics.items()
    }
    return [
        {"src": f"What does Python's manual say about {name}?", "tgt": starts[name]}
        for name in sorted(starts)
    ]


def encode_chats(text: Text, maker: SampleMaker, prompt_length: int) -> list[Sample]:
    """Return inputs and their next tokens. A first prompt keeps its last `prompt_length` tokens."""
    samples, left_out = list[Sample](), 0
    for chat in tqdm(text.items(), desc="Tokenizing", unit=" chats", delay=5):
        if not isinstance(chat, Chat):
            raise ASPError(f'{text.name} holds no chats. Each row needs "messages", or "src" and "tgt".')
        before = len(samples)
        for ids, is_answer in _marked(chat, maker):
            start = max(int(is_answer.argmax()) - prompt_length, 0)
            ids, is_answer = (values[start : start + maker.length + 1] for values in (ids, is_answer))
            if is_answer[1:].any():
                samples.append({"input_ids": ids[:-1], "labels": np.where(is_answer, ids, IGNORED_LABEL)[1:]})
        left_out += len(samples) == before
    if not samples:
        raise ASPError(f"No chat in {text.name} has an answer within {maker.length} tokens.")
    if left_out:
        logger.warning(
            f"{left_out} chats in {text.name} are left out: they have no answer within {maker.length} tokens."
        )
    return samples


def _marked(chat: Chat, maker: SampleMaker) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the chat's ids, and which of them are answers.

    Some templates, such as Qwen3's, rewrite earlier answers. Such a turn gets a sample of its own.
    """
    ids, is_answer = list[int](), np.zeros(0, bool)
    for at in reversed(range(1, len(chat.messages))):
        if chat.messages[at]["role"] != "assistant":
            continue
        prompt = maker.ids_of_chat(replace(chat, messages=chat.messages[:at]), as_prompt=True)
        turn = maker.ids_of_chat(replace(chat, messages=chat.messages[: at + 1]))
        if ids[: len(turn)] != turn:
            if ids:
                yield np.array(ids), is_answer
            ids, is_answer = turn, np.zeros(len(turn), bool)
        # The prompt's last token may have merged with the answer's first.
        start = shared_length(prompt, turn)
        is_answer[start : len(turn)] = True
    if ids:
        yield np.array(ids), is_answer


def padded(samples: list[Sample], multiple: int = 1) -> dict[str, Any]:
    """Pad on the right, to a `multiple` of the length."""
    sizes = np.array([len(sample["input_ids"]) for sample in samples])
    length = -(-sizes.max() // multiple) * multiple

    def stacked(name: str, value: int) -> np.ndarray:
        return np.stack(
            [np.pad(one[name], (0, length - len(one[name])), constant_values=value) for one in samples]
        )

    mask = (np.arange(length) < sizes[:, None]).astype("int64")
    return {
        "input_ids": stacked("input_ids", 0),
        "attention_mask": mask,
        "labels": stacked("labels", IGNORED_LABEL),
    }
