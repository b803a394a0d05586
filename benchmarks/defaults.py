"""The bare `ASPCallback` against the bare `prune` command: the loss just after pruning, and the time.

DATA holds web/train.txt, python_docs/train.txt and wikitext2/test.txt. WORK keeps each pruned model, so that
a run that is started again goes on where it was.
"""

import argparse
import os
import shutil
import time
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

from harness import child_seconds, report, run_command
from windows import windows_of

# isort: split
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

from paddlenlp_asp import ASPCallback, load_pretrained, prune_model
from paddlenlp_asp.scoring.language_model import perplexity

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "web/train.txt"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "python_docs/train.txt"),
}
LENGTH, SCORED_WINDOWS = 512, 16


class SaveWhenPruned(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_prune_end(self, *_: Any, model: Any, **__: Any) -> None:
        model.save_pretrained(f"{self.folder}.partial")
        shutil.move(f"{self.folder}.partial", self.folder)


def prune_by_callback(name: str, windows: list[list[int]], folder: Path) -> None:
    model = load_pretrained(name)[0]
    data = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in windows]
    args = TrainingArguments(
        f"{folder}-run", device="cpu", max_steps=1, per_device_train_batch_size=2, report_to="none"
    )
    Trainer(
        model=model, args=args, train_dataset=data, callbacks=[ASPCallback, SaveWhenPruned(folder)]
    ).train()


def measure(key: str, data: Path, work: Path) -> None:
    name, file = MODELS[key]
    folders = {way: work / f"{key}-{way}" for way in ("prune", "callback")}
    if not folders["prune"].is_dir():
        words = ["prune", name, "--calibration_file", data / file, "--output_dir", folders["prune"]]
        report(f"{key}, prune: processor time", child_seconds(run_command, *words), "s")
    model, tokenizer = load_pretrained(name)
    own = windows_of(data / file, model, tokenizer, None, LENGTH)
    if not folders["callback"].is_dir():
        start = time.process_time()
        prune_by_callback(name, own[:-SCORED_WINDOWS], folders["callback"])
        report(f"{key}, callback: processor time, with one step", time.process_time() - start, "s")
    wikitext = windows_of(data / "wikitext2/test.txt", model, tokenizer, SCORED_WINDOWS, LENGTH)
    prune_model(model)
    models = {"dense": load_pretrained(name)[0], "magnitude": model}
    models |= {way: load_pretrained(folder)[0] for way, folder in folders.items()}
    for kind, windows in {"the end of the text": own[-SCORED_WINDOWS:], "WikiText-2": wikitext}.items():
        losses = {way: perplexity(pruned, windows)["loss"] for way, pruned in models.items()}
        for way, loss in losses.items():
            report(f"{key}, {way}: loss on {kind}", loss, "")
        ratio = losses["callback"] / losses["prune"]
        report(f"{key}: the callback's against prune's, on {kind}", ratio, "x", at_most=1.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    for key in options.models:
        measure(key, options.data, options.work)


if __name__ == "__main__":
    main()
