"""Tokenizing and sampling a corpus, against one of ten times the size. Linux only."""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import report

from paddlenlp_asp.data.text import BUILT_IN, Text
from paddlenlp_asp.scripting import Corpus

VOCAB_SIZE = 2048


def measure(path: Path, tokenizer: Any) -> tuple[float, float]:
    """Return the processor seconds, and the peak of resident memory in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    start = time.process_time()
    train, _, _ = Corpus(str(path)).split("949,50,1", 128, tokenizer, VOCAB_SIZE, path.parent / "cache")
    for _ in train.shuffled(len(train), seed=0):
        pass
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return time.process_time() - start, int(peak) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2, help="size of the smaller corpus")
    size = int(parser.parse_args().megabytes * 1e6)
    prose = "".join(chunk.text for chunk in Text(BUILT_IN).chunks())
    prose = (prose * (size // len(prose) + 1))[:size]
    chinese = "".join(random.Random(0).choices([chr(0x4E00 + at) for at in range(500)], k=size // 3))
    corpora = {
        "prose.txt": prose,
        "one line.txt": prose.replace("\n", " "),
        "Chinese without spaces.txt": chinese,
        "records.jsonl": "".join(
            json.dumps({"text": prose[at : at + 2000]}) + "\n" for at in range(0, size, 2000)
        ),
    }
    with tempfile.TemporaryDirectory() as scratch:
        (sample := Path(scratch, "sample.txt")).write_text(prose[:100_000] + chinese[:10_000], "utf-8")
        tokenizer = Corpus(str(sample)).build_tokenizer(VOCAB_SIZE, Path(scratch, "tokenizer"))
        for name, text in corpora.items():
            figures = []
            for copies in (1, 10):
                with (path := Path(scratch, f"{copies} {name}")).open("w", encoding="utf-8") as file:
                    file.writelines([text] * copies)
                with multiprocessing.get_context("fork").Pool(1) as process:
                    figures.append(process.apply(measure, (path, tokenizer)))
            (seconds, peak), (more_seconds, higher_peak) = figures
            report(f"{name}: time for ten times the text", more_seconds / seconds, "x", at_most=12)
            report("  peak memory", higher_peak / peak, "x", at_most=1.05)
            report("  its rise", higher_peak - peak, "MB")
            report("  speed", path.stat().st_size / 1e6 / more_seconds, "MB/s")


if __name__ == "__main__":
    main()
