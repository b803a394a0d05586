"""What two language models write after the same prompts."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
from paddlenlp.transformers import PretrainedModel

from ..models.config import longest_input
from .comparison import Batch, predict

_PROMPTS = 3
_PROMPT_TOKENS = 12
_NEW_TOKENS = 16


def continuations(
    dense: PretrainedModel,
    pruned: PretrainedModel,
    tokenizer: Any,
    samples: list[Batch],
    chat_prompts: Iterable[list[int]],
) -> list[dict[str, str]]:
    """Continue the first few chats greedily by each model, or else the starts of the first samples."""
    room = longest_input(dense.config)
    prompts = [ids[-(room // 2) :] for ids in islice(chat_prompts, _PROMPTS) if ids] or [
        sample["input_ids"][: min(_PROMPT_TOKENS, room // 2)].tolist() for sample in samples[:_PROMPTS]
    ]
    return [
        {
            "prompt": tokenizer.decode(ids),
            "dense": tokenizer.decode(_greedy(dense, ids, room)),
            "pruned": tokenizer.decode(_greedy(pruned, ids, room)),
        }
        for ids in prompts
    ]


def _greedy(model: PretrainedModel, prompt: list[int], room: int) -> list[int]:
    ids = list(prompt)
    while len(ids) < min(len(prompt) + _NEW_TOKENS, room):
        logits = predict(model, {"input_ids": np.array([ids])})[0]
        ids.append(int(logits[0, -1].argmax()))
    return ids[len(prompt) :]
