"""`prune` and then `recover`: GPT-2 on web text, MiniLM as a sentence embedder, and a DistilBERT classifier.

DATA holds web/train.txt, wikitext2/test.txt, python_docs/eval.txt, and sentence_polarity/ with train.csv and
test.csv. No label is used. WORK keeps each stage, so that a run that is started again goes on where it was.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

from harness import report, run_command

# isort: split
import numpy as np

from paddlenlp_asp import compare, load_pretrained
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scoring.comparison import predict, tokens_of
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.batches import in_batches

GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEIGHBOURS = 10


def prune_and_recover(model: str, text: Path, pruned: Path, *calibration: object) -> dict[str, Path]:
    recovered = pruned.with_name(f"{pruned.name}-recovered")
    if not pruned.is_dir():
        run_command("prune", model, "--calibration_file", text, *calibration, "--output_dir", pruned)
    run_command("recover", pruned, "--teacher", model, "--train_file", text, "--output_dir", recovered)
    return {"pruned": pruned, "recovered": recovered}


def gpt2(options: argparse.Namespace) -> None:
    def perplexity(model: object, *more: object) -> float:
        text = ["--text_file", options.data / "wikitext2/test.txt", "--max_seq_length", 1024]
        return json.loads(run_command("eval", model, *text, *more, "--json"))["perplexity"]

    calibration = ["--num_samples", 16, "--max_seq_length", 1024]
    stages = prune_and_recover(GPT2, options.data / "web/train.txt", options.work / "gpt2", *calibration)
    first = perplexity(stages["recovered"], "--num_samples", 16)
    report("gpt2, recovered: perplexity on 16 windows of WikiText-2", first, "", at_most=48)
    for name, model in {"recovered": stages["recovered"], "dense": GPT2}.items() if options.full else ():
        report(f"gpt2, {name}: perplexity on all of WikiText-2", perplexity(model), "")


def gpt2_pruned_alone(options: argparse.Namespace) -> None:
    """The protocol of the published figure for SparseGPT, which is 50.09."""
    pruned, windows = options.work / "gpt2-128", ["--max_seq_length", 1024]
    if not pruned.is_dir():
        text = ["--calibration_file", options.data / "web/train.txt", "--num_samples", 128]
        run_command("prune", GPT2, *text, *windows, "--output_dir", pruned)
    scores = run_command(
        "eval", pruned, "--text_file", options.data / "wikitext2/test.txt", *windows, "--json"
    )
    report(
        "gpt2, pruned on 128 windows: perplexity on WikiText-2",
        json.loads(scores)["perplexity"],
        "",
        at_most=43,
    )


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


def distilbert(options: argparse.Namespace) -> None:
    data = options.data / "sentence_polarity"
    for name, folder in prune_and_recover(
        DISTILBERT, data / "train.csv", options.work / "distilbert"
    ).items():
        scores = compare(DISTILBERT, folder, text_file=data / "test.csv", num_samples=2000)
        report(f"distilbert, {name}: KL divergence from the dense model", scores.kl, "")
        report(f"distilbert, {name}: top-1 agreement", 100 * scores.top1_agreement, "%")


def main() -> None:
    models = {"gpt2": gpt2, "gpt2-128": gpt2_pruned_alone, "minilm": minilm, "distilbert": distilbert}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--full", action="store_true", help="also score all of WikiText-2's test set")
    options = parser.parse_args()
    for name in options.models:
        models[name](options)


if __name__ == "__main__":
    main()
