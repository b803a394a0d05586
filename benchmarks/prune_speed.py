"""The `prune` command against NVIDIA Model Optimizer's SparseGPT: the time, and the loss on other text.

DATA holds wikigold/, python_docs/ and wikitext2/. The peer is installed from PyPI into WORK/peer, unless that
environment exists. Both get the same samples, and each time is the processor time of a whole process on one
thread. Then `prune` runs again, on as few samples as should make the two times equal.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from harness import child_seconds, report, run_command
from ladder import read_conll, texts_of
from windows import windows_of

from paddlenlp_asp import compare, load_pretrained
from paddlenlp_asp.config import CALIBRATION_TOKENS
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scoring.language_model import perplexity
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.batches import in_batches

PEER_PACKAGES = ["torch", "transformers", "accelerate", "nvidia-modelopt"]
SCORED_WINDOWS = 16
LENGTH = 512
# Each with the perplexity that `prune` should stay below.
SCORED_TEXTS = {"Python text": ("python_docs/eval.txt", 14.5), "WikiText-2": ("wikitext2/test.txt", 60)}


def tagger_losses(name: str, pruned: Path, data: Path) -> dict[str, float]:
    test = data / "wikigold/test.conll"
    return {
        "loss of F1 by labels": compare(name, pruned, eval_file=test).loss,
        "changed entities": compare(name, pruned, text_file=texts_of(read_conll(test))).changed,
    }


def language_losses(name: str, pruned: Path, data: Path) -> dict[str, float]:
    dense, tokenizer = load_pretrained(name, dtype="float32")
    sparse, _ = load_pretrained(pruned, dtype="float32")
    losses = {}
    for kind, (file, most) in SCORED_TEXTS.items():
        windows = windows_of(data / file, dense, tokenizer, SCORED_WINDOWS, LENGTH)
        before, after = (perplexity(model, windows)["perplexity"] for model in (dense, sparse))
        report(f"{pruned.name}: perplexity on {kind}", after, "", at_most=most * (pruned.name == "prune"))
        losses[f"rise of perplexity on {kind}"] = after / before - 1
    return losses


@dataclass(frozen=True)
class Setup:
    model: str
    text: str
    losses: Callable[[str, Path, Path], dict[str, float]]
    equal_share: float
    """The share of the samples with which `prune` takes about the peer's time."""


SETUPS = {
    "tagger": Setup("dslim/bert-base-NER", "wikigold/train.conll", tagger_losses, 0.38),
    "smollm2": Setup("HuggingFaceTB/SmolLM2-135M", "python_docs/train.txt", language_losses, 0.1),
}


def peer_python(work: Path) -> Path:
    python = work / "peer/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", work / "peer"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return python


def measure(key: str, options: argparse.Namespace, folder: Path) -> None:
    setup = SETUPS[key]
    text = options.data / setup.text
    task = task_of(*load_pretrained(setup.model))
    samples, _ = Samples(Text(text), task, None).split(tokens=CALIBRATION_TOKENS)
    batches = [{name: values.tolist() for name, values in batch.items()} for batch in in_batches(samples)]
    (folder / "batches.json").write_text(json.dumps(batches))

    script = Path(__file__).with_name("peer_sparsegpt.py")
    command = [peer_python(options.work), script, setup.model, folder / "batches.json", folder / "peer"]
    peer_seconds = child_seconds(subprocess.run, command, check=True, capture_output=True)
    peer_losses = setup.losses(setup.model, folder / "peer", options.data)
    report(f"{key}, the peer: time", peer_seconds, "s")
    for name, loss in peer_losses.items():
        report(f"{key}, the peer: {name}", 100 * loss, "%")

    def measure_ours(title: str, most_time: float, most_loss: float, *flags: object) -> None:
        words = ["prune", setup.model, "--calibration_file", text, "--output_dir", folder / title, *flags]
        seconds = child_seconds(run_command, *words)
        report(f"{key}, {title}: time", seconds, "s")
        report(f"{key}, {title}: time against the peer's", seconds / peer_seconds, "x", at_most=most_time)
        for name, loss in setup.losses(setup.model, folder / title, options.data).items():
            report(f"{key}, {title}: {name}", 100 * loss, "%", at_most=100 * most_loss * peer_losses[name])

    measure_ours("prune", 1.7, 0)
    few = math.ceil(setup.equal_share * len(samples))
    measure_ours(f"{few} of {len(samples)} samples", 1, 0.5, "--num_samples", few)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for key in options.models:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            measure(key, options, Path(folder))


if __name__ == "__main__":
    main()
