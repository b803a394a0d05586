"""Finetune a sparse tagger from CoNLL files. It is an ordinary PaddleNLP script, with one callback added.

    python examples/finetune_tagger.py --model_name_or_path google-bert/bert-base-cased \\
        --train_file train.conll --validation_file dev.conll --output_dir out
"""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

# First, because it says what to install if Paddle is missing.
from paddlenlp_asp import scripting

# isort: split
from paddle import nn
from paddlenlp.data import DataCollatorForTokenClassification
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import AutoModelForTokenClassification
from seqeval.metrics import f1_score

from paddlenlp_asp import ASPCallback, ASPError, load_pretrained

Sentence = list[tuple[str, str]]
IGNORED = -100


@dataclass
class TaskArguments:
    model_name_or_path: str
    train_file: str
    validation_file: str
    max_seq_length: int = 128


@dataclass
class Arguments(TrainingArguments):
    do_train: bool = True


def read_conll(name: str) -> list[Sentence]:
    """Each line starts with a word and ends with its tag. A blank line ends a sentence."""
    lines = [line.split() for line in Path(name).read_text(encoding="utf-8-sig").split("\n")]
    if not any(lines) or any(len(line) == 1 for line in lines):
        raise ASPError(f"{name} is no CoNLL file: each line needs a word and its tag.")
    groups = groupby(lines, lambda line: bool(line) and line[0] != "-DOCSTART-")
    return [[(line[0], line[-1]) for line in group] for is_sentence, group in groups if is_sentence]


def encode(sentence: Sentence, tokenizer: Any, ids_of_tags: dict[str, int], length: int) -> dict[str, Any]:
    ids, labels = [], []
    for at, (word, tag) in enumerate(sentence):
        pieces = tokenizer.encode(" " * bool(at) + word, add_special_tokens=False)["input_ids"]
        ids += pieces
        # A word's tag goes on its first token.
        labels += [ids_of_tags[tag], *[IGNORED] * len(pieces)][: len(pieces)]
    ids = [tokenizer.cls_token_id, *ids[: length - 2], tokenizer.sep_token_id]
    return {
        "input_ids": ids,
        "attention_mask": [1] * len(ids),
        "labels": [IGNORED, *labels[: length - 2], IGNORED],
    }


def main() -> None:
    task, args = scripting.parse_arguments(TaskArguments, Arguments, about=__doc__)
    if args.do_predict or args.do_export or not args.do_train:
        raise ASPError("This example only trains and evaluates: leave out the do_* flags.")
    scripting.set_up(args)
    parts = read_conll(task.train_file), read_conll(task.validation_file)
    tags = sorted({tag for part in parts for sentence in part for _, tag in sentence})
    # A head that is trained already keeps the order of its tags.
    own = [tag for _, tag in sorted(scripting.load_config(task.model_name_or_path).id2label.items())]
    tags = own if set(tags) <= set(own) else tags
    ids_of_tags = {tag: index for index, tag in enumerate(tags)}
    model, tokenizer = load_pretrained(
        task.model_name_or_path,
        AutoModelForTokenClassification,
        id2label=dict(enumerate(tags)),
        label2id=ids_of_tags,
    )
    length = min(task.max_seq_length, scripting.longest_input(model.config))
    train, validation = ([encode(one, tokenizer, ids_of_tags, length) for one in part] for part in parts)

    def entity_f1(prediction: Any) -> dict[str, float]:
        counted = prediction.label_ids != IGNORED
        wanted, found = (
            [[tags[index] for index in row[keep]] for row, keep in zip(rows, counted, strict=True)]
            for rows in (prediction.label_ids, prediction.predictions.argmax(-1))
        )
        return {"f1": f1_score(wanted, found, zero_division=0)}

    trainer = Trainer(
        model=model,
        criterion=nn.CrossEntropyLoss(ignore_index=IGNORED),
        args=args,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        train_dataset=train,
        eval_dataset=validation,
        tokenizer=tokenizer,
        compute_metrics=entity_f1,
        # This is all of the sparse part: train dense, prune, and retrain with the dense model as the teacher.
        callbacks=[ASPCallback(recipe="retrain")],
    )
    trainer.train(resume_from_checkpoint=scripting.checkpoint_to_resume(args))
    trainer.save_model()
    metrics = trainer.evaluate()
    print(f"Entity F1: {metrics['eval_f1']:.4f}")
    trainer.save_metrics("eval", metrics | scripting.report_sparsity(trainer))


if __name__ == "__main__":
    with scripting.short_errors():
        main()
