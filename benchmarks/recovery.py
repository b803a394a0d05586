"""`prune` and then `recover`, without labels: GPT-2, MiniLM as an embedder, and three models with a head.

DATA holds web/, wikitext2/, python_docs/, sentence_polarity/, wikigold/ and cranfield/. A model with a head
gets a short run, in processor time on one thread, and is scored on text that neither command has read.
WORK keeps each stage, so that a run that is started again goes on where it was.
"""

import argparse
import csv
import json
import os
from functools import partial
from pathlib import Path
from statistics import mean

os.environ["OMP_NUM_THREADS"] = "1"

from harness import child_seconds, report, run_command
from ladder import LADDERS, LENGTH, Rows, read_conll

# isort: split
import numpy as np

from paddlenlp_asp import compare, load_pretrained
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scoring.comparison import predict, tokens_of
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.batches import in_batches

GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
# The steps of a short run. The classifier's take about ten minutes.
STEPS = {"classifier": 280, "reranker": 150, "answerer": 100}
GPT2_SAMPLES, GPT2_STEPS = 80, 300
NEIGHBOURS = 10


def prune_and_recover(model: str, text: Path, pruned: Path, *calibration: object) -> dict[str, Path]:
    recovered = pruned.with_name(f"{pruned.name}-recovered")
    if not pruned.is_dir():
        run_command("prune", model, "--calibration_file", text, *calibration, "--output_dir", pruned)
    run_command("recover", pruned, "--teacher", model, "--train_file", text, "--output_dir", recovered)
    return {"pruned": pruned, "recovered": recovered}


def gpt2(options: argparse.Namespace) -> None:
    """On all of WikiText-2's test set, the dense model has 29.95. SparseGPT's published figure is 50.09."""
    text, length = options.data / "web/train.txt", ["--max_seq_length", 1024]
    pruned, recovered = options.work / "gpt2", options.work / "gpt2-recovered"
    steps = ["--max_steps", options.steps or GPT2_STEPS]
    commands = {
        pruned: ["prune", GPT2, "--calibration_file", text, "--num_samples", GPT2_SAMPLES],
        recovered: ["recover", pruned, "--teacher", GPT2, "--train_file", text, *steps],
    }
    minutes = 0.0
    for folder, words in commands.items():
        if not (folder / "config.json").is_file():
            minutes += child_seconds(run_command, *words, *length, "--output_dir", folder) / 60
            report(f"gpt2: the time until the end of {words[0]}", minutes, "min", at_most=90)
    scores = run_command(
        "eval", recovered, "--text_file", options.data / "wikitext2/test.txt", *length, "--json"
    )
    report("gpt2, recovered: perplexity on WikiText-2", json.loads(scores)["perplexity"], "", at_most=40)


def minilm(options: argparse.Namespace) -> None:
    data = options.data / "sentence_polarity"
    texts = {"test sentences": data / "test.csv", "Python text": options.data / "python_docs/eval.txt"}
    stages = prune_and_recover(MINILM, data / "train.csv", options.work / "minilm")
    for kind, text in texts.items():
        dense = embeddings(MINILM, text)
        for name, folder in stages.items():
            own, least = embeddings(folder, text), 0.98 * (name == "recovered" and kind == "test sentences")
            report(f"minilm, {name}: mean cosine on {kind}", (own * dense).sum(1).mean(), "", least)
            kept = mean(
                len(np.intersect1d(*pair)) for pair in zip(neighbours(own), neighbours(dense), strict=True)
            )
            report(f"minilm, {name}: nearest neighbours that stay, on {kind}", 100 * kept / NEIGHBOURS, "%")


def embeddings(name: object, text: Path) -> np.ndarray:
    model, tokenizer = load_pretrained(str(name))
    task = task_of(model, tokenizer)
    batches = in_batches(Samples(Text(text), task, None).take(2000))
    return np.concatenate(
        [task.output(predict(model, batch), tokens_of(batch))[0].numpy() for batch in batches]
    )


def neighbours(vectors: np.ndarray) -> np.ndarray:
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return np.argsort(similarities)[:, -NEIGHBOURS:]


def with_head(task: str, options: argparse.Namespace) -> None:
    ladder, pruned = LADDERS[task](options.data, options.work), options.work / task
    steps = options.steps or STEPS[task]
    if task == "classifier":
        text = options.data / "sentence_polarity/train.csv"
        wikipedia = [{"text": row["text"]} for row in read_conll(options.data / "wikigold/test.conll")]
        others = {
            "test sentences": options.data / "sentence_polarity/test.csv",
            "Wikipedia": written(wikipedia, options.work / "wikipedia.csv"),
        }
    else:
        text = written(ladder.fit, options.work / f"{task}-train.csv")
        others = {"other pairs": written(ladder.report[:600], options.work / f"{task}-test.csv")}
    length = ["--max_seq_length", LENGTH]
    if not pruned.is_dir():
        run_command("prune", ladder.model, "--calibration_file", text, *length, "--output_dir", pruned)
    recovered = options.work / f"{task}-{steps}"
    if not recovered.is_dir():
        settings = [*length, "--max_steps", steps, "--output_dir", recovered]
        words = ["recover", pruned, "--teacher", ladder.model, "--train_file", text, *settings]
        seconds = child_seconds(run_command, *words)
        report(f"{task}: the command's time for {steps} steps", seconds / 60, "min")
    for kind, other in others.items():
        distances = []
        for folder in (pruned, recovered):
            scores = compare(ladder.model, folder, text_file=other, num_samples=2000, max_seq_length=LENGTH)
            distances.append(scores.squared_error if task == "reranker" else scores.kl)
        report(f"{task}: distance on {kind}, before", distances[0], "")
        most = 0.8 * (kind == "test sentences")
        report(f"{task}: distance on {kind}, after ÷ before", distances[1] / distances[0], "", at_most=most)


def written(rows: Rows, path: Path) -> Path:
    """Write the first two columns of `rows`, which have their texts, as a table."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0])[:2], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def main() -> None:
    models = {"gpt2": gpt2, "minilm": minilm}
    models |= {task: partial(with_head, task) for task in STEPS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--steps", type=int, help="of GPT-2, or of a model with a head")
    options = parser.parse_args()
    for name in options.models:
        models[name](options)


if __name__ == "__main__":
    main()
