"""`compress` with its default budget and no labels, on four tasks: its claim, beside the loss on other data.

DATA holds sentence_polarity/ with train.csv and test.csv, and web/train.txt, whose last fifth is never given
to `compress`. For the reranker and the embedder, a query is the start of a sentence, and the two sentences
after it count as its relevant passage. The tagger has no labels at all. WORK keeps each run, and
its time so far if it is stopped with Ctrl-C.
"""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report

# isort: split
from sklearn.feature_extraction.text import TfidfVectorizer

from paddlenlp_asp import compare, compress

MODELS = {
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "tagger": "dslim/bert-base-NER",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
}
QUERY_WORDS, CANDIDATES, MOST_QUERIES = 10, 8, 1000


def sentences_in(path: Path) -> list[str]:
    found = re.split(r"(?<=[.!?])\s+", path.read_text(encoding="utf-8"))
    return [sentence for sentence in found if 6 <= len(sentence.split()) <= 40]


def pairs_of(sentences: list[str]) -> list[tuple[str, str]]:
    return [
        (" ".join(sentences[at].split()[:QUERY_WORDS]), " ".join(sentences[at + 1 : at + 3]))
        for at in range(0, len(sentences) - 2, 3)
    ]


def candidates_of(sentences: list[str]) -> list[dict[str, Any]]:
    """Give each query its own passage, and those that a search by words finds first."""
    queries, passages = zip(*pairs_of(sentences), strict=True)
    words = TfidfVectorizer().fit(passages)
    matches = (words.transform(queries) @ words.transform(passages).T).toarray()
    return [
        {"query": query, "passage": passages[other], "label": int(other == at)}
        for at, query in enumerate(queries[:MOST_QUERIES])
        for other in dict.fromkeys([at, *matches[at].argsort()[:-CANDIDATES:-1]])
    ]


def texts_for(task: str, data: Path) -> tuple[Any, Any]:
    """Return the text to give to `compress`, and the separate one."""
    if task == "classifier":
        return data / "sentence_polarity/train.csv", data / "sentence_polarity/test.csv"
    sentences = sentences_in(data / "web/train.txt")
    build: Any = {"tagger": list, "reranker": candidates_of, "embedder": pairs_of}[task]
    cut = len(sentences) * 4 // 5
    return build(sentences[:cut]), build(sentences[cut:])


def measure(task: str, options: argparse.Namespace) -> None:
    (given, separate), output = texts_for(task, options.data), options.work / task
    clock = options.work / f"{task}-seconds.json"
    start = sum(os.times()[:2]) - (json.loads(clock.read_text()) if clock.is_file() else 0)
    try:
        result = compress(MODELS[task], text_file=given, output_dir=output, max_steps=options.max_steps)
    finally:
        options.work.mkdir(parents=True, exist_ok=True)
        clock.write_text(json.dumps(spent := sum(os.times()[:2]) - start))
    print(result, flush=True)
    report(f"{task}: processor time", spent / 60, "min")
    report(f"{task}: sparse share", 100 * result.sparse_share, "%", at_least=75)
    report(f"{task}: claimed loss of {result.metric}", 100 * result.loss, "%", at_most=1)
    most = 100 * max(result.max_loss, result.loss_interval[1])
    labelled = None if task == "tagger" else separate
    file = output / (result.best_attempt or "") / "model.onnx"
    found = compare(MODELS[task], file, text_file=separate, eval_file=labelled, num_samples=4000)
    print(found, flush=True)
    for name in dict.fromkeys([found.metric, result.metric]):
        report(
            f"{task}: loss of {name} on separate data", 100 * found.scores[name]["loss"], "%", at_most=most
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max_steps", type=int, help="A limit on each recovery, for a slow machine.")
    options = parser.parse_args()
    for task in options.tasks:
        measure(task, options)


if __name__ == "__main__":
    main()
