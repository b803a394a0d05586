"""A causal language model."""

import math

import numpy as np
import paddle
from paddle.nn.functional import cross_entropy

from ..masks.arrays import to_host
from ..runtime.tensors import row_chunks
from .base import Outputs, Task, Tokens, Values

# Beyond it, math.exp overflows.
_LARGEST_LOSS = 700


class Generate(Task):
    wants_pairs = False
    reads_documents = True
    has_small_output = False

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        losses = {
            "dense_perplexity": token_losses(dense[0], tokens),
            "pruned_perplexity": token_losses(pruned[0], tokens),
        }
        return super().compare(dense, pruned, tokens) | losses

    def scores(self, values: Values) -> dict[str, float]:
        means = super().scores(values)
        return means | {name: perplexity_of(loss) for name, loss in means.items() if "perplexity" in name}


def token_losses(logits: paddle.Tensor, tokens: Tokens) -> np.ndarray:
    """Return the loss of each real token but the first of its text, given the tokens before it."""
    rows, labels = logits.reshape([-1, logits.shape[-1]]), tokens.ids.roll(-1, 1).flatten()
    chunks = (
        cross_entropy(rows[at].astype("float32"), labels[at], reduction="none")
        for at in row_chunks(*rows.shape)
    )
    losses, real = np.concatenate(list(map(to_host, chunks))).reshape(tokens.ids.shape), to_host(tokens.real)
    return losses[:, :-1][real[:, :-1] & real[:, 1:]]


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_LOSS))
