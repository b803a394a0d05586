"""The memory and the time of `prune` on 64 samples of a 50 MB table, against those of a small table."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import report

# isort: split
from paddlenlp.transformers import BertConfig, BertModel, BertTokenizer

WORDS = [f"w{index}" for index in range(60)]
ROWS = {"small": 1000, "large": 220_000}


def cost(folder: Path, name: str) -> tuple[float, float]:
    """Return the peak memory and the seconds of one command."""
    with (folder / f"{name}.csv").open("w") as file:
        print("text,label", file=file)
        for row in range(ROWS[name]):
            print(*WORDS[row % 7 :], f"{row},{row % 2}", file=file)
    words = f"prune model --method wanda --num_samples 64 --calibration_file {name}.csv --output_dir {name}"
    start = time.perf_counter()
    command = subprocess.Popen(
        [sys.executable, "-m", "paddlenlp_asp", *words.split()], cwd=folder, stdout=sys.stderr
    )
    _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit("prune failed.")
    return usage.ru_maxrss, time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
        BertModel(BertConfig(vocab_size=65, **sizes)).save_pretrained(str(folder / "model"))
        (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
        BertTokenizer(str(folder / "vocab.txt")).save_pretrained(str(folder / "model"))
        small, large = (cost(folder, name) for name in ROWS)
    report("peak memory with the large table, against the small one", large[0] / small[0], "x", at_most=1.25)
    report("time with the large table, against the small one", large[1] / small[1], "x")


if __name__ == "__main__":
    main()
