"""A small Llama from scratch through examples/run_pretrain.py: each recipe against dense, and against half.

DATA holds python_docs/train.txt and web/train.txt. Each recipe's rate is chosen with the first seed on the
validation part, and its loss is reported on the test part.
"""

import argparse
import os
from pathlib import Path
from statistics import mean
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from harness import ROOT, report, run_example

MODEL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 2}
RECIPES: dict[str, dict[str, Any]] = {
    "dense": {"asp": False},
    "sr_ste": {"asp_recipe": "sr_ste"},
    "fixed": {"asp_recipe": "fixed"},
    "pruned-halfway": {"asp_recipe": "fixed", "asp_start_step": 0.5},
    # Its blocks have 0.51 of the weights.
    "dense-half": {"asp": False, "hidden_size": 48, "intermediate_size": 124},
}
FIRST_RATE = 0.004


def measure(recipe: str, options: argparse.Namespace) -> None:
    corpus = " ".join(f"1 {options.data / name}/train.txt" for name in ("python_docs", "web"))
    flags = {"input_dir": corpus, "split": "90,5,5", "data_cache": options.work / "cache", "do_predict": True}
    flags |= {"max_steps": options.steps, "warmup_steps": options.steps // 20, "save_strategy": "no"}
    flags |= {"eval_steps": options.steps + 1, "logging_steps": 500} | MODEL | RECIPES[recipe]

    def pretrain(rate: float, seed: int) -> dict[str, float]:
        folder, config = options.work / f"{recipe}-{rate}-{seed}", str(ROOT / "llm_configs/quickstart.json")
        rates = {"learning_rate": rate, "min_learning_rate": rate / 10}
        return run_example("run_pretrain", folder, config, seed=seed, **rates | flags)

    def loss_at(rate: float) -> float:
        return pretrain(rate, options.seeds[0])["eval_loss"]

    rate = FIRST_RATE
    for factor in (2, 0.5):
        while loss_at(rate * factor) < loss_at(rate):
            rate *= factor
    losses = [pretrain(rate, seed)["test_loss"] for seed in options.seeds]
    for seed, loss in zip(options.seeds, losses, strict=True):
        report(f"{recipe}, at a rate of {rate}: test loss with seed {seed}", loss, "")
    report(f"{recipe}: mean test loss", mean(losses), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "work", type=Path, help="keeps the runs, so that those that have finished are skipped"
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()
    for recipe in options.recipes:
        measure(recipe, options)


if __name__ == "__main__":
    main()
