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
from matplotlib.figure import Figure

from paddlenlp_asp import load_pretrained, prune_model
from paddlenlp_asp.cli.perplexity import perplexity
from paddlenlp_asp.scripting.samples import Samples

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


def draw(perplexities: dict[str, float], seconds: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(perplexities["dense"], color="grey", linestyle="--")
    axes.annotate(
        f"dense: {perplexities['dense']:.2f}",
        (0, perplexities["dense"]),
        (0, 4),
        textcoords="offset points",
        color="grey",
    )
    for method in (name for name in perplexities if name != "dense"):
        point = seconds[method] / seconds["dense"], perplexities[method]
        axes.plot(*point, "o", color="#2b6cb0")
        axes.annotate(f"{method}: {point[1]:,.1f}", point, (7, 3), textcoords="offset points")
    axes.set(
        yscale="log", ylim=(6, 3000), xlabel="Pruning time, in dense forward passes", ylabel="Perplexity"
    )
    axes.set(title="SmolLM2-135M at 2:4", xlim=(-0.3, 1.3 * max(seconds.values()) / seconds["dense"]))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--plot", type=Path, help="needs dense among the methods")
    options = parser.parse_args()

    perplexities, seconds = {}, {}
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
        perplexities[method] = perplexity(model, scored)["perplexity"]
        report(f"{method}: perplexity", perplexities[method], "", at_most=TARGETS[method])
        report(f"{method}: time", seconds[method], "s")
    for method, unit, most in [
        ("wanda", "dense", 0),
        ("sparsegpt", "dense", 3.5),
        ("reconstruct", "sparsegpt", 5),
    ]:
        if {method, unit} <= seconds.keys():
            report(f"{method}: time against {unit}", seconds[method] / seconds[unit], "x", at_most=most)
    if options.plot:
        draw(perplexities, seconds, options.plot)


if __name__ == "__main__":
    main()
