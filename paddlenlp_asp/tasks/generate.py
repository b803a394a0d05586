"""A causal language model."""

import math

import numpy as np
import paddle
from paddle.nn.functional import cross_entropy

from ..masks.arrays import to_host
from ..runtime.outputs import IGNORED_LABEL
from ..runtime.tensors import row_chunks
from ..texts import Pairing
from .base import Outputs, Task, Tokens, Values
from .metrics import EncodedExample, Metric, ratio

# Beyond it, math.exp overflows.
_LARGEST_LOSS = 700


class Generate(Task):
    """Next-token prediction. An answer is the model's loss at each token."""

    pairing = Pairing.SINGLE
    reads_documents = True
    has_small_output = False
    needs_labels = False
    scored_tokens = 4096

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        return super().compare(dense, pruned, tokens) | {
            "dense_perplexity": token_losses(dense[0], tokens),
            "pruned_perplexity": token_losses(pruned[0], tokens),
        }

    def scores(self, values: Values) -> dict[str, float]:
        means = super().scores(values)
        return means | {name: perplexity_of(loss) for name, loss in means.items() if "perplexity" in name}

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        ends = np.cumsum(to_host(tokens.real).sum(1) - 1)
        return np.split(token_losses(outputs[0], tokens), ends[:-1])

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample:
        """Score the tokens that have a label. In PaddleNLP, the label at a position is the next token."""
        return EncodedExample((), [sample], scored=labels[real][:-1] != IGNORED_LABEL)

    def metrics(
        self, examples: list[EncodedExample], dense: list[np.ndarray], own: list[np.ndarray]
    ) -> list[Metric]:
        rows = np.array([(losses.sum(dtype=float), len(losses)) for losses in own])
        tokens = sum(map(len, own))
        return [Metric("perplexity", "Perplexity", rows, _perplexity_of_rows, tokens, is_cost=True)]

    def change(self, dense: np.ndarray, own: np.ndarray) -> float:
        return (own - dense).sum() / max(len(own), 1)

    def _in_words(self, losses: np.ndarray) -> str:
        return f"Perplexity {perplexity_of(losses.mean()):,.1f}"


def token_losses(logits: paddle.Tensor, tokens: Tokens) -> np.ndarray:
    """Return the loss of each real token but the first of its text, given the tokens before it."""
    rows = logits.reshape([-1, logits.shape[-1]])
    labels = tokens.ids.roll(-1, 1).flatten()
    chunks = [
        to_host(cross_entropy(rows[at].astype("float32"), labels[at], reduction="none"))
        for at in row_chunks(*rows.shape)
    ]
    losses = np.concatenate(chunks).reshape(tokens.ids.shape)
    real = to_host(tokens.real)
    return losses[:, :-1][real[:, :-1] & real[:, 1:]]


def perplexity_of(loss: float) -> float:
    """Return the perplexity of a mean loss. It is finite even for a ruined model."""
    return math.exp(min(loss, _LARGEST_LOSS))


def _perplexity_of_rows(rows: np.ndarray) -> float:
    """Return the perplexity of some texts. Each row has a text's total loss and its number of tokens."""
    return perplexity_of(ratio(rows))
