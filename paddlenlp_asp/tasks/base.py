"""What any task provides. The plain `Task` is that of a model which chooses by logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from ..errors import first_few
from ..masks.arrays import to_host
from ..metadata import config_of
from ..models.config import input_names, is_encoder
from ..parallel.split import ModelSplit
from ..runtime.outputs import real_tokens
from ..texts import Pairing
from .divergence import divergence, relative_error, weighted_mean
from .labels import MULTI_LABEL, Classes, RowError
from .metrics import EncodedExample, Metric, hit_rows, ratio
from .modules import Modules

Outputs = list[paddle.Tensor]
"""What the model's own `forward` gives: logits or hidden states, or the start and end logits of answers."""
Values = dict[str, np.ndarray]
"""For each measure, its value at each text or token."""
Encode = Callable[[tuple[str, ...]], list[dict[str, np.ndarray]]]
"""Returns the samples of a text or a pair."""


@dataclass(frozen=True)
class Tokens:
    """The tokens of a batch. For a model that takes no tokens, both fields are None."""

    ids: paddle.Tensor
    real: paddle.Tensor
    """False for padding."""

    @classmethod
    def in_inputs(cls, inputs: Mapping[str, object], config: PretrainedConfig | None) -> "Tokens":
        """Take the tokens at which the model gives its output: those of its decoder, if it has one."""
        prefix = "" if inputs.get("decoder_input_ids") is None else "decoder_"
        pad_id = getattr(config, "pad_token_id", None)
        return cls(inputs.get(f"{prefix}input_ids"), real_tokens(inputs, pad_id, prefix))

    def match(self, shape: list[int]) -> bool:
        """Return whether a tensor of this shape has one value for each token."""
        return self.real is not None and self.real.shape == shape

    def weights_of(self, states: paddle.Tensor) -> paddle.Tensor:
        """Return 1.0 for each vector of `states`, or 0.0 if it is known to be padding."""
        shape = states.shape[:-1]
        if self.match(shape):
            return self.real.astype("float32")
        return paddle.ones(shape)

    def state_error(self, states: paddle.Tensor, wanted: paddle.Tensor) -> paddle.Tensor:
        """Return the mean relative error of the real tokens' hidden states."""
        return weighted_mean(relative_error(states, wanted), self.weights_of(states))

    def without_padding(self, values: paddle.Tensor) -> np.ndarray:
        """Return the vectors in `values` as rows on the host, without those of padding tokens."""
        rows = to_host(values).reshape(-1, values.shape[-1])
        if self.match(values.shape[:-1]):
            return rows[to_host(self.real).ravel()]
        return rows

    def by_text(self, values: paddle.Tensor) -> list[np.ndarray]:
        """Return each text's part of `values` on the host, without its padding."""
        rows = list(to_host(values, copy=True))
        if values.ndim < 3 or not self.match(values.shape[:2]):
            return rows
        return [row[real] for row, real in zip(rows, to_host(self.real), strict=True)]


class Task:
    """What a model is for: how it reads text, what it learns from a teacher, and how it is scored.

    This class is for a model of no other task, which is scored by how often it chooses as the dense one does.
    A subclass overrides the settings and the methods in which it differs.
    """

    # How it reads a user's text.
    pairing: Pairing = Pairing.EITHER
    reads_documents = False
    """Whether a long row is cut into several samples, and not cut off."""
    ranks_by_query = False
    """Whether the pairs that have the same first text belong together."""
    needs_labels = True
    """Whether a file to score on must have a column of labels."""
    label_headings: tuple[str, ...] = ()
    """The headings of that column, besides the usual ones."""

    # How it learns from a teacher.
    has_small_output = True
    """Whether a student also learns its teacher's last hidden states. From a few logits alone, it forgets."""

    # How it is scored.
    measure = "kl"
    """The score that is the distance from the dense model."""
    scored_tokens = 32_768
    """How much text the verdict at the end of a run reads."""
    change_tolerance = 3
    """Without labels, the share of answers that may change, as a multiple of the budget for the loss."""

    def __init__(
        self, model: nn.Layer, tokenizer: PretrainedTokenizerBase, modules: Modules | None = None
    ) -> None:
        """`tokenizer` is None if the model has none. Give its `modules` if they have been read already."""
        self.config = config_of(model)
        self.tokenizer = tokenizer
        self.modules = modules or Modules(model, tokenizer)
        self._kind = type(model).__name__
        self._problem = getattr(self.config, "problem_type", None)

    def obstacle(self) -> str:
        """Return why the model cannot be scored as what it is, or nothing if it can."""
        if not self.modules.unknown:
            return ""
        return f"this package does not compute {first_few(self.modules.unknown)} of sentence-transformers."

    @cached_property
    def reads_sentences(self) -> bool:
        """Whether each line of a plain text is a sample. Otherwise the text is cut into windows."""
        return is_encoder(self.config) or "decoder_input_ids" in input_names(self.config)

    @cached_property
    def classes(self) -> Classes:
        """The names and ids of the model's classes."""
        return Classes.of_config(self.config)

    def inputs_for(self, row: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Return the texts or pairs that the model reads for one row of a table."""
        return [(self.modules.prompt + row[0], *row[1:])]

    def prepare_for_training(self, ids: np.ndarray, random: np.random.Generator) -> None:
        """Change a sample's ids in place, where the model would learn nothing from plain text."""

    def output(self, outputs: Outputs, tokens: Tokens) -> Outputs:
        """Return what the model's users get from it. An answer cannot start or end in the padding."""
        if len(outputs) != 2 or not tokens.match(outputs[0].shape):
            return outputs
        return [logits + (tokens.real.astype(logits.dtype) - 1) * 1e4 for logits in outputs]

    def distance(self, outputs: Outputs, wanted: Outputs, tokens: Tokens, split: ModelSplit) -> paddle.Tensor:
        """Return the loss that moves a student's `outputs` towards its teacher's."""
        total = 0
        for logits, target in zip(self.output(outputs, tokens), self.output(wanted, tokens), strict=True):
            counted = tokens.real if tokens.match(logits.shape[:-1]) else None
            total = total + divergence(logits, target, counted, self._problem, split)
        return total / len(outputs)

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        """Measure the difference between two models on one batch."""
        agreement = self._choices(dense, tokens) == self._choices(pruned, tokens)
        distance = float(self.distance(pruned, dense, tokens, ModelSplit()))
        return {"kl": np.full(len(agreement), distance), "top1_agreement": agreement}

    def scores(self, values: Values) -> dict[str, float]:
        """Turn the values of all batches into the scores that are reported."""
        return {name: float(found.mean(dtype=float)) for name, found in values.items() if found.size}

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> EncodedExample:
        """Make a row ready for scoring. `label` is None if the text has no labels."""
        if label is not None:
            label = self.read_label(label)
        return EncodedExample(texts, encode(texts), label)

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample | None:
        """Make a Trainer's sample ready for scoring, or return None if only its loss can score it.

        `labels` still have their padding, where `real` is False.
        """
        return None

    def read_label(self, label: str) -> Any:
        """Return the text of a label in the form that `metrics` needs, or raise `RowError`."""
        raise RowError("has a label, but no score with labels is known for this kind of model.")

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        """Return for each sample of a batch the little that `answer` needs."""
        return tokens.by_text(outputs[0].argmax(-1, keepdim=True))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> Any:
        """Return what the model says to an example, given `by_sample` of each of its samples."""
        return np.concatenate(found).ravel()[example.scored]

    def metrics(self, examples: list[EncodedExample], dense: list[Any], own: list[Any]) -> list[Metric]:
        """Score `own` by the labels, or else by the answers `dense`. The first is the main metric."""
        return [Metric("agreement", "Choices that stay", hit_rows(dense, own), ratio, doubt=0)]

    def change(self, dense: Any, own: Any) -> float:
        """Return how far apart two answers are."""
        return np.sum(dense != own)

    def show(self, dense: Any, own: Any) -> tuple[str, str]:
        """Return two answers in words."""
        return self._in_words(dense), self._in_words(own)

    def _in_words(self, answer: Any) -> str:
        return self.tokenizer.decode(answer.tolist())

    def _choices(self, outputs: Outputs, tokens: Tokens) -> np.ndarray:
        """Return a row for each text or real token: its likeliest class, or whether it has each label."""
        choices = []
        for logits in self.output(outputs, tokens):
            chosen = logits > 0 if self._problem == MULTI_LABEL else logits.argmax(-1, keepdim=True)
            choices.append(tokens.without_padding(chosen))
        return np.concatenate(choices)
