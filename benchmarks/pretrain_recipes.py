"""The quick start's Llama from scratch: validation loss when dense, with a fixed mask, and with SR-STE."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import ROOT, report, run_example

RECIPES = {"dense": "--asp=false", "fixed": "--asp_recipe=fixed", "sr_ste": "--asp_recipe=sr_ste"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to every run.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--tune", action="store_true", help="score on the end of the training part instead")
    options, flags = parser.parse_known_args()
    flags = [str(ROOT / "llm_configs/quickstart.json"), *flags, *["--split=90,5,5"] * options.tune]

    means = {}
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in options.recipes:
            losses = []
            for seed in options.seeds:
                output = Path(scratch, f"{recipe}-{seed}")
                losses.append(
                    run_example(
                        "run_pretrain", output, *flags, RECIPES[recipe], seed=seed, save_strategy="no"
                    )["eval_loss"]
                )
                report(f"{recipe}, seed {seed}: validation loss", losses[-1], "")
            means[recipe] = statistics.mean(losses)
    if {"fixed", "sr_ste"} <= means.keys():
        report("sr_ste against fixed, mean loss", means["sr_ste"] / means["fixed"], "x", at_most=1)


if __name__ == "__main__":
    main()
