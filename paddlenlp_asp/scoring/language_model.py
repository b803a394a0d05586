"""A language model's perplexity, and its test on built-in text, which shows what it has forgotten."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from itertools import islice, takewhile
from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..errors import ASPError
from ..runtime.outputs import main_output
from ..tasks.base import Task
from ..tasks.batches import batch_of
from ..tasks.generate import Generate, perplexity_of, token_losses
from ..tasks.metrics import EncodedExample, Metric
from ..tasks.sample_maker import SampleMaker
from ..texts import Chat
from .comparison import tokens_of
from .scores import Runner, answers_of

GENERAL = "general_perplexity"
_QUESTIONS = ("What is the capital of France?", "How many legs does a dog have?", "What do bees make?")
_BEGINNINGS = ("The capital of France is", "A dog is an animal that", "Bees fly from flower to")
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


class GeneralTest:
    """Everyday paragraphs and prompts, which no user's text holds. For other tasks, it is empty."""

    def __init__(self, task: Task) -> None:
        self._task, self._examples, self._prompts = task, list[EncodedExample](), dict[str, list[int]]()
        # The model may have no tokenizer, or one that does not fit it.
        with suppress(ASPError):
            if isinstance(task, Generate):
                self._encode(SampleMaker(task, None))

    def metrics(self, model: Runner) -> list[Metric]:
        if not self._examples:
            return []
        (losses,) = answers_of(self._task, self._examples, model)
        (metric,) = self._task.metrics(self._examples, losses, losses)
        return [replace(metric, name=GENERAL, title="Perplexity on general text")]

    @paddle.no_grad()
    def replies(self, model: Runner) -> dict[str, str]:
        """Return the likeliest tokens after each prompt. All prompts go in one batch."""
        if not self._prompts:
            return {}
        rows, tokenizer = [list(ids) for ids in self._prompts.values()], self._task.tokenizer
        for _ in range(self._new_tokens):
            # Under a causal mask, padding on the right changes nothing.
            logits = model(batch_of([{"input_ids": np.array(ids)} for ids in rows]))[0]
            for at, ids in enumerate(rows):
                ids.append(int(logits[at, len(ids) - 1, : len(tokenizer)].argmax()))
        replies = (
            takewhile(lambda index: index != tokenizer.eos_token_id, ids[-self._new_tokens :]) for ids in rows
        )
        return {
            prompt: tokenizer.decode(list(ids)) for prompt, ids in zip(self._prompts, replies, strict=True)
        }

    def _encode(self, maker: SampleMaker) -> None:
        paragraphs = files(__package__).joinpath("general_text.txt").read_text("utf-8").splitlines()
        self._examples = [EncodedExample((text,), list(maker.of_item((text,)))) for text in paragraphs]
        self._new_tokens = min(_NEW_TOKENS, maker.length // 2)
        for prompt in _QUESTIONS if self._task.tokenizer.chat_template else _BEGINNINGS:
            chat = Chat([{"role": "user", "content": prompt}], "A built-in prompt", is_pair=True)
            self._prompts[prompt] = maker.ids_of_chat(chat, as_prompt=True)[self._new_tokens - maker.length :]
