"""MiniLM through examples/finetune_bert.py: sparse against dense, for the same number of steps.

DATA holds train.csv and test.csv. Flags after `--` go to the sparse run.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import report

SCRIPT = Path(__file__).parents[1] / "examples/finetune_bert.py"


def hold_out(train: Path, count: int, folder: Path) -> tuple[Path, Path]:
    with train.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    paths = folder / "train.csv", folder / "held_out.csv"
    for path, part in zip(paths, (rows[:-count], rows[-count:]), strict=True):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *part])
    return paths


def finetune(files: tuple[Path, Path], steps: int, seed: int, flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        settings = {
            "model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
            "train_file": files[0],
            "validation_file": files[1],
            "output_dir": output,
            "max_steps": steps,
            "max_seq_length": 64,
            "seed": seed,
            "save_strategy": "no",
        }
        command = [sys.executable, str(SCRIPT), *(f"--{name}={value}" for name, value in settings.items())]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        return json.loads(Path(output, "eval_results.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--within", type=float, default=1.5, help="the target, in points")
    parser.add_argument(
        "--tune", type=int, default=0, help="score on this many held-out training rows instead"
    )
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    options, sparse_flags = parser.parse_args(words[:cut]), ["--asp=true", *words[cut + 1 :]]

    with tempfile.TemporaryDirectory() as scratch:
        files = options.data / "train.csv", options.data / "test.csv"
        files = hold_out(files[0], options.tune, Path(scratch)) if options.tune else files
        gaps = []
        for seed in options.seeds:
            dense, sparse = (finetune(files, options.steps, seed, flags) for flags in ([], sparse_flags))
            report(f"seed {seed}: dense", 100 * dense["eval_accuracy"], "%")
            for moment in ("_before_pruning", "_after_pruning", ""):
                report(
                    f"seed {seed}: sparse{moment.replace('_', ' ')}",
                    100 * sparse[f"eval_accuracy{moment}"],
                    "%",
                )
            gaps.append(100 * (dense["eval_accuracy"] - sparse["eval_accuracy"]))
    report("dense minus sparse, mean", statistics.mean(gaps), "points", at_most=options.within)


if __name__ == "__main__":
    main()
