"""MiniLM through examples/finetune_bert.py: sparse against dense, for the same number of steps.

DATA holds train.csv and test.csv. The last 1,000 training rows are kept for tuning, and never trained on.
A sparse run starts from the dense run's checkpoint at the step of pruning: up to there the two are the same.
"""

import argparse
import csv
import statistics
import tempfile
from functools import partial
from pathlib import Path

from harness import report, run_example

HELD_OUT = 1000
# The script's defaults prune halfway.
RECIPES = {
    "recommended": ["--asp_calibration_samples=1024"],
    "magnitude": ["--asp_method=magnitude"],
    "distilled": ["--asp_teacher={dense}"],
}


def hold_out(train: Path, folder: Path) -> tuple[Path, Path]:
    with train.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    paths = folder / "train.csv", folder / "held_out.csv"
    for path, part in zip(paths, (rows[:-HELD_OUT], rows[-HELD_OUT:]), strict=True):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *part])
    return paths


def measure(options: argparse.Namespace, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    train, held_out = hold_out(options.data / "train.csv", work)
    finetune = partial(
        run_example,
        "finetune_bert",
        model_name_or_path="sentence-transformers/all-MiniLM-L6-v2",
        train_file=train,
        validation_file=held_out if options.tune else options.data / "test.csv",
        max_steps=options.steps,
        max_seq_length=64,
    )
    pruned_at, tuning = round(0.5 * options.steps), "-tuning" * options.tune
    for recipe in options.recipes:
        gaps = []
        for seed in options.seeds:
            dense = finetune(folder := work / f"dense-{seed}{tuning}", seed=seed, save_steps=pruned_at)
            start = {"resume_from_checkpoint": folder / f"checkpoint-{pruned_at}", "save_strategy": "no"}
            sparse = finetune(
                work / f"{recipe}-{seed}{tuning}",
                *(flag.format(dense=folder) for flag in RECIPES[recipe]),
                asp=True,
                seed=seed,
                **start,
            )
            report(f"seed {seed}: dense", 100 * dense["eval_accuracy"], "%")
            for moment in ("_before_pruning", "_after_pruning", ""):
                report(
                    f"seed {seed}: {recipe}{moment.replace('_', ' ')}",
                    100 * sparse[f"eval_accuracy{moment}"],
                    "%",
                )
            gaps.append(100 * (dense["eval_accuracy"] - sparse["eval_accuracy"]))
        report(
            f"dense minus {recipe}, mean",
            statistics.mean(gaps),
            "points",
            at_most=0.5 * (recipe == "recommended"),
        )
        report(f"dense minus {recipe}, largest minus smallest", max(gaps) - min(gaps), "points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--tune", action="store_true", help="score on the held-out training rows")
    parser.add_argument("--work", type=Path, help="keep the runs here, and skip those that have finished")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options, options.work or Path(scratch))


if __name__ == "__main__":
    main()
