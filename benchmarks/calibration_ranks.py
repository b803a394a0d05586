"""`prune` on two ranks against one process: the time that calibration takes, and the distance that it leaves.

DATA holds wikigold/ and python_docs/. Each process has one thread, and the times are by the clock, so run it
alone on two cores or more. The whole command also loads, scores and saves, which ranks do not share.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from harness import report
from ranks import is_rank, launch

from paddlenlp_asp import prune
from paddlenlp_asp.files import read_json, write_json
from paddlenlp_asp.pruning import prune as pruning
from paddlenlp_asp.runtime.patching import wrapped
from paddlenlp_asp.workflows.paddle_state import owns_process

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "python_docs/train.txt"),
    "tagger": ("dslim/bert-base-NER", "wikigold/train.conll"),
    "distilgpt2": ("distilbert/distilgpt2", "python_docs/train.txt"),
}


def measure(key: str, data: Path, output: Path) -> None:
    """Prune into `output`, and write the figures beside it."""
    figures = {}

    def timed(calibrate: Callable[..., None], *args: object, **kwargs: object) -> None:
        start = time.perf_counter()
        calibrate(*args, **kwargs)
        figures["calibration"] = time.perf_counter() - start

    name, file = MODELS[key]
    owns_process.set(True)
    start = time.perf_counter()
    with wrapped(pruning, "prune_calibrated", timed):
        result = vars(prune(name, calibration_file=data / file, output_dir=output))
    if result:
        figures["whole command"] = time.perf_counter() - start
        figures["distance"] = result["kl"] if "kl" in result else 1 - result["cosine"]
        write_json(output.with_suffix(".json"), figures)
        report(f"{key}, {output.name}: calibration", figures["calibration"], "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["tagger"])
    parser.add_argument("--output", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = options.data.resolve()
    if is_rank():
        measure(options.models[0], data, options.output)
        return
    for key in options.models:
        with tempfile.TemporaryDirectory() as work:
            launch(__file__, str(data), "--models", key, "--output", f"{work}/two")
            measure(key, data, Path(work, "one"))
            one, two = (read_json(Path(work, f"{ranks}.json")) for ranks in ("one", "two"))
        speed = one["calibration"] / two["calibration"]
        report(f"{key}: speed of calibration, two ranks against one", speed, "x", at_least=1.6)
        report(f"{key}: the same for the whole command", one["whole command"] / two["whole command"], "x")
        report(f"{key}: distance from the dense model, the same", two["distance"] / one["distance"], "x")


if __name__ == "__main__":
    main()
