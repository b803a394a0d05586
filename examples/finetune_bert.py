"""Finetune a BERT classifier on sentences or pairs: dense, then pruned to N:M, then retrained.

    python examples/finetune_bert.py --model_name_or_path sentence-transformers/all-MiniLM-L6-v2 \\
        --train_file train.csv --validation_file dev.csv --output_dir out --asp true
"""

import inspect
import sys
from collections import ChainMap
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
import numpy as np
from paddle import nn
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPError, ASPTrainer, ASPTrainingArguments
from paddlenlp_asp.scripting import Example, flag


@dataclass
class TaskArguments:
    model_name_or_path: str = flag("", "A PaddleNLP or Hugging Face model: a folder or a hub name.")
    train_file: str | None = flag(None, "CSV, TSV, JSON Lines or Parquet.")
    validation_file: str | None = flag(None, "The same, for measuring accuracy.")
    dataset_name: str | None = flag(None, "Instead of files, a name for datasets.load_dataset.")
    dataset_config_name: str | None = flag(None, "Its subset, such as sst2.")
    text_columns: list[str] | None = flag(None, "One column or a pair. Default: found from the header.")
    label_column: str | None = flag(None, "Numbers or words. Default: found from the header.")
    new_head: bool = flag(False, "Replace the model's trained head, if it has one, with a random one.")
    max_seq_length: int = flag(128, "Longer inputs are cut.")
    encoding: str | None = flag(None, "The files' encoding, such as gb18030. Default: detected.")


@dataclass
class FinetuningArguments(ASPTrainingArguments):
    do_train: bool = flag(True, "If false, only evaluate: the model in output_dir, if there is one.")
    allow_changed_inputs: bool = flag(
        False, "Resume even if the base model or the data is not the run's own."
    )
    asp_recipe: str = flag("retrain", "retrain adds a sparse phase to the dense run. Or: fixed, sr_ste.")
    asp_start_step: float | None = flag(None, "Prune at this step or share of one run, and do not retrain.")
    num_train_epochs: float = flag(3.0, "Passes over the training data, unless max_steps is given.")
    learning_rate: float = flag(1e-4, "The peak of the schedule.")
    warmup_ratio: float = flag(0.05, "The share of the run that leads up to it.")
    per_device_train_batch_size: int = flag(16, "Examples in a batch.")
    per_device_eval_batch_size: int = flag(64, "Examples in an evaluation batch.")
    logging_steps: int = flag(50, "Steps between log lines.")
    verbose: bool = flag(False, "Also show PaddleNLP's own notes, such as each file that it saves.")
    disable_tqdm: bool = flag(not sys.stderr.isatty(), "Hide the progress bars, as when writing to a file.")

    def __post_init__(self) -> None:
        if self.asp_start_step is None:
            self.asp_start_step = 0 if self.asp_recipe == "retrain" else 0.5
        elif self.asp_recipe == "retrain":
            self.asp_recipe = "fixed"
        super().__post_init__()


class AccuracyAroundPruning(TrainerCallback):
    """Measures what pruning costs before training wins it back. Checkpoints keep the Trainer's log."""

    def __init__(self, trainer: ASPTrainer) -> None:
        self.trainer = trainer

    def on_prune_begin(self, *args: Any, **kwargs: Any) -> None:
        self.measure("asp_dense_accuracy", "before")

    def on_prune_end(self, *args: Any, **kwargs: Any) -> None:
        self.measure("asp_pruned_accuracy", "after")

    def measure(self, key: str, when: str) -> None:
        # Unlike evaluate(), predict() is no event for early stopping.
        value = self.trainer.predict(self.trainer.eval_dataset).metrics["test_accuracy"]
        self.trainer.log({key: value})
        print(f"Accuracy just {when} pruning: {value:.4f}")

    def metrics(self) -> dict[str, float]:
        logged = ChainMap(*self.trainer.state.log_history)
        keys = {"before": "asp_dense_accuracy", "after": "asp_pruned_accuracy"}
        return {f"eval_accuracy_{when}_pruning": logged[key] for when, key in keys.items() if key in logged}


def read_data(task: TaskArguments) -> Any:
    columns = task.text_columns, task.label_column
    if task.dataset_name and not (task.train_file or task.validation_file):
        return scripting.read_labelled_dataset(task.dataset_name, task.dataset_config_name, *columns)
    if task.train_file and task.validation_file and not task.dataset_name:
        return scripting.read_labelled_files(task.train_file, task.validation_file, *columns, task.encoding)
    raise ASPError("Give either --train_file and --validation_file, or --dataset_name.")


def encode(examples: list[Example], tokenizer: Any, length: int, inputs: set[str]) -> MapDataset:
    def features(example: Example) -> dict[str, Any]:
        encoded = tokenizer.encode(
            *example.texts, max_length=length, truncation=True, return_attention_mask=True
        )
        return {name: encoded[name] for name in encoded if name in inputs} | {"labels": example.label}

    return MapDataset(examples).map(features)


def has_head(name: str) -> bool:
    return any("SequenceClassification" in cls for cls in scripting.load_config(name).architectures or ())


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": float(np.mean(prediction.predictions.argmax(-1) == prediction.label_ids))}


def main() -> None:
    scripting.check_command_line(__file__, required=["model_name_or_path"])
    task, args = scripting.parse_arguments(TaskArguments, FinetuningArguments, about=__doc__)
    if max(args.tensor_parallel_degree, args.pipeline_parallel_degree) > 1:
        raise ASPError("PaddleNLP's BERT has no tensor or pipeline parallel form: use sharding.")
    scripting.set_up(args)
    with scripting.claim_output_dir(args) if args.do_train else nullcontext():
        run(task, args)


def run(task: TaskArguments, args: FinetuningArguments) -> None:
    checkpoint = scripting.checkpoint_to_resume(args) if args.do_train else None
    trained = None if args.do_train else scripting.model_to_evaluate(args)
    new_head = task.new_head and not trained
    model, tokenizer, data = scripting.load_classifier(
        trained or task.model_name_or_path, read_data(task), new_head, checkpoint
    )
    if tokenizer is None:
        raise ASPError(f"{task.model_name_or_path} has no tokenizer files.")
    has_trained_head = not new_head and has_head(trained or task.model_name_or_path)
    trains_dense = args.asp_start_step or args.asp_recipe == "retrain"
    if args.asp_distill and not (args.asp_teacher or trains_dense or has_trained_head):
        raise ASPError(
            "asp_distill would learn from a new, random head: set asp_start_step, or give asp_teacher."
        )
    scripting.check_same_model(checkpoint or trained, model.config)
    if args.do_train:
        scripting.check_same_inputs(
            args, checkpoint, task.model_name_or_path, data, args.allow_changed_inputs
        )
    model.config.use_cache = False
    length = min(task.max_seq_length, scripting.longest_input(model.config))
    # DistilBERT and MPNet take neither segments nor labels.
    inputs = set(inspect.signature(model.forward).parameters)

    trainer = ASPTrainer(
        model=model,
        criterion=None if "labels" in inputs else nn.CrossEntropyLoss(),
        args=args,
        train_dataset=encode(data.train, tokenizer, length, inputs),
        eval_dataset=encode(data.validation, tokenizer, length, inputs),
        tokenizer=tokenizer,
        compute_metrics=accuracy,
    )
    around_pruning = AccuracyAroundPruning(trainer)
    trainer.add_callback(around_pruning)
    if args.do_train:
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
    metrics = trainer.evaluate() | around_pruning.metrics()
    dense = metrics.get("eval_accuracy_before_pruning")
    beside = "" if dense is None else f" sparse, {dense:.4f} dense"
    print(f"Accuracy at the end: {metrics['eval_accuracy']:.4f}{beside}")
    trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
