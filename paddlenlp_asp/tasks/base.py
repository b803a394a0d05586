"""The task of a model that chooses by logits, on which the other tasks build."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from ..masks.arrays import to_host
from ..metadata import config_of
from ..models.config import input_names, is_encoder
from ..parallel.split import ModelSplit
from ..runtime.outputs import real_tokens
from .divergence import divergence, relative_error

Outputs = list[paddle.Tensor]
"""What the model's own `forward` gives: logits or hidden states, or the start and end logits of answers."""
Values = dict[str, np.ndarray]
"""For each measure, its value at each text or token."""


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


class Task:
    """The model chooses a class for a text, a tag for each token, or the start and the end of an answer."""

    measure = "kl"
    """The score that is the distance from the dense model."""
    default_length = 512
    wants_pairs: bool | None = None
    """Whether any two columns of text in a table are a pair. With None, their headings decide."""
    reads_documents = False
    """Whether a long row is cut into several samples, and not cut off."""
    has_small_output = True
    """Whether a student also learns its teacher's last hidden states. From a few logits alone, it forgets."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.config, self.tokenizer = config_of(model), tokenizer
        self._problem = getattr(self.config, "problem_type", None)

    @cached_property
    def reads_sentences(self) -> bool:
        """Whether each line of a plain text is a sample. Otherwise the text is cut into windows."""
        return is_encoder(self.config) or "decoder_input_ids" in input_names(self.config)

    def inputs_for(self, row: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Return the texts or pairs that the model reads for one row of a table."""
        return [row]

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

    def _choice(self, logits: paddle.Tensor) -> paddle.Tensor:
        return (
            logits > 0 if self._problem == "multi_label_classification" else logits.argmax(-1, keepdim=True)
        )
