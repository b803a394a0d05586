"""A language model's perplexity, and its test on built-in text, which shows what it has forgotten."""

import math
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import files
from itertools import islice, takewhile

import numpy as np
import paddle
from paddlenlp.transformers import PretrainedModel
from tqdm import tqdm

from ..errors import ASPError
from ..files import Json
from ..runtime.outputs import main_output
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
def perplexity(model: PretrainedModel, windows: Iterable[np.ndarray], count: int | None = None) -> Json:
    """Measure how well each token id of a window but the first is predicted from those before it."""
    total = 0.0
    sizes = []
    for window in tqdm(islice(windows, count), desc="Evaluating", total=count, unit=" windows"):
        tokens = tokens_of({"input_ids": window[None]})
        losses = token_losses(main_output(model(tokens.ids, use_cache=False)), tokens)
        total += losses.sum(dtype=float)
        sizes.append(len(losses))
    if not any(sizes):
        raise ASPError("The text is empty, or has only one token.")
    loss = float(total / sum(sizes))
    if not math.isfinite(loss):
        raise ASPError("The model's loss is NaN or infinite.")
    return {"perplexity": perplexity_of(loss), "loss": loss, "tokens": sum(sizes), "windows": len(sizes)}


def general_metrics(task: Generate, model: Runner) -> list[Metric]:
    """Return the perplexity on everyday paragraphs, which no user's text holds."""
    paragraphs = files(__package__).joinpath("general_text.txt").read_text("utf-8").splitlines()
    try:
        maker = SampleMaker(task, None)
        examples = [EncodedExample((text,), maker.of_item((text,))) for text in paragraphs]
    except ASPError:
        # The model has no tokenizer, or one that does not fit it.
        return []
    (losses,) = answers_of(task, examples, model)
    (metric,) = task.metrics(examples, losses, losses)
    return [replace(metric, name=GENERAL, title="Perplexity on general text")]


def general_replies(task: Generate, model: Runner) -> dict[str, str]:
    """Return the likeliest reply to each built-in prompt. The model must have a tokenizer."""
    tokenizer = task.tokenizer
    maker = SampleMaker(task, None)
    new_tokens = min(_NEW_TOKENS, maker.length // 2)
    prompts = _QUESTIONS if tokenizer.chat_template else _BEGINNINGS
    rows = {}
    for prompt in prompts:
        chat = Chat([{"role": "user", "content": prompt}], "A built-in prompt", is_pair=True)
        try:
            rows[prompt] = maker.ids_of_chat(chat, as_prompt=True)[new_tokens - maker.length :]
        except ASPError:
            # The chat template does not take such a prompt.
            return {}
    vocabulary = len(tokenizer)
    for _ in range(new_tokens):
        # Under a causal mask, padding on the right changes nothing.
        logits = model(batch_of([{"input_ids": np.array(ids)} for ids in rows.values()]))[0]
        for at, ids in enumerate(rows.values()):
            ids.append(int(logits[at, len(ids) - 1, :vocabulary].argmax()))
    replies = {}
    for prompt, ids in rows.items():
        reply = takewhile(lambda index: index not in tokenizer.all_special_ids, ids[-new_tokens:])
        replies[prompt] = tokenizer.decode(list(reply))
    return replies
