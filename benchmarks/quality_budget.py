"""`compress` without labels, on four tasks: its claim, beside the loss by people's labels on other data.

DATA holds sentence_polarity/, wikigold/ and cranfield/. The classifier and the tagger get the training
sentences, the reranker half of the queries with their candidates, and the embedder the passages without any
query. WORK keeps each run, and its time so far if it is stopped with Ctrl-C.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report
from ladder import LADDERS, LENGTH, Ladder, cranfield, read_conll, texts_of

from paddlenlp_asp import compare, compress

# Cranfield's 225 queries cannot tell a smaller loss.
BUDGETS = {"tagger": 0.02, "classifier": 0.01, "reranker": 0.05, "embedder": 0.05}


def text_for(task: str, ladder: Ladder, data: Path) -> Any:
    """Return the text to give to `compress`. It has no labels."""
    if task == "classifier":
        return data / "sentence_polarity/train.csv"
    if task == "tagger":
        return texts_of(read_conll(data / "wikigold/train.conll"))
    if task == "embedder":
        return cranfield(data)[1]
    return [(row["query"], row["passage"]) for row in ladder.fit]


def measure(task: str, options: argparse.Namespace) -> None:
    ladder, budget, output = LADDERS[task](options.data, options.work), BUDGETS[task], options.work / task
    clock = options.work / f"{task}-seconds.json"
    start = sum(os.times()[:2]) - (json.loads(clock.read_text()) if clock.is_file() else 0)
    length = LENGTH if task in ("reranker", "embedder") else None
    try:
        text = text_for(task, ladder, options.data)
        result = compress(
            ladder.model, text_file=text, output_dir=output, max_loss=budget, max_seq_length=length
        )
    finally:
        options.work.mkdir(parents=True, exist_ok=True)
        clock.write_text(json.dumps(spent := sum(os.times()[:2]) - start))
    print(result, flush=True)
    file = output / (result.best_attempt or "") / "model.onnx"
    found = compare(ladder.model, file, eval_file=ladder.report, max_seq_length=length)
    print(found, flush=True)
    report(f"{task}: processor time", spent / 60, "min")
    report(f"{task}: sparse share", 100 * result.sparse_share, "%", at_least=100)
    report(f"{task}: estimated loss", 100 * result.loss, "%", at_most=100 * budget)
    report(f"{task}: loss of {found.metric} by labels", 100 * found.loss, "%", at_most=100 * budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    options = parser.parse_args()
    for task in options.tasks:
        measure(task, options)


if __name__ == "__main__":
    main()
