"""The perplexity of a causal language model."""

import math
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.nn.functional import cross_entropy
from paddlenlp.transformers import AutoModelForCausalLM, PretrainedModel
from tqdm import tqdm

from ..errors import ASPError
from ..models.config import is_encoder, load_config
from ..models.pretrained import load_pretrained
from ..patches.outputs import main_output
from ..pruning.logits import row_chunks

# Beyond it, math.exp overflows.
_LARGEST_LOSS = 700


def load_language_model(name: str, dtype: str) -> tuple[PretrainedModel, Any]:
    if is_encoder(config := load_config(name)):
        kind = config.model_type
        raise ASPError(f"{name} is a {kind} model, and only a causal language model has a perplexity.")
    return load_pretrained(name, AutoModelForCausalLM, dtype=dtype)


@paddle.no_grad()
def perplexity(
    model: PretrainedModel, windows: Iterable[list[int]], expected: int | None = None
) -> dict[str, Any]:
    """Measure how well each token of a window but the first is predicted from those before it."""
    total, tokens, count = 0.0, 0, 0
    for window in tqdm(windows, desc="Evaluating", total=expected, unit=" windows"):
        ids = paddle.to_tensor([window])
        logits: Any = main_output(model(ids, use_cache=False))
        total += summed_loss(logits[0, :-1], ids[0, 1:])
        tokens, count = tokens + len(window) - 1, count + 1
    if not math.isfinite(loss := total / tokens):
        raise ASPError("The model's loss is NaN or infinite.")
    return {"perplexity": perplexity_of(loss), "loss": loss, "tokens": tokens, "windows": count}


def summed_loss(logits: paddle.Tensor, labels: paddle.Tensor) -> float:
    chunks = ((logits[rows].astype("float32"), labels[rows]) for rows in row_chunks(*logits.shape))
    return float(sum(cross_entropy(*chunk, reduction="sum") for chunk in chunks))


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_LOSS))
