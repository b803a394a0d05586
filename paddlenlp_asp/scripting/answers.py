"""Chats as training data, in which only the answers count for the loss."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

import numpy as np
from paddlenlp.transformers import PretrainedModel
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils.log import logger
from tqdm import tqdm

from ..data.chats import read_chats
from ..data.text import BUILT_IN, Text
from ..errors import ASPError
from ..files import user_path
from ..models.extras import extras_of
from ..runtime.outputs import IGNORED_LABEL
from ..tasks.batches import Batch, batch_of
from ..tasks.chat_check import lost_parts
from ..tasks.encoding import chat_ids, shared_length, shortened_chat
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
    """Return inputs and their next tokens, and warn of all that the chats lose on the way.

    A first prompt keeps its last `prompt_length` tokens.
    """
    if not text.has_only_records:
        raise ASPError(f"{text.name} holds no chats. Give a table of them, such as JSON Lines.")
    samples: list[Sample] = []
    places = defaultdict(list)
    # A column `text` beside the chats, as Alpaca's own files have, is no reason to read something else.
    for whole in tqdm(
        chain(*map(read_chats, text.tables.values())), desc="Tokenizing", unit=" chats", delay=5
    ):
        chat = shortened_chat(whole, maker.length)
        shown = []
        learned = []
        faults = set()
        for ids, labels in _labelled(chat, maker.tokenizer):
            is_learned = labels != IGNORED_LABEL
            shown += ids.tolist()
            learned += ids[is_learned].tolist()
            start = max(is_learned.argmax() - prompt_length, 0)
            window = slice(start, start + maker.length + 1)
            if len(ids[window]) < len(ids):
                faults.add("src_length or max_length cuts off some text")
            if is_learned[window][1:].any():
                samples.append({"input_ids": ids[window][:-1], "labels": labels[window][1:]})
        for fault in faults.union(lost_parts(chat, maker.tokenizer, shown, learned)):
            places[fault].append(chat.where)
    for fault, found in places.items():
        logger.warning(f"In {len(found)} of the chats, {fault}. The first is {found[0]}.")
    if not samples:
        raise ASPError(f"No chat in {text.name} has an answer within {maker.length} tokens.")
    return samples


def _labelled(chat: Chat, tokenizer: PretrainedTokenizerBase) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the chat's ids, beside a copy that has `IGNORED_LABEL` outside the answers.

    Some templates, such as Qwen3's, rewrite earlier answers. Such a turn gets a pair of its own.
    """
    pairs = []
    ids: list[int] = []
    for at in reversed(range(1, len(chat.messages))):
        if chat.messages[at]["role"] != "assistant" or chat.messages[at].get("weight") == 0:
            continue
        prompt = chat_ids(replace(chat, messages=chat.messages[:at]), tokenizer, as_prompt=True)
        turn = chat_ids(replace(chat, messages=chat.messages[: at + 1]), tokenizer)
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


def learn_to_stop(model: PretrainedModel, tokenizer: PretrainedTokenizerBase, samples: list[Sample]) -> None:
    """Add the token that ends the answers in `samples` to those at which the saved `model` stops.

    A base model's template may end a turn with another token than the one that ends its documents.
    """
    # The shortest sample is the least likely to be cut off. Blank space may follow the end of a turn.
    labels = min((sample["labels"] for sample in samples), key=len)
    ends = [index for index in labels.tolist() if index >= 0 and tokenizer.decode([index]).strip()][-1:]
    stops = set(np.ravel(model.generation_config.eos_token_id).tolist()) - {None}
    if tokenizer.decode(ends, skip_special_tokens=True):
        logger.warning("The answers end with no special token, so the tuned model may not stop after them.")
    elif not stops.issuperset(ends):
        # PaddleNLP ignores settings that are marked as a copy of the model's config.
        extras_of(model).generation |= {"eos_token_id": [*ends, *stops], "_from_model_config": False}


def collate_chats(samples: list[Sample], multiple: int) -> Batch:
    """Return a batch with an attention mask, whose length is a multiple of `multiple`."""
    masked = [sample | {"attention_mask": np.ones_like(sample["input_ids"])} for sample in samples]
    return batch_of(masked, multiple)
