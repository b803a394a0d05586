"""A language model's perplexity, and what two such models write after the same prompts."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..errors import ASPError
from ..models.config import longest_input
from ..runtime.outputs import main_output
from ..tasks.generate import perplexity_of, token_losses
from .comparison import Batch, predict, tokens_of

_PROMPTS = 3
_PROMPT_TOKENS = 12
_NEW_TOKENS = 16


@paddle.no_grad()
def perplexity(model: PretrainedModel, windows: Iterable[Any], count: int | None = None) -> dict[str, Any]:
    """Measure how well each token id of a window but the first is predicted from those before it."""
    total, tokens, done = 0.0, 0, 0
    for window in tqdm(islice(windows, count), desc="Evaluating", total=count, unit=" windows"):
        batch = tokens_of({"input_ids": window[None]})
        losses = token_losses(main_output(model(batch.ids, use_cache=False)), batch)
        total, tokens, done = total + losses.sum(dtype=float), tokens + len(losses), done + 1
    if not tokens:
        raise ASPError("The text is empty, or has only one token.")
    if not math.isfinite(loss := float(total / tokens)):
        raise ASPError("The model's loss is NaN or infinite.")
    return {"perplexity": perplexity_of(loss), "loss": loss, "tokens": tokens, "windows": done}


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
    models = {"dense": dense, "pruned": pruned}
    return [
        {"prompt": tokenizer.decode(ids)}
        | {name: tokenizer.decode(_greedy(model, ids, room)) for name, model in models.items()}
        for ids in prompts
    ]


def _greedy(model: PretrainedModel, prompt: list[int], room: int) -> list[int]:
    ids = list(prompt)
    while len(ids) < min(len(prompt) + _NEW_TOKENS, room):
        logits = predict(model, {"input_ids": np.array([ids])})[0]
        ids.append(int(logits[0, -1].argmax()))
    return ids[len(prompt) :]
