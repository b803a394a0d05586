"""Finetune a sparse tagger from CoNLL files. It is an ordinary PaddleNLP script, with one callback added.

    python examples/finetune_tagger.py --model_name_or_path google-bert/bert-base-cased \\
        --train_file train.conll --validation_file dev.conll --output_dir out
"""

from dataclasses import dataclass

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
from paddle import nn
from paddlenlp.data import DataCollatorForTokenClassification
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

from paddlenlp_asp import ASPCallback, ASPError

IGNORED = -100


@dataclass
class TaskArguments:
    model_name_or_path: str
    train_file: str
    validation_file: str
    max_seq_length: int = 128
    encoding: str | None = None


@dataclass
class Arguments(TrainingArguments):
    do_train: bool = True
    allow_changed_inputs: bool = False


def encode(
    sentence: scripting.Example, tokenizer: PretrainedTokenizerBase, length: int
) -> dict[str, list[int]]:
    """Return a sentence's inputs, cut off at `length` tokens. A word's tag goes on its first token."""
    room = length - 2
    ids: list[int] = []
    labels = []
    for word, tag in zip(sentence.texts[0].split(), sentence.label, strict=True):
        if len(ids) >= room:
            break
        # Some tokenizers spell a word differently after a space.
        text = scripting.shortened(f" {word}" if ids else word, length)
        pieces = tokenizer.encode(text, add_special_tokens=False)["input_ids"]
        if pieces:
            ids += pieces
            labels += [tag] + [IGNORED] * (len(pieces) - 1)
    ids = [tokenizer.cls_token_id, *ids[:room], tokenizer.sep_token_id]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [IGNORED, *labels[:room], IGNORED]}


def main() -> None:
    task, args = scripting.parse_arguments(TaskArguments, Arguments, about=__doc__)
    if args.do_predict or args.do_export or not args.do_train:
        raise ASPError("This example only trains and evaluates: leave out the do_* flags.")
    if task.max_seq_length < 3:
        raise ASPError("max_seq_length must be at least 3.")
    with scripting.running(args) as checkpoint:
        run(task, args, checkpoint)


def run(task: TaskArguments, args: Arguments, checkpoint: str | None) -> None:
    data = scripting.read_tagged_files(task.train_file, task.validation_file, task.encoding)
    model, tokenizer, data = scripting.load_tagger(task.model_name_or_path, data, checkpoint)
    # This compares all of the data. The callback by itself compares only some samples.
    scripting.check_same_inputs(args, checkpoint, task.model_name_or_path, data, args.allow_changed_inputs)
    length = min(task.max_seq_length, scripting.longest_input(model.config))

    trainer = Trainer(
        model=model,
        criterion=nn.CrossEntropyLoss(ignore_index=IGNORED),
        args=args,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        train_dataset=[encode(sentence, tokenizer, length) for sentence in data.train],
        eval_dataset=[encode(sentence, tokenizer, length) for sentence in data.validation],
        tokenizer=tokenizer,
        compute_metrics=lambda prediction: {"f1": scripting.entity_f1(data.labels, prediction)},
        # This is all of the sparse part: train dense, prune, and retrain with the dense model as the teacher.
        callbacks=[ASPCallback(recipe="retrain")],
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    metrics = trainer.evaluate()
    print(f"Entity F1: {metrics['eval_f1']:.4f}")
    trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
