"""The parts of `finetune_bert.py`: its flags, its model and data, its scores and its predictions."""

from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import paddle
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import IntervalStrategy, Trainer, TrainerCallback
from paddlenlp.transformers import PretrainedConfig
from tqdm import tqdm

from ..config import flag
from ..data.labels import Example, LabelledData, read_labelled_dataset, read_labelled_files, read_unlabelled
from ..errors import ASPError, parse_number, tell_once
from ..integrations.paddlenlp.run_folder import check_same_inputs, check_same_model
from ..masks.arrays import to_host
from ..models.config import input_names, load_config, longest_input
from ..models.pretrained import load_pretrained
from ..runtime.outputs import predictions
from ..tasks.encoding import shortened
from ..tasks.labels import REGRESSION, SINGLE_LABEL, Classes
from .flags import ScriptArguments
from .heads import is_classifier, load_classifier, problem_type_of
from .launch import model_to_evaluate
from .problems import PROBLEMS, Problem, Relevance

# These would break a line of the predictions. All else in a label stays as it is spelled.
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


@dataclass
class ClassifierArguments:
    """The flags of `finetune_bert.py` for its model and its data.

    Args:
        model_name_or_path: The model to tune. Each field is a flag, and has its help beside its default.
        train_file: The labelled table to tune it on.
    """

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
    """The Trainer's flags, with the defaults of `finetune_bert.py`.

    Args:
        output_dir: The run's folder. The other fields are those of `ASPTrainingArguments`, and those below.
    """

    do_train: bool = flag(True, "If false, take the model in output_dir, if there is one.")
    do_eval: bool | None = flag(None, "Score the validation data. Default: at the end, if there is some.")
    asp_recipe: str = flag("retrain", "retrain adds a sparse phase to the dense run. Or: fixed, sr_ste.")
    asp_start_step: float | None = flag(  # type: ignore[assignment]
        None, "Prune at this step or share of one run, and do not retrain."
    )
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
    """Loads what `finetune_bert.py` gives to its Trainer, after checking that the inputs fit together.

    It has the `model`, its `tokenizer`, its `problem`, and the data sets `train` and `validation`, or None.

    Args:
        task: The model and the data.
        args: The run's other flags.
        checkpoint: The checkpoint that will be resumed, if any.
    """

    def __init__(self, task: ClassifierArguments, args: FinetuningArguments, checkpoint: str | None) -> None:
        # A pair has three special tokens.
        parse_number("max_seq_length", task.max_seq_length, least=4)
        _check_files(task, args)
        trained = None if args.do_train else model_to_evaluate(args)
        if trained:
            task = _with_trained_model(task, trained)
        data = self._load(task, args, checkpoint)
        config = self.model.config
        check_same_model(checkpoint or trained, config)
        config.use_cache = False
        self._length = min(task.max_seq_length, longest_input(config))
        self._inputs = input_names(config)
        if args.metric_for_best_model:
            args.metric_for_best_model = self.problem.metric_named(args.metric_for_best_model)

        if task.test_file:
            train_columns = data.text_columns if data else ()
            self._test = read_unlabelled(task.test_file, task.text_columns, train_columns, task.encoding)
        self.train = self.validation = None
        if data and args.do_train:
            check_same_inputs(args, checkpoint, task.model_name_or_path, data, args.allow_changed_inputs)
            self.train = MapDataset(data.train).map(self._labelled)
        if data and args.do_eval is not False and (task.validation_file or task.dataset_name):
            self.validation = MapDataset(data.validation).map(self._labelled)

    @paddle.no_grad()
    def write_predictions(self, trainer: Trainer, path: Path) -> None:
        """Write a line for each row of the test file. Every rank computes all, which keeps their order."""
        size = trainer.args.per_device_eval_batch_size
        lines = ["index\tprediction\n"]
        self.model.eval()
        starts = range(0, len(self._test), size)
        for start in tqdm(starts, desc="Predicting", disable=trainer.args.disable_tqdm):
            batch = trainer.data_collator(list(map(self._encoded, self._test[start : start + size])))
            with trainer.autocast_smart_context_manager():
                logits = to_host(predictions(self.model(**batch))[0].astype("float32"))
            for index, row in enumerate(logits, start):
                lines.append(f"{index}\t{self.problem.in_words(row).translate(_ESCAPES)}\n")
        if trainer.args.process_index == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(lines), encoding="utf-8")

    def _load(
        self, task: ClassifierArguments, args: FinetuningArguments, checkpoint: str | None
    ) -> LabelledData | None:
        """Set the model, the tokenizer and the problem. Return the data, unless the run only predicts."""
        name = task.model_name_or_path
        config = load_config(name)
        has_head = is_classifier(config) and not task.new_head
        has_teacher = has_head or args.asp_teacher or args.asp_start_step or args.asp_recipe == "retrain"
        if args.asp_distill and not has_teacher:
            raise ASPError(
                "asp_distill would learn from a new, random head: set asp_start_step, or give asp_teacher."
            )
        data = None
        if task.train_file or task.validation_file or task.dataset_name:
            data = _read(task, problem_type_of(config) if has_head else SINGLE_LABEL)
            self.model, self.tokenizer, data = load_classifier(name, data, task.new_head, checkpoint)
        elif has_head:
            self.model, self.tokenizer = load_pretrained(name)
        else:
            raise ASPError(
                f"{name} has no trained head to predict with, and {args.output_dir} holds no model."
            )
        if self.tokenizer is None:
            raise ASPError(f"{name} has no tokenizer files.")

        labels = Classes.of_config(self.model.config).names
        if has_head and not task.problem_type and _is_reranker(load_config(checkpoint or name), data):
            self.problem: Problem = Relevance(labels)
            # As it came. With "regression", the next run would pull its logits to 0 and 1.
            self.model.config.problem_type = None
            tell_once("The task is ranking, by binary cross-entropy.")
        else:
            problem_type = problem_type_of(self.model.config)
            self.problem = PROBLEMS[problem_type](labels)
            tell_once(f"The task is {problem_type.replace('_', ' ')}.")
        return data

    def _encoded(self, texts: tuple[str, ...]) -> dict[str, object]:
        short_texts = [shortened(text, self._length) for text in texts]
        encoded = self.tokenizer.encode(
            *short_texts, max_length=self._length, truncation=True, return_attention_mask=True
        )
        # DistilBERT and MPNet take no segments.
        return {name: encoded[name] for name in encoded if name in self._inputs}

    def _labelled(self, example: Example) -> dict[str, object]:
        return self._encoded(example.texts) | {"labels": self.problem.target(example.label)}


def _with_trained_model(task: ClassifierArguments, trained: str) -> ClassifierArguments:
    """Return the flags of a run that does not train, and takes the model that an earlier one has saved."""
    config = load_config(task.model_name_or_path)
    if is_classifier(config) and not task.new_head:
        check_same_model(trained, config)
    tell_once(f"The model is the one in {trained}.")
    return replace(task, model_name_or_path=trained, new_head=False)


def _is_reranker(config: PretrainedConfig, data: LabelledData | None) -> bool:
    """Return whether a head with one logit, which was not trained as a regression, has labels of 0 and 1."""
    if config.num_labels != 1 or config.problem_type == REGRESSION:
        return False
    return data is None or all(example.label in (0, 1) for example in data.train + data.validation)


def _check_files(task: ClassifierArguments, args: FinetuningArguments) -> None:
    if task.dataset_name:
        is_valid = not (task.train_file or task.validation_file)
    else:
        is_valid = bool(task.train_file) or not args.do_train
    if not is_valid:
        raise ASPError("Give either --train_file and --validation_file, or --dataset_name.")
    if task.dataset_config_name and not task.dataset_name:
        raise ASPError("dataset_config_name needs dataset_name.")
    has_other_work = args.do_train or args.do_predict
    evaluates = args.do_eval or args.evaluation_strategy != IntervalStrategy.NO or not has_other_work
    if evaluates and not (task.validation_file or task.dataset_name):
        raise ASPError("There is nothing to evaluate on: give --validation_file.")
    if args.do_predict != bool(task.test_file):
        raise ASPError("Give --do_predict and --test_file together.")


def _read(task: ClassifierArguments, head_type: str) -> LabelledData:
    """Read the data. `head_type` is the problem type of the model's trained head."""
    columns = task.text_columns, task.label_column
    if task.dataset_name:
        read = partial(read_labelled_dataset, task.dataset_name, task.dataset_config_name, *columns)
    else:
        files = list(filter(None, [task.train_file, task.validation_file]))
        read = partial(read_labelled_files, files[0], files[-1], *columns, task.encoding)
    # Whole numbers are scores to a head for scores. Labels that do not fit get their own error later.
    if head_type != SINGLE_LABEL and not task.problem_type:
        with suppress(ASPError):
            return read(head_type)
    return read(task.problem_type)


class ScoreAroundPruning(TrainerCallback):
    """A callback that measures what pruning costs, before training wins it back.

    The scores go to the Trainer's log, which checkpoints keep.

    Args:
        trainer: A Trainer with an `eval_dataset`.
        problem: Its main metric is measured, unless `metric_for_best_model` names another.
    """

    def __init__(self, trainer: Trainer, problem: Problem) -> None:
        self._trainer = trainer
        self._metric = trainer.args.metric_for_best_model
        if self._metric not in problem.metric_names:
            self._metric = problem.metric_names[0]

    def on_prune_begin(self, *args: object, **kwargs: object) -> None:
        self._measure("dense", "before")

    def on_prune_end(self, *args: object, **kwargs: object) -> None:
        self._measure("pruned", "after")

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """Print the final score beside the dense one, and return `metrics` with those around pruning."""
        logged = ChainMap(*self._trainer.state.log_history)
        name = self._metric
        line = f"{name.capitalize()} at the end: {metrics[f'eval_{name}']:.4f}"
        dense = logged.get(f"asp_dense_{name}")
        if dense is not None:
            line += f" sparse, {dense:.4f} dense"
        print(line)
        scores = {"before": dense, "after": logged.get(f"asp_pruned_{name}")}
        return metrics | {
            f"eval_{name}_{when}_pruning": score for when, score in scores.items() if score is not None
        }

    def _measure(self, model: str, when: str) -> None:
        # Unlike evaluate(), predict() is no event for early stopping.
        value = self._trainer.predict(self._trainer.eval_dataset).metrics[f"test_{self._metric}"]
        self._trainer.log({f"asp_{model}_{self._metric}": value})
        print(f"{self._metric.capitalize()} just {when} pruning: {value:.4f}")
