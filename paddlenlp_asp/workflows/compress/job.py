"""What a run is given: the dense model, the three parts of its text, and the budget."""

import math
from functools import cache, cached_property, partial
from typing import Any

from ...data.examples import Examples
from ...data.samples import Samples
from ...data.text import Part, Text, content_of
from ...errors import ASPError
from ...formats.graph import can_be_a_graph
from ...formats.model import check_class
from ...formats.onnx import require_onnx
from ...metadata import model_metadata, settings_of
from ...models.offloaded import load_offloaded
from ...models.source import Name, digest_of_model, find_folder
from ...pruning.prune import calibration_tokens
from ...pruning.sparse_model import SparseModel
from ...scoring.comparison import predict
from ...scoring.scores import Runner
from ...scoring.verdict import Reference, Verdict, reference_name
from ...storage.digest import digest_of, digest_of_files
from ...storage.side_files import side_files_in
from ...tasks import task_of
from ...tasks.batches import tokens_in
from ...tasks.generate import Generate
from ...tasks.metrics import EncodedExample
from ..common import FailedRun
from .budget import needs_more_text

_USUAL_BUDGET = 0.01
# Each of the two parts for scoring starts with no more than this, and grows if the budget needs it.
_ROWS, _TOKENS, _TOKENS_OF_A_LANGUAGE_MODEL = 2000, 262_144, 16_384
_MOST_STEPS, _MOST_PASSES = 1500, 30
STEP_TOKENS = 1024


class ScoringText:
    """Text that nothing learns from. It is read twice as far for as long as the budget needs more."""

    def __init__(self, job: "Job", text: Text, label_column: str | None) -> None:
        self._job = job
        self._source = Examples(Samples(text, job.task, job.max_seq_length), job.has_labels, label_column)
        self.examples = cache(self._read)
        self._references = cache(self._measure)

    @cached_property
    def perfect(self) -> Verdict:
        """The verdict on a model that has lost nothing."""
        return self.judge(None)[0]

    def judge(self, model: Runner | None) -> tuple[Verdict, Reference, list[Any]]:
        """Return the verdict on `model`, the reference that it was compared with, and its answers."""
        size = 1
        while True:
            reference = self._references(size)
            verdict, answers = reference.verdict(model)
            size *= 2
            if not needs_more_text(verdict, self._job.budget) or len(self.examples(size)) == len(answers):
                return verdict, reference, answers

    def _read(self, size: int) -> list[EncodedExample]:
        """Return `size` times the usual number of examples, without those that repeat."""
        tokens = _TOKENS_OF_A_LANGUAGE_MODEL if isinstance(self._job.task, Generate) else _TOKENS
        examples = self._source.take(size * _ROWS, size * tokens)
        return list({content_of(example.texts): example for example in examples}.values())

    def _measure(self, size: int) -> Reference:
        job = self._job
        name = reference_name(job.network)
        return Reference(job.task, self.examples(size), partial(predict, job.network), name)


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
        if self.task.obstacle():
            raise ASPError(f"{model} cannot be scored: {self.task.obstacle()} `prune` works all the same.")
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

        digests = [one and one.digest(self.task.pairing) for one in (text, labelled)]
        self._split(text, labelled, label_column, is_one_text=digests[0] == digests[1])
        enough = max(calibration_tokens(self.sparse), _MOST_STEPS * STEP_TOKENS / _MOST_PASSES)
        self.samples = Samples(self.text, self.task, max_seq_length).split(tokens=enough)[0]
        passes = _MOST_PASSES * tokens_in(self.samples) / STEP_TOKENS
        self.most_steps = max_steps or min(math.ceil(passes), _MOST_STEPS)

        self.inputs: dict[str, Any] = {"model": digest_of_model(model), "config": _digest_of_settings(model)}
        self.inputs["labels"] = labelled and _digest_of_cells(labelled)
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
        """Learn from half of the text and score on its other quarters, unless there is a file to score on."""
        self.text, quarters = text.only(Part(range(2, 4))), (range(1), range(1, 2))
        if labelled and not is_one_text:
            self.text, quarters = self._without(text, labelled), (range(2), range(2, 4))
            # Where that file holds all of the rows, only half of it is scored.
            if self.task.reads_sentences and not self._can_learn_from(self.text):
                self.text, quarters = (
                    self._without(text, labelled.only(Part(range(2)))),
                    (range(1), range(1, 2)),
                )
        scored = labelled or text
        self.choosing, self.reporting = (
            ScoringText(self, scored.only(Part(part)), label_column) for part in quarters
        )
        if not (self.choosing.examples(1) and self.reporting.examples(1)):
            raise FailedRun(f"{scored.name} has too little text to make two parts to score on.")
        if not self._can_learn_from(self.text):
            raise FailedRun(
                f"{text.name} has too little text to learn from, besides the rows and queries to score on."
            )

    def _without(self, text: Text, scored: Text) -> Text:
        return text.only(Part(without=Samples(scored, self.task, self.max_seq_length).keys()))

    def _can_learn_from(self, text: Text) -> bool:
        return len(Samples(text, self.task, self.max_seq_length).first(2)) == 2


def _digest_of_settings(model: Name) -> str | None:
    """Return a value that changes with the model's config, tokenizer or modules."""
    folder = find_folder(model)
    if folder is None:
        return None
    return digest_of_files([*folder.glob("config.json"), *map(folder.joinpath, side_files_in(folder))])


def _digest_of_cells(text: Text) -> str:
    """Return a value that changes with any cell of a table, and so with its labels."""
    return digest_of([repr((table.classes, list(table.rows()))) for table in text.tables.values()])
