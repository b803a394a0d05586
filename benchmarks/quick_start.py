"""The time of the README's quick start, against its time in another checkout of this project."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import ROOT, report, seconds

TURNS = 3


def quick_start(checkout: Path) -> None:
    command: list[str | Path] = [
        sys.executable,
        checkout / "examples/run_pretrain.py",
        checkout / "llm_configs/quickstart.json",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run(command, cwd=scratch, env=environment, capture_output=True, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    checkouts = ROOT.resolve(), parser.parse_args().other.resolve()
    turns = [[seconds(partial(quick_start, checkout)) for checkout in checkouts] for _ in range(TURNS)]
    own, other = map(min, zip(*turns, strict=True))
    report("the quick start", own, "s")
    report("the quick start, against the other checkout's", own / other, "x", at_most=1)


if __name__ == "__main__":
    main()
