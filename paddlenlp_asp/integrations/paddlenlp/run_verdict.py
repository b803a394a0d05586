"""The verdict on a Trainer's run: the model just before pruning beside the final one, on the same samples."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import datasets
import numpy as np
import paddle
from paddle import nn
from paddle.io import Dataset
from paddlenlp.trainer.trainer_utils import has_length

from ...files import Json, read_record, write_record
from ...masks.arrays import to_host
from ...metadata import config_owner
from ...models.families import family_of
from ...models.unsplit import unsplit
from ...parallel.split import ModelSplit, mode_without_blocks
from ...runtime.layers import Provide
from ...runtime.outputs import real_tokens
from ...runtime.ranks import fail_together, from_first_rank
from ...runtime.tensors import as_inputs
from ...scoring.comparison import predict
from ...scoring.scores import Runner, answers_of
from ...scoring.verdict import SCORED_ROWS, Reference, Results, Verdict
from ...storage.digest import digest_of, digest_of_arrays
from ...tasks.base import Outputs, Task
from ...tasks.batches import Batch
from ...tasks.metrics import EncodedExample, Metric
from ...training.distillation import Teacher
from .calibration_data import apart_from_training, as_arrays, shuffled
from .pruning_cost import failing_softly

if TYPE_CHECKING:
    from .sparse_run import SparseRun

NEXT_STEP = "Next, train for longer on more varied text, with the dense model as asp_teacher."
_FILE = "asp_dense_results.json"
_TEXT_INPUTS = {"input_ids", "token_type_ids", "attention_mask", "position_ids"}
# A sample has the first, or the other two.
_LABELS = ("labels", "start_positions", "end_positions")


def examples_in(
    task: Task, data: Dataset, collate: Callable[..., object], may_lack_labels: bool = False
) -> list[EncodedExample]:
    """Return random samples of a Trainer's data set, or nothing if the task cannot read them."""
    examples = []
    tokens = 0
    for row in islice(shuffled(data, 0, seed=0), SCORED_ROWS):
        batch = as_arrays(collate([copy.deepcopy(row)]))
        if not (
            isinstance(batch, dict) and "input_ids" in batch and batch.keys() <= {*_TEXT_INPUTS, *_LABELS}
        ):
            return []
        real = to_host(real_tokens(as_inputs(batch), getattr(task.config, "pad_token_id", None)))[0]
        sample = {name: batch[name][0][real] for name in ("input_ids", "token_type_ids") if name in batch}
        if family_of(task.config):
            sample["attention_mask"] = np.ones_like(sample["input_ids"])
        labels = [batch[name][0] for name in _LABELS if name in batch]
        example = None
        if labels:
            example = task.example_of_sample(sample, np.hstack(labels), real)
        elif may_lack_labels:
            example = EncodedExample((" ".join(map(str, sample["input_ids"])),), [sample])
        if example is None:
            return []
        examples.append(example)
        tokens += real.sum()
        if tokens >= task.scored_tokens:
            break
    return examples


def runner_with(model: nn.Layer, weights: Callable[[paddle.Tensor], paddle.Tensor]) -> Runner:
    """Return a function that runs the model on `weights`. Under tensor parallel, a call is collective."""

    def run(batch: Batch) -> Outputs:
        outputs = predict(model, batch, weights)
        split = ModelSplit.of(model).of_logits(model, outputs[0])
        return [split.gathered(output, -1).astype("float32") for output in outputs]

    return run


def results_on(task: Task, examples: list[EncodedExample], model: Runner) -> Results:
    """Score one model on `examples`, and on the general test if its task has one."""
    (answers,) = answers_of(task, examples, model)
    return Results.with_general_test(task, model, task.metrics(examples, answers, answers))


def keep_dense_results(model: nn.Layer, examples: list[EncodedExample], results: Results) -> None:
    """Keep on `model`, which is about to be pruned, what the end of the run compares it with.

    It is plain JSON, because each checkpoint carries it.
    """
    config_owner(model).asp_dense_results = {
        "samples": _digest(examples, results),
        "metrics": [{"rows": metric.rows.tolist(), "chance": metric.chance} for metric in results.metrics],
        "replies": results.replies,
    }


def save_dense_results(model: nn.Layer, checkpoint: Path) -> None:
    """Write what `keep_dense_results` has kept, if anything, into a checkpoint."""
    record = getattr(config_owner(model), "asp_dense_results", None)
    if record:
        write_record(checkpoint / _FILE, record)


def _digest(examples: list[EncodedExample], results: Results) -> str:
    ids = digest_of_arrays(example.samples[0]["input_ids"] for example in examples)
    return digest_of([ids, [(metric.name, len(metric.rows)) for metric in results.metrics]])


class RunVerdict:
    """Judges one run on the Trainer's `eval_dataset`, or else on its training data. It is collective."""

    def __init__(self, run: SparseRun) -> None:
        self._run = run
        self._trainer = run.trainer
        self._owner = config_owner(self._trainer.model)
        checkpoint = self._trainer.asp_resumed_from
        if checkpoint:
            self._owner.asp_dense_results = read_record(Path(checkpoint, _FILE))

    def measure_dense(self) -> None:
        """Score a trained model just before it is pruned. Without labels, the teacher is scored later."""
        if not self._run.sparse.settings.needs_no_labels:
            with failing_softly():
                examples = self._examples()
                keep_dense_results(self._owner, examples, self._results(examples))

    def at_the_end(self) -> Verdict:
        """Compare the final model with the dense one's results, or else with the teacher."""
        with failing_softly():
            obstacle = self._run.task.obstacle()
            if obstacle:
                return Verdict(obstacle)
            record = vars(self._owner).pop("asp_dense_results", None)
            if record:
                return self._against_record(record)
            if self._run.teacher:
                return self._against_teacher(self._run.teacher)
            return Verdict("no trained dense model was measured, as when a model is new or came pruned.")
        return Verdict("the model could not be measured. The warning above gives the cause.")

    def _against_record(self, record: Json) -> Verdict:
        examples = self._examples()
        final = self._results(examples)
        if record["samples"] != _digest(examples, final):
            return Verdict("the dense model was measured on other samples, before the run was resumed.")
        metrics = [
            replace(metric, rows=np.array(saved["rows"]), chance=saved["chance"])
            for metric, saved in zip(final.metrics, record["metrics"], strict=True)
        ]
        return Verdict.between(
            self._run.task, Results(metrics, record["replies"]), final, self._basis(examples)
        )

    def _against_teacher(self, teacher: Teacher) -> Verdict:
        examples = self._examples()
        with apart_from_training(self._trainer), self._trainer.autocast_smart_context_manager():
            reference = Reference(self._run.task, examples, self._runner(teacher.weights.value_of))
            verdict = reference.verdict(self._runner())
        return replace(verdict, basis=self._basis(examples)) if examples else verdict

    def _results(self, examples: list[EncodedExample]) -> Results:
        """Score the model as it is now. Without examples, its score is the Trainer's own loss."""
        if examples:
            with apart_from_training(self._trainer), self._trainer.autocast_smart_context_manager():
                return results_on(self._run.task, examples, self._runner())
        losses = self._run.probe.losses()
        if not losses:
            return Results([])
        return Results([Metric("training_loss", "Loss", np.array(losses), is_cost=True)])

    def _runner(self, weights: Provide | None = None) -> Runner:
        runnable, weights = unsplit(self._run.sparse, weights)
        return runner_with(runnable.model, weights)

    def _basis(self, examples: list[EncodedExample]) -> str:
        """Say in words what the verdict was measured on."""
        basis = "training data, which flatters the model"
        if examples and has_length(self._trainer.eval_dataset):
            basis = f"{len(examples):,} examples of the evaluation data"
        if self._run.task.reads_documents and self._run.task.tokenizer is None:
            basis += ", and without a tokenizer to test what it has forgotten"
        return basis

    def _examples(self) -> list[EncodedExample]:
        """Return the same examples on all ranks, or nothing where only the Trainer's loss can be measured."""
        trainer = self._trainer
        args = trainer.args
        if args.to_static or mode_without_blocks(config_owner(trainer.model)):
            return []
        data = trainer.eval_dataset if has_length(trainer.eval_dataset) else trainer.train_dataset
        examples = []
        with fail_together(), apart_from_training(trainer):
            if args.process_index == 0 and has_length(data):
                # A collator may draw random numbers, and must give the same samples both times.
                paddle.seed(0)
                if isinstance(data, dict):
                    data = next(iter(data.values()))
                if isinstance(data, datasets.Dataset):
                    data = trainer._remove_unused_columns(data)
                examples = examples_in(self._run.task, data, trainer.data_collator, self._run.needs_no_labels)
        return from_first_rank(examples)
