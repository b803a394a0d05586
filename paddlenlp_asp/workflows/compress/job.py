"""What a run is given: the dense model, the three parts of its text, and the budget."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal

from ...data.examples import Examples
from ...data.samples import Samples
from ...data.text import Part, Text, content_of
from ...errors import ASPError
from ...files import Json
from ...formats.graph import can_be_a_graph
from ...formats.model import check_class
from ...formats.onnx import require_onnx
from ...metadata import model_metadata, settings_of
from ...models.offloaded import load_offloaded
from ...models.source import Name, digest_of_model, find_folder
from ...pruning.prune import calibration_tokens
from ...pruning.sparse_model import SparseModel
from ...runtime.offload import keep_on_device
from ...scoring.comparison import predict
from ...scoring.scores import Runner
from ...scoring.verdict import Reference, Verdict, reference_name
from ...storage.digest import digest_of, digest_of_files
from ...storage.journal import Journal
from ...storage.side_files import side_files_in
from ...tasks import task_of
from ...tasks.batches import tokens_in
from ...tasks.generate import Generate
from ...tasks.metrics import EncodedExample
from ...tasks.own_text import OwnText, can_write
from ...tasks.sample_maker import Sample
from ..common import FailedRun
from ..options import Target
from ..own_text import cannot_write, text_in_place_of
from .budget import needs_more_text
from .earlier_run import WORK

STEP_TOKENS = 1024
_USUAL_BUDGET = 0.01
_MOST_STEPS = 1500
_MOST_PASSES = 30
# Each of the two parts for scoring starts with no more than this, and grows if the budget needs it.
_ROWS = 2000
_TOKENS = 262_144
_TOKENS_OF_A_LANGUAGE_MODEL = 16_384


@dataclass(frozen=True)
class Data:
    """The user's texts, and how much of them to read. A run goes on only with the same ones."""

    text: Text | None
    labelled: Text | None = None
    label_column: str | None = None
    num_samples: int | None = None
    max_seq_length: int | None = None


@dataclass(frozen=True)
class Goal:
    """What to ship, and at what cost. None is the default. An unfinished run may go on with another goal."""

    format: Literal["onnx", "hf"] | None = None
    target: Target | None = None
    max_loss: float | None = None
    max_steps: int | None = None
    dtype: Literal["float16"] | None = None


@dataclass
class Job:
    """A loaded model, its text in three parts, and the goal with its defaults filled in.

    Building it checks all that can be checked quickly, and writes nothing.

    Attributes:
        wanted: The goal as the user gave it. `goal` has it with the defaults, as the report records it.
        training_text: The part to calibrate and to train on.
        choosing: The part that chooses between the attempts.
        reporting: The part that the report is about.
    """

    model: Name
    data: Data
    wanted: Goal
    output: Path

    def __post_init__(self) -> None:
        self.network, tokenizer = load_offloaded(self.model)
        self.task = task_of(self.network, tokenizer)
        if self.task.obstacle():
            raise ASPError(
                f"{self.model} cannot be scored: {self.task.obstacle()} `prune` works all the same."
            )
        self._choose_format()
        self.budget = self.wanted.max_loss
        if self.budget is None and not isinstance(self.task, Generate):
            self.budget = _USUAL_BUDGET
        self.sparse = SparseModel(self.network, settings_of(model_metadata(self.network), {}))
        self.is_pruned = not self.sparse.dense_weights()

        self.inputs = self._describe_inputs()
        self.journal = Journal(self.output / WORK, self.inputs)
        self.own_text = OwnText(self.network, self.task, self.journal.root)
        steps = _MOST_STEPS
        if self.data.text:
            self._split_text(self.data.text)
            steps = math.ceil(_MOST_PASSES * tokens_in(self.samples) / STEP_TOKENS)
        elif not can_write(self.task):
            raise cannot_write("--text_file")
        self.most_steps = self.wanted.max_steps or min(steps, _MOST_STEPS)
        self.goal = asdict(Goal(self.format, self.target, self.budget, self.most_steps, self.wanted.dtype))

    @cached_property
    def calibration(self) -> list[Sample]:
        """The samples to prune on."""
        count = self.data.num_samples
        tokens = math.inf if count else calibration_tokens(self.sparse)
        return self.samples_of(self.training_text).split(count, tokens)[0]

    def write_text(self) -> None:
        """Have the model write the text that the user has not given."""
        self._split_text(text_in_place_of("--text_file", self.own_text))

    def samples_of(self, text: Text) -> Samples:
        """Return `text` as this model reads it."""
        return Samples(text, self.task, self.data.max_seq_length)

    def block_sizes(self) -> dict[str, int]:
        """Return the size of each weight of the blocks' Linear layers, by its name."""
        return {
            entry.name: math.prod(entry.shape)
            for entry in self.sparse.report
            if entry.pruned or re.search("excluded by|not a multiple", str(entry.reason))
        }

    def _choose_format(self) -> None:
        """Set the `format` and the `target`, and check that the model can be exported so."""
        config = self.network.config
        usual: Literal["onnx", "hf"] = "onnx" if can_be_a_graph(config) else "hf"
        self.format = self.wanted.format or usual
        self.target: Target = self.wanted.target or ("tensorrt" if self.wanted.dtype else "cpu")
        check_class(config, self.format)
        if self.format == "onnx":
            require_onnx(None)
        elif self.wanted.target:
            raise ASPError("--target is for an ONNX file, and this model is saved in Hugging Face's format.")

    def _describe_inputs(self) -> Json:
        """Return the digests and the settings that tell this run's work from another's."""
        inputs = {
            "model": digest_of_model(self.model),
            "config": _digest_of_settings(self.model),
            "labels": None,
            "text_file": self.data.text and self.data.text.digest(self.task.pairing),
            "eval_file": None,
            "label_column": self.data.label_column,
            "num_samples": self.data.num_samples,
            "max_seq_length": self.data.max_seq_length,
        }
        if self.data.labelled:
            inputs["labels"] = _digest_of_cells(self.data.labelled)
            inputs["eval_file"] = self.data.labelled.digest(self.task.pairing)
        return inputs

    def _split_text(self, text: Text) -> None:
        """Learn from half of the text and score on its other quarters, unless there is a file to score on."""
        self.text = text
        scored = self.data.labelled or text
        # The size of each of the two parts to score on.
        quarters = 1
        if self.inputs["eval_file"] in (None, self.inputs["text_file"]):
            self.training_text = text.only(Part(range(2, 4)))
        else:
            self._leave_out(scored)
            if self.task.reads_sentences and not self._has_text_to_learn_from():
                # That file holds all of the rows, so only half of it is scored.
                self._leave_out(scored.only(Part(range(2))))
            else:
                quarters = 2
        self.choosing = ScoringText(self, scored.only(Part(range(quarters))))
        self.reporting = ScoringText(self, scored.only(Part(range(quarters, 2 * quarters))))
        if not (self.choosing.examples(1) and self.reporting.examples(1)):
            raise FailedRun(f"{scored.name} has too little text to make two parts to score on.")
        if not self._has_text_to_learn_from():
            raise FailedRun(
                f"{text.name} has too little text to learn from, besides the rows and queries to score on."
            )
        enough = max(calibration_tokens(self.sparse), _MOST_STEPS * STEP_TOKENS / _MOST_PASSES)
        self.samples, _ = self.samples_of(self.training_text).split(tokens=enough)

    def _leave_out(self, scored: Text) -> None:
        """Learn from all of the text but the rows of `scored`."""
        self.training_text = self.text.only(Part(without=self.samples_of(scored).keys()))

    def _has_text_to_learn_from(self) -> bool:
        return len(self.samples_of(self.training_text).first(2)) == 2


class ScoringText:
    """Text that nothing learns from. It is read twice as far for as long as the budget needs more."""

    def __init__(self, job: Job, text: Text) -> None:
        self._job = job
        self._source = Examples(job.samples_of(text), job.data.labelled is not None, job.data.label_column)
        self.examples = cache(self._read_examples)
        self._reference = cache(self._measure_reference)

    @cached_property
    def dense_verdict(self) -> Verdict:
        """The verdict on a model that has lost nothing. It shows what this text can tell at best."""
        return self.judge(None)

    def judge(self, model: Runner | None) -> Verdict:
        """Compare `model` with the job's own, or for None that with itself."""
        size = 1
        while True:
            verdict = self._reference(size).verdict(model)
            size *= 2
            if not needs_more_text(verdict, self._job.budget):
                return verdict
            if len(self.examples(size)) == len(verdict.answers):
                # The text has no more.
                return verdict

    def _read_examples(self, size: int) -> list[EncodedExample]:
        """Return `size` times the usual number of examples, without those that repeat."""
        tokens = _TOKENS_OF_A_LANGUAGE_MODEL if isinstance(self._job.task, Generate) else _TOKENS
        examples = self._source.take(size * _ROWS, size * tokens)
        return list({content_of(example.texts): example for example in examples}.values())

    def _measure_reference(self, size: int) -> Reference:
        network = self._job.network
        with keep_on_device([network]):
            return Reference(
                self._job.task, self.examples(size), partial(predict, network), reference_name(network)
            )


def _digest_of_settings(model: Name) -> str | None:
    """Return a value that changes with the model's config, tokenizer or modules."""
    folder = find_folder(model)
    if folder is None:
        return None
    return digest_of_files([*folder.glob("config.json"), *map(folder.joinpath, side_files_in(folder))])


def _digest_of_cells(text: Text) -> str:
    """Return a value that changes with any cell of a table, and so with its labels."""
    return digest_of([repr((table.classes, list(table.rows()))) for table in text.tables.values()])
