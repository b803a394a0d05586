"""MiniLM through examples/finetune_bert.py: `--asp true` against dense, and against dense for as long.

DATA holds train.csv and test.csv. The last 1,000 training rows are kept for tuning, and never trained on.
A sparse run goes on from the dense run's last checkpoint: up to there the two are the same.
"""

import argparse
import csv
import os
from pathlib import Path
from statistics import mean
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report, run_example

HELD_OUT = 1000


def without_held_out(train: Path, path: Path) -> Path:
    with train.open(newline="", encoding="utf-8") as source, path.open("w", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(list(csv.reader(source))[:-HELD_OUT])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "work", type=Path, help="keeps the runs, so that those that have finished are skipped"
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--dense_only", action="store_true", help="skip the sparse and the longer runs")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    work, steps, seeds = options.work, options.steps, options.seeds
    work.mkdir(parents=True, exist_ok=True)
    task = {"model_name_or_path": options.model, "validation_file": options.data / "test.csv"}
    task |= {"train_file": without_held_out(options.data / "train.csv", work / "train.csv")}

    def finetune(name: str, seed: int, **flags: Any) -> dict[str, float]:
        folder = work / f"{name}-{seed}"
        results = run_example("finetune_bert", folder, seed=seed, max_seq_length=64, **task, **flags)
        report(f"seed {seed}: {name}", 100 * results["eval_accuracy"], "%")
        return results

    dense, sparse = [finetune("dense", seed, max_steps=steps, save_steps=steps) for seed in seeds], []
    if options.dense_only:
        return
    for seed in seeds:
        end = work / f"dense-{seed}/checkpoint-{steps}"
        sparse.append(finetune("sparse", seed, max_steps=steps, asp=True, resume_from_checkpoint=end))
        report(f"seed {seed}: just after pruning", 100 * sparse[-1]["eval_accuracy_after_pruning"], "%")

    def mean_of(runs: list[dict[str, float]], key: str = "eval_accuracy") -> float:
        return mean(run[key] for run in runs)

    ratio = 1 + mean_of(sparse, "seconds") / mean_of(dense, "seconds")
    report("dense minus sparse, mean", 100 * (mean_of(dense) - mean_of(sparse)), "points", at_most=0.3)
    report("the sparse run's time against the dense run's", ratio, "x", at_most=5)
    longer = [finetune("dense-for-as-long", seed, max_steps=round(ratio * steps)) for seed in seeds]
    report("dense for as long minus sparse, mean", 100 * (mean_of(longer) - mean_of(sparse)), "points")


if __name__ == "__main__":
    main()
