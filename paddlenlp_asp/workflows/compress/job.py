"""What a run is given: the dense model, the three parts of its text, and the budget."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ...data.examples import Examples
from ...data.samples import Samples
from ...data.text import Text
from ...errors import ASPError
from ...evaluation.comparison import predict
from ...evaluation.scores import Runner, Score, answers_of, scores_of
from ...formats.graph import can_be_a_graph
from ...formats.model import check_class
from ...formats.onnx import require_onnx
from ...metadata import model_metadata, settings_of
from ...models.offloaded import load_offloaded
from ...models.source import Name, digest_of_model
from ...pruning.prune import calibration_tokens
from ...pruning.sparse_model import SparseModel
from ...tasks import task_of
from ...tasks.base import Task
from ...tasks.generate import Generate
from ...tasks.metrics import Example
from ..common import FailedRun

_USUAL_BUDGET = 0.01
# Each of the two parts for scoring has a quarter of the text, but no more than this.
_ROWS, _TOKENS, _TOKENS_OF_A_LANGUAGE_MODEL = 2000, 262_144, 16_384
_MOST_STEPS, _MOST_PASSES = 1500, 30
STEP_TOKENS = 1024


@dataclass(frozen=True)
class Part:
    """Examples that nothing learns from."""

    task: Task
    examples: list[Example]
    dense_model: Runner

    @cached_property
    def dense(self) -> list[Any]:
        return self.answers(self.dense_model)

    @cached_property
    def perfect(self) -> Score:
        """The main score of a model that has lost nothing."""
        return self.scores(self.dense)[0]

    def answers(self, model: Runner) -> list[Any]:
        return answers_of(self.task, self.examples, model)[0]

    def scores(self, answers: list[Any]) -> list[Score]:
        return scores_of(self.task, self.examples, self.dense, answers)


class Job:
    """Building it checks all that can be checked quickly, and writes nothing."""

    def __init__(
        self,
        model: Name,
        text: Text,
        labelled: Text | None,
        label_column: str | None,
        format: str | None,
        target: str | None,
        max_loss: float | None,
        num_samples: int | None,
        max_steps: int | None,
        max_seq_length: int | None,
    ) -> None:
        self.model, self.num_samples, self.max_seq_length = model, num_samples, max_seq_length
        self.network, tokenizer = load_offloaded(model)
        self.task, self.has_labels = task_of(self.network, tokenizer), labelled is not None
        self.format = format or ("onnx" if can_be_a_graph(type(self.network), self.network.config) else "hf")
        check_class(type(self.network), self.network.config, self.format)
        if self.format == "onnx":
            require_onnx(None)
        elif target:
            raise ASPError("--target is for an ONNX file, and this model is saved in Hugging Face's format.")
        self.target = target or "cpu"
        self.budget = max_loss or (None if isinstance(self.task, Generate) else _USUAL_BUDGET)
        self.sparse = SparseModel(self.network, settings_of(model_metadata(self.network), {}))
        self.is_pruned = not self.sparse.dense_weights()

        digests = [one and one.digest(self.task.wants_pairs) for one in (text, labelled)]
        self._split(text, labelled, label_column, is_one_text=digests[1] in (None, digests[0]))
        enough = max(calibration_tokens(self.sparse), _MOST_STEPS * STEP_TOKENS / _MOST_PASSES)
        self.samples = Samples(self.text, self.task, max_seq_length).split(tokens=enough)[0]
        passes = _MOST_PASSES * sum(len(sample["input_ids"]) for sample in self.samples) / STEP_TOKENS
        self.most_steps = max_steps or min(math.ceil(passes), _MOST_STEPS)

        self.inputs: dict[str, Any] = {"model": digest_of_model(model)}
        self.inputs |= {"text_file": digests[0], "eval_file": digests[1], "label_column": label_column}
        self.inputs |= {"num_samples": num_samples, "max_seq_length": max_seq_length}
        self.goal = {
            "format": self.format,
            "target": self.target,
            "max_loss": self.budget,
            "max_steps": self.most_steps,
        }
        """Unlike the `inputs`, it may change when a run goes on."""

    def block_sizes(self) -> dict[str, int]:
        """Return the size of each weight of the blocks' Linear layers, by its name."""
        return {
            entry.name: math.prod(entry.shape)
            for entry in self.sparse.report
            if entry.pruned or any(words in str(entry.reason) for words in ("excluded by", "not a multiple"))
        }

    def _split(self, text: Text, labelled: Text | None, label_column: str | None, is_one_text: bool) -> None:
        source = Samples(labelled or text, self.task, self.max_seq_length)
        tokens = _TOKENS_OF_A_LANGUAGE_MODEL if isinstance(self.task, Generate) else _TOKENS
        examples = Examples(source, self.has_labels, label_column)
        *parts, reserved = examples.in_two_parts(_ROWS, tokens, every=4 if is_one_text else 2)
        self.text = text.without(reserved) if is_one_text or reserved.rows else text
        if not all(parts):
            raise FailedRun(f"{source.text.name} has too little text to make two parts to score on.")
        if len(Samples(self.text, self.task, self.max_seq_length).first(2)) < 2:
            raise FailedRun(
                f"{text.name} has too little text to learn from, besides the rows and queries to score on."
            )
        self.choosing, self.reporting = (
            Part(self.task, part, partial(predict, self.network)) for part in parts
        )
