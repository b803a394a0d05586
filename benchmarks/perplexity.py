"""SmolLM2-135M pruned to 2:4 by each method: its perplexity, and the time against a dense forward pass.

DATA holds train.txt, whose first 32 windows of 512 tokens calibrate, and eval.txt, whose first 16 are scored.
Everything runs on one thread, which is all that Paddle's forward pass uses. Times are processor time.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report

# isort: split
import paddle

from paddlenlp_asp import load_pretrained, prune_model
from paddlenlp_asp.inputs.samples import Samples
from paddlenlp_asp.training.perplexity import perplexity

TARGETS = {"dense": 0, "magnitude": 0, "wanda": 55, "sparsegpt": 24.8, "reconstruct": 16}
LENGTH, CALIBRATION_WINDOWS, SCORED_WINDOWS = 512, 32, 16


def processor_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


@paddle.no_grad()
def forward(model: paddle.nn.Layer, windows: list[list[int]]) -> None:
    for window in windows:
        model(paddle.to_tensor([window]), use_cache=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", choices=TARGETS, default=list(TARGETS))
    options = parser.parse_args()

    seconds = {}
    for method in options.methods:
        model, tokenizer = load_pretrained(options.model)
        calibration, scored = (
            list(Samples(str(options.data / name)).windows(tokenizer, model.config, count, LENGTH))
            for name, count in (("train.txt", CALIBRATION_WINDOWS), ("eval.txt", SCORED_WINDOWS))
        )
        work = partial(
            prune_model, model, method=method, calibration=None if method == "magnitude" else calibration
        )
        seconds[method] = processor_seconds(
            partial(forward, model, calibration) if method == "dense" else work
        )
        report(f"{method}: perplexity", perplexity(model, scored)["perplexity"], "", at_most=TARGETS[method])
        report(f"{method}: time", seconds[method], "s")
    for method, unit, most in [
        ("wanda", "dense", 0),
        ("sparsegpt", "dense", 3.5),
        ("reconstruct", "sparsegpt", 5),
    ]:
        if {method, unit} <= seconds.keys():
            report(f"{method}: time against {unit}", seconds[method] / seconds[unit], "x", at_most=most)


if __name__ == "__main__":
    main()
