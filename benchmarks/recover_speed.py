"""A step of the command `recover`, as a multiple of its limit, in processor time on one thread.

The limit is the step's matrix products at the rate of Paddle's own large product, which is timed before each
step. DATA holds sentence_polarity/train.csv and web/train.txt. WORK keeps the pruned models.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report, run_command

# isort: split
import paddle
from paddle import nn

from paddlenlp_asp import ASPTrainer, cli
from paddlenlp_asp.runtime.patching import wrapped

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "sentence_polarity/train.csv"),
    "distilgpt2": ("distilbert/distilgpt2", "web/train.txt"),
}
SQUARE = 2048


class EnoughStepsError(BaseException):
    """Ends the command, which would take it for a fault of its own if it were an `Exception`."""


def operations(model: nn.Layer, rows: int, length: int) -> int:
    """Count the operations in the products of both models' forward passes and of the backward pass."""
    config = model.config
    width = config.hidden_size
    trained = sum(weight.size for weight in model.parameters() if not weight.stop_gradient)
    attention = 2 * length * width * config.num_hidden_layers
    # The first block's query, key and value pass no gradient on, and the head's own weight gets none.
    for_each_token = 4 * (trained + attention) - 3 * width**2
    if hasattr(model, "lm_head"):
        for_each_token += 3 * width * config.vocab_size
    return 2 * rows * length * for_each_token


def best_rate() -> float:
    """Return the operations a second of a large product."""
    square = paddle.ones([SQUARE, SQUARE])
    start = time.process_time()
    square @ square
    return 2 * SQUARE**3 / (time.process_time() - start)


def measure(name: str, options: argparse.Namespace) -> None:
    dense, text = MODELS[name]
    pruned = options.work / f"{name}-magnitude"
    if not pruned.is_dir():
        run_command("prune", dense, "--method", "magnitude", "--output_dir", pruned)
    starts: list[float] = []
    ends: list[float] = []
    limits: list[float] = []

    def timed(
        step: Callable[..., object], trainer: ASPTrainer, model: nn.Layer, batch: dict, **more: object
    ) -> object:
        """A step lasts until the next begins, so the optimizer and the Trainer's own work count."""
        ends.append(time.process_time())
        if len(starts) > options.steps:
            raise EnoughStepsError
        limits.append(operations(model, *batch["input_ids"].shape) / best_rate())
        starts.append(time.process_time())
        return step(trainer, model, batch, **more)

    with (
        tempfile.TemporaryDirectory() as output,
        wrapped(ASPTrainer, "training_step", timed),
        suppress(EnoughStepsError),
    ):
        inputs = [pruned, "--teacher", dense, "--train_file", options.data / text]
        cli.main(["recover", *map(str, inputs), "--output_dir", output])
    # The first step also makes the optimizer's state.
    times = [end - start for start, end in zip(starts[1:], ends[2:], strict=True)]
    ratios = [spent / limit for spent, limit in zip(times, limits[1:], strict=True)]
    report(f"{name}: a step", median(times), "s")
    report(f"{name}: a step ÷ its limit", median(ratios), "", at_most=1.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
