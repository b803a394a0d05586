"""GPT-2 and SmolLM2-135M pruned to 2:4 by each method: the perplexity on two kinds of text, and the time.

DATA holds web/train.txt, python_docs/train.txt, python_docs/eval.txt and wikitext2/test.txt.
Everything runs on one thread, which is all that Paddle's forward pass uses. Times are processor time.
"""

import argparse
import os
import time
from dataclasses import dataclass
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report
from windows import windows_of

# isort: split
from paddlenlp_asp import load_pretrained, prune_model
from paddlenlp_asp.config import METHODS
from paddlenlp_asp.scoring.language_model import perplexity

CALIBRATION_TOKENS, SCORED_WINDOWS = 16384, 16
WIKITEXT = "wikitext2/test.txt"


@dataclass(frozen=True)
class Setup:
    model: str
    length: int
    calibration: str
    similar: str | None
    """A text of the calibration's kind. None takes the windows that follow the calibration's."""
    targets: dict[str, float]


SETUPS = {
    "gpt2": Setup("openai-community/gpt2", 1024, "web/train.txt", None, {"WikiText-2": 55.2}),
    "smollm2": Setup(
        "HuggingFaceTB/SmolLM2-135M",
        512,
        "python_docs/train.txt",
        "python_docs/eval.txt",
        {"similar text": 14.2},
    ),
}


def measure(name: str, method: str, options: argparse.Namespace) -> float:
    """Report the perplexities after `method`, and return its time."""
    setup = SETUPS[name]
    model, tokenizer = load_pretrained(setup.model)

    def windows(file: str, count: int) -> list[list[int]]:
        return windows_of(options.data / file, model, tokenizer, count, setup.length)

    count = CALIBRATION_TOKENS // setup.length
    own = windows(setup.calibration, count + SCORED_WINDOWS)
    start = time.process_time()
    if method != "dense":
        prune_model(model, method=method, calibration=None if method == "magnitude" else own[:count])
    seconds = time.process_time() - start
    if options.keep and method == "reconstruct" and tokenizer is not None:
        model.save_pretrained(str(options.keep / name), safe_serialization=True)
        tokenizer.save_pretrained(str(options.keep / name))
    similar = windows(setup.similar, SCORED_WINDOWS) if setup.similar else own[count:]
    for kind, scored in {"similar text": similar, "WikiText-2": windows(WIKITEXT, SCORED_WINDOWS)}.items():
        most = setup.targets.get(kind, 0) if method == "reconstruct" else 0
        report(
            f"{name}, {method}: perplexity on {kind}",
            perplexity(model, scored)["perplexity"],
            "",
            at_most=most,
        )
    report(f"{name}, {method}: time", seconds, "s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--methods", nargs="+", choices=["dense", *METHODS], default=["dense", *METHODS])
    parser.add_argument("--keep", type=Path, help="save the models that reconstruct gives in this folder")
    options = parser.parse_args()
    for name in options.models:
        seconds = {method: measure(name, method, options) for method in options.methods}
        if {"reconstruct", "sparsegpt"} <= seconds.keys():
            ratio = seconds["reconstruct"] / seconds["sparsegpt"]
            report(f"{name}: reconstruct's time against sparsegpt's", ratio, "x", at_most=2.5)


if __name__ == "__main__":
    main()
