"""The parts of `finetune_bert.py`: its flags, its model and data, its scores and its predictions."""

from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import IntervalStrategy, Trainer, TrainerCallback
from tqdm import tqdm

from ..config import flag
from ..errors import ASPError, printable, tell_once
from ..integrations.paddlenlp.run_folder import check_same_inputs, check_same_model
from ..masks.arrays import to_host
from ..models.config import input_names, load_config, longest_input
from ..models.pretrained import load_pretrained
from ..runtime.outputs import predictions
from ..tasks.labels import Classes
from .flags import ScriptArguments
from .heads import load_classifier, problem_type_of
from .labelled_data import Example, LabelledData, read_labelled_dataset, read_labelled_files, read_unlabelled
from .launch import model_to_evaluate
from .problems import PROBLEMS, REGRESSION, SINGLE_LABEL, Problem, Relevance


@dataclass
class ClassifierArguments:
    model_name_or_path: str = flag("", "A PaddleNLP or Hugging Face model: a folder or a hub name.")
    train_file: str | None = flag(None, "CSV, TSV, JSON Lines or Parquet.")
    validation_file: str | None = flag(None, "The same, for measuring the model.")
    test_file: str | None = flag(None, "The same, for do_predict. It needs no labels.")
    dataset_name: str | None = flag(None, "Instead of the first two files, a name for datasets.load_dataset.")
    dataset_config_name: str | None = flag(None, "Its subset, such as sst2.")
    text_columns: list[str] | None = flag(None, "One column or a pair. Default: found from the header.")
    label_column: str | None = flag(
        None, "Classes, lists of classes, or scores. Default: found from the header."
    )
    problem_type: str | None = flag(None, f"One of {', '.join(PROBLEMS)}. Default: found from the labels.")
    new_head: bool = flag(False, "Replace the model's trained head, if it has one, with a random one.")
    max_seq_length: int = flag(128, "Longer inputs are cut.")
    encoding: str | None = flag(None, "The files' encoding, such as gb18030. Default: detected.")


@dataclass
class FinetuningArguments(ScriptArguments):
    do_train: bool = flag(True, "If false, take the model in output_dir, if there is one.")
    do_eval: bool | None = flag(None, "Score the validation data. Default: at the end, if there is some.")
    asp_recipe: str = flag("retrain", "retrain adds a sparse phase to the dense run. Or: fixed, sr_ste.")
    asp_start_step: float | None = flag(None, "Prune at this step or share of one run, and do not retrain.")
    num_train_epochs: float = flag(3.0, "Passes over the training data, unless max_steps is given.")
    learning_rate: float = flag(1e-4, "The peak of the schedule.")
    warmup_ratio: float = flag(0.05, "The share of the run that leads up to it.")
    per_device_train_batch_size: int = flag(16, "Examples in a batch.")
    per_device_eval_batch_size: int = flag(64, "Examples in an evaluation batch.")
    logging_steps: int = flag(50, "Steps between log lines.")

    def __post_init__(self) -> None:
        if self.asp_start_step is None:
            self.asp_start_step = 0 if self.asp_recipe == "retrain" else 0.5
        elif self.asp_recipe == "retrain":
            self.asp_recipe = "fixed"
        if self.greater_is_better is None and str(self.metric_for_best_model).endswith("mse"):
            self.greater_is_better: bool | None = False
        super().__post_init__()
        if max(self.tensor_parallel_degree, self.pipeline_parallel_degree, self.sep_parallel_degree) > 1:
            raise ASPError("PaddleNLP's BERT has no tensor or pipeline parallel form: use sharding.")


class Classifier:
    """The `model`, its `tokenizer`, its `problem`, and the data sets `train` and `validation`, or None."""

    def __init__(self, task: ClassifierArguments, args: FinetuningArguments, checkpoint: str | None) -> None:
        _check_files(task, args)
        trained = None if args.do_train else model_to_evaluate(args)
        if trained and not task.new_head and _has_head(task.model_name_or_path):
            check_same_model(trained, load_config(task.model_name_or_path))
        name, new_head = trained or task.model_name_or_path, task.new_head and not trained
        has_head = not new_head and _has_head(name)
        if trained:
            tell_once(f"The model is the one in {trained}.")
        if args.asp_distill and not (
            args.asp_teacher or args.asp_start_step or args.asp_recipe == "retrain" or has_head
        ):
            raise ASPError(
                "asp_distill would learn from a new, random head: set asp_start_step, or give asp_teacher."
            )
        if data := _read(task, problem_type_of(load_config(name)) if has_head else None):
            self.model, self.tokenizer, data = load_classifier(name, data, new_head, checkpoint)
        elif has_head:
            self.model, self.tokenizer = load_pretrained(name)
            data = LabelledData(Classes(self.model.config).names, [], [], problem_type_of(self.model.config))
        else:
            raise ASPError(
                f"{name} has no trained head to predict with, and {args.output_dir} holds no model."
            )
        if self.tokenizer is None:
            raise ASPError(f"{task.model_name_or_path} has no tokenizer files.")
        if has_head and not task.problem_type and _is_reranker(checkpoint or name, data):
            self.problem: Problem = Relevance(data.labels)
            # As it came. With "regression", the next run would pull its logits to 0 and 1.
            self.model.config.problem_type = None
            tell_once("The task is ranking, by binary cross-entropy.")
        else:
            self.problem = PROBLEMS[data.problem_type](data.labels)
            tell_once(f"The task is {data.problem_type.replace('_', ' ')}.")
        if args.metric_for_best_model:
            args.metric_for_best_model = self.problem.metric_named(args.metric_for_best_model)
        check_same_model(checkpoint or trained, self.model.config)
        self._test = (
            read_unlabelled(task.test_file, task.text_columns, data.text_columns, task.encoding)
            if task.test_file
            else []
        )
        if args.do_train:
            check_same_inputs(args, checkpoint, task.model_name_or_path, data, args.allow_changed_inputs)
        self.model.config.use_cache = False
        self._length, self._inputs = (
            min(task.max_seq_length, longest_input(self.model.config)),
            input_names(self.model.config),
        )
        self.train = MapDataset(data.train).map(self._labelled) if args.do_train else None
        has_validation = args.do_eval is not False and (task.validation_file or task.dataset_name)
        self.validation = MapDataset(data.validation).map(self._labelled) if has_validation else None

    @paddle.no_grad()
    def write_predictions(self, trainer: Trainer, path: Path) -> None:
        """Write a line for each row of the test file. Every rank computes all, which keeps their order."""
        size, lines = trainer.args.per_device_eval_batch_size, ["index\tprediction"]
        self.model.eval()
        for start in tqdm(
            range(0, len(self._test), size), desc="Predicting", disable=trainer.args.disable_tqdm
        ):
            batch = trainer.data_collator(list(map(self._encoded, self._test[start : start + size])))
            with trainer.autocast_smart_context_manager():
                logits = to_host(predictions(self.model(**batch))[0].astype("float32"))
            lines += [
                f"{at}\t{printable(self.problem.in_words(row))}" for at, row in enumerate(logits, start)
            ]
        if trainer.args.process_index == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _encoded(self, texts: tuple[str, ...]) -> dict[str, Any]:
        encoded = self.tokenizer.encode(
            *texts, max_length=self._length, truncation=True, return_attention_mask=True
        )
        # DistilBERT and MPNet take no segments.
        return {name: encoded[name] for name in encoded if name in self._inputs}

    def _labelled(self, example: Example) -> dict[str, Any]:
        return self._encoded(example.texts) | {"labels": self.problem.target(example.label)}


def _has_head(name: str) -> bool:
    return any("SequenceClassification" in kind for kind in load_config(name).architectures or ())


def _is_reranker(name: str, data: LabelledData) -> bool:
    """Return whether a head with one logit, which was not trained as a regression, has labels of 0 and 1."""
    config, labels = load_config(name), {example.label for example in data.train + data.validation}
    return config.num_labels == 1 and config.problem_type != REGRESSION and labels <= {0, 1}


def _check_files(task: ClassifierArguments, args: FinetuningArguments) -> None:
    has_files, evaluates = (
        task.train_file or task.validation_file,
        args.do_eval or args.evaluation_strategy != IntervalStrategy.NO,
    )
    if (task.dataset_name and has_files) or (args.do_train and not (task.train_file or task.dataset_name)):
        raise ASPError("Give either --train_file and --validation_file, or --dataset_name.")
    if task.dataset_config_name and not task.dataset_name:
        raise ASPError("dataset_config_name needs dataset_name.")
    if not (task.validation_file or task.dataset_name) and (
        evaluates or not (args.do_train or args.do_predict)
    ):
        raise ASPError("There is nothing to evaluate on: give --validation_file.")
    if args.do_predict != bool(task.test_file):
        raise ASPError("Give --do_predict and --test_file together.")


def _read(task: ClassifierArguments, of_head: str | None) -> LabelledData | None:
    columns, files = (
        (task.text_columns, task.label_column),
        [file for file in (task.train_file, task.validation_file) if file],
    )

    def read_as(kind: str | None) -> LabelledData | None:
        if task.dataset_name:
            return read_labelled_dataset(task.dataset_name, task.dataset_config_name, *columns, kind)
        return read_labelled_files(files[0], files[-1], *columns, task.encoding, kind) if files else None

    # Whole numbers are scores to a head for scores. Labels that do not fit get their own error later.
    if of_head not in (None, SINGLE_LABEL) and not task.problem_type:
        with suppress(ASPError):
            return read_as(of_head)
    return read_as(task.problem_type)


class ScoreAroundPruning(TrainerCallback):
    """Measures what pruning costs before training wins it back. Checkpoints keep the Trainer's log."""

    def __init__(self, trainer: Trainer, problem: Problem) -> None:
        chosen = trainer.args.metric_for_best_model
        self._trainer, self._metric = (
            trainer,
            chosen if chosen in problem.metric_names else problem.metric_names[0],
        )

    def on_prune_begin(self, *args: Any, **kwargs: Any) -> None:
        self._measure("dense", "before")

    def on_prune_end(self, *args: Any, **kwargs: Any) -> None:
        self._measure("pruned", "after")

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """Print the final score beside the dense one, and return `metrics` with those around pruning."""
        logged, name = ChainMap(*self._trainer.state.log_history), self._metric
        keys = {"before": f"asp_dense_{name}", "after": f"asp_pruned_{name}"}
        beside = f" sparse, {logged[keys['before']]:.4f} dense" if keys["before"] in logged else ""
        print(f"{name.capitalize()} at the end: {metrics[f'eval_{name}']:.4f}{beside}")
        return metrics | {
            f"eval_{name}_{when}_pruning": logged[key] for when, key in keys.items() if key in logged
        }

    def _measure(self, model: str, when: str) -> None:
        # Unlike evaluate(), predict() is no event for early stopping.
        value = self._trainer.predict(self._trainer.eval_dataset).metrics[f"test_{self._metric}"]
        self._trainer.log({f"asp_{model}_{self._metric}": value})
        print(f"{self._metric.capitalize()} just {when} pruning: {value:.4f}")
