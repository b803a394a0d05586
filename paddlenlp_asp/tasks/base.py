"""What any task provides. The plain `Task` is that of a model which chooses by logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from ..errors import first_few
from ..masks.arrays import to_host
from ..metadata import config_of
from ..models.config import input_names, is_encoder
from ..parallel.split import ModelSplit
from ..runtime.outputs import real_tokens
from ..texts import Pairing
from .divergence import divergence, relative_error
from .labels import Classes, RowError
from .metrics import EncodedExample, Metric, ratio
from .modules import Modules

Outputs = list[paddle.Tensor]
"""What the model's own `forward` gives: logits or hidden states, or the start and end logits of answers."""
Values = dict[str, np.ndarray]
"""For each measure, its value at each text or token."""
_LONGEST = 512
Encode = Callable[[tuple[str, ...]], list[dict[str, np.ndarray]]]


@dataclass(frozen=True)
class Tokens:
    """The tokens of a batch. `real` is False for padding. A model without tokens has neither."""

    ids: Any
    real: Any

    @classmethod
    def in_inputs(cls, inputs: Mapping[str, Any], config: Any) -> "Tokens":
        """Take the tokens at which the model gives its output: those of its decoder, if it has one."""
        prefix = "" if inputs.get("decoder_input_ids") is None else "decoder_"
        return cls(
            inputs.get(f"{prefix}input_ids"),
            real_tokens(inputs, getattr(config, "pad_token_id", None), prefix),
        )

    def of(self, values: paddle.Tensor) -> paddle.Tensor | None:
        """Return `real` if `values` has a vector for each token, and otherwise None."""
        return self.real if self.real is not None and self.real.shape == values.shape[:-1] else None

    def weights_of(self, states: paddle.Tensor) -> paddle.Tensor:
        """Return 1.0 for each vector of `states`, or 0.0 if it is known to be padding."""
        return paddle.ones(states.shape[:-1]) if self.of(states) is None else self.real.astype("float32")

    def state_error(self, states: paddle.Tensor, wanted: paddle.Tensor) -> paddle.Tensor:
        """Return the mean relative error of the real tokens' hidden states."""
        real = self.weights_of(states)
        return (relative_error(states, wanted) * real).sum() / real.sum().clip(min=1)

    def without_padding(self, values: paddle.Tensor) -> np.ndarray:
        """Return the vectors in `values` as rows on the host, without those of padding tokens."""
        rows = to_host(values).reshape(-1, values.shape[-1])
        return rows if self.of(values) is None else rows[to_host(self.real).ravel()]

    def by_text(self, values: paddle.Tensor) -> list[np.ndarray]:
        """Return each text's part of `values` on the host, without its padding."""
        rows = list(to_host(values, copy=True))
        if self.real is None or self.real.shape != values.shape[:2] or values.ndim < 3:
            return rows
        return [row[real] for row, real in zip(rows, to_host(self.real), strict=True)]


class Task:
    """A model of no other task is scored by how often it chooses what the dense model does."""

    measure = "kl"
    """The score that is the distance from the dense model."""
    pairing: Pairing = Pairing.EITHER
    reads_documents = False
    """Whether a long row is cut into several samples, and not cut off."""
    has_small_output = True
    """Whether a student also learns its teacher's last hidden states. From a few logits alone, it forgets."""
    has_noisy_output = False
    """Whether a few borderline texts decide the error of a batch, as when a text has one class or score."""
    label_headings: tuple[str, ...] = ()
    """The headings of a column of labels, besides the usual ones."""
    needs_labels = True
    """Whether a file to score on must have such a column."""
    ranks_by_query = False
    """Whether the pairs that have the same first text belong together."""
    scored_tokens = 32_768
    """How much text the verdict at the end of a run reads."""
    change_tolerance = 3
    """Without labels, the share of answers that may change, as a multiple of the budget for the loss."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.config, self.tokenizer = config_of(model), tokenizer
        self._kind, self._problem = type(model).__name__, getattr(self.config, "problem_type", None)
        self.modules = Modules(model, tokenizer)
        # Newer folders of sentence-transformers keep their limit with their tokenizer.
        of_tokenizer = (
            getattr(tokenizer, "model_max_length", None)
            if self.modules.settings or self.modules.pooling
            else None
        )
        self.default_length = min(
            self.modules.settings.get("max_seq_length") or of_tokenizer or _LONGEST, _LONGEST
        )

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
        return Classes(self.config)

    def inputs_for(self, row: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Return the texts or pairs that the model reads for one row of a table."""
        return [(self.modules.prompt + row[0], *row[1:])]

    def prepare_for_training(self, ids: np.ndarray, random: np.random.Generator) -> None:
        """Change a sample's ids in place, where the model would learn nothing from plain text."""

    def output(self, outputs: Outputs, tokens: Tokens) -> Outputs:
        """Return what the model's users get from it. An answer cannot start or end in the padding."""
        if tokens.real is None or len(outputs) != 2 or outputs[0].shape != tokens.real.shape:
            return outputs
        return [logits + (tokens.real.astype(logits.dtype) - 1) * 1e4 for logits in outputs]

    def distance(self, outputs: Outputs, wanted: Outputs, tokens: Tokens, split: ModelSplit) -> paddle.Tensor:
        """Return the loss that moves a student's `outputs` towards its teacher's."""
        pairs = zip(self.output(outputs, tokens), self.output(wanted, tokens), strict=True)
        return sum(divergence(*pair, tokens.of(pair[0]), self._problem, split) for pair in pairs) / len(
            outputs
        )

    def compare(self, dense: Outputs, pruned: Outputs, tokens: Tokens) -> Values:
        """Measure the difference between two models on one batch."""
        choices = [
            np.concatenate(
                [tokens.without_padding(self._choice(logits)) for logits in self.output(outputs, tokens)]
            )
            for outputs in (dense, pruned)
        ]
        distance = float(self.distance(pruned, dense, tokens, ModelSplit()))
        return {"kl": np.full(len(choices[0]), distance), "top1_agreement": choices[0] == choices[1]}

    def scores(self, values: Values) -> dict[str, float]:
        """Turn the values of all batches into the scores that are reported."""
        return {name: float(found.mean(dtype=float)) for name, found in values.items() if found.size}

    def example(self, texts: tuple[str, ...], label: str | None, encode: Encode) -> EncodedExample:
        """Make a row ready for scoring. `label` is None if the text has no labels."""
        return EncodedExample(texts, encode(texts), None if label is None else self.read_label(label))

    def example_of_sample(
        self, sample: dict[str, np.ndarray], labels: np.ndarray, real: np.ndarray
    ) -> EncodedExample | None:
        """Make a Trainer's sample ready for scoring, or return None if only its loss can score it.

        `labels` still have their padding, where `real` is False.
        """
        return None

    def read_label(self, label: str) -> Any:
        raise RowError("has a label, but no score with labels is known for this kind of model.")

    def by_sample(self, outputs: Outputs, tokens: Tokens) -> list[np.ndarray]:
        """Return for each sample of a batch the little that `answer` needs."""
        return tokens.by_text(outputs[0].argmax(-1, keepdim=True))

    def answer(self, example: EncodedExample, found: list[np.ndarray]) -> Any:
        """Return what the model says to an example, given `by_sample` of each of its samples."""
        return np.concatenate(found).ravel()

    def metrics(self, examples: list[EncodedExample], dense: list[Any], own: list[Any]) -> list[Metric]:
        """Score `own` by the labels, or else by the answers `dense`. The first is the main metric."""
        rows = [((wanted == found).sum(), len(wanted)) for wanted, found in zip(dense, own, strict=True)]
        return [Metric("agreement", "Choices that stay", np.array(rows), ratio, doubt=0)]

    def change(self, dense: Any, own: Any) -> float:
        """Return how far apart two answers are."""
        return float(np.sum(dense != own))

    def show(self, dense: Any, own: Any) -> tuple[str, str]:
        """Return two answers in words."""
        return self.tokenizer.decode(dense.tolist()), self.tokenizer.decode(own.tolist())

    def _choice(self, logits: paddle.Tensor) -> paddle.Tensor:
        return (
            logits > 0 if self._problem == "multi_label_classification" else logits.argmax(-1, keepdim=True)
        )
