"""The quick start's Llama: validation loss from scratch when dense, with a fixed mask, and with SR-STE.

`recovered` and `distilled` prune the finished dense model by magnitude, and train it for half as long again.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from harness import ROOT, report, run_example

FROM_SCRATCH = {"dense": "--asp=false", "fixed": "--asp_recipe=fixed", "sr_ste": "--asp_recipe=sr_ste"}
FROM_DENSE = {"recovered": "--asp_distill=false", "distilled": "--asp_distill=true"}


def validation_loss(recipe: str, seed: int, options: argparse.Namespace, work: Path) -> float:
    flags = [str(ROOT / "llm_configs/quickstart.json"), *["--split=90,5,5"] * options.tune]
    train = partial(
        run_example, "run_pretrain", work / f"{recipe}-{seed}", *flags, seed=seed, save_strategy="no"
    )
    if recipe in FROM_SCRATCH:
        return train(FROM_SCRATCH[recipe], max_steps=options.steps)["eval_loss"]
    validation_loss("dense", seed, options, work)
    dense = {"model_name_or_path": work / f"dense-{seed}", "continue_training": True}
    return train(FROM_DENSE[recipe], max_steps=options.steps // 2, **dense)["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--recipes", nargs="+", choices=FROM_SCRATCH | FROM_DENSE, default=list(FROM_SCRATCH | FROM_DENSE)
    )
    parser.add_argument("--tune", action="store_true", help="score on the end of the training part instead")
    options = parser.parse_args()

    means = {}
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in options.recipes:
            losses = [validation_loss(recipe, seed, options, Path(scratch)) for seed in options.seeds]
            means[recipe] = statistics.mean(losses)
            report(f"{recipe}: mean of {', '.join(f'{loss:.3f}' for loss in losses)}", means[recipe], "")
    if {"fixed", "sr_ste"} <= means.keys():
        report("sr_ste against fixed, mean loss", means["sr_ste"] / means["fixed"], "x", at_most=1)


if __name__ == "__main__":
    main()
