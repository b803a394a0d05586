"""`paddlenlp-asp verify` on safetensors: how soon it answers, and its memory against the largest tensor."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import fastest, report
from safetensors.numpy import save_file

from paddlenlp_asp import create_mask

_SCRIPT = """
import sys
from paddlenlp_asp.cli import main
assert main(["verify", sys.argv[1]]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def peak_bytes(path: Path) -> int:
    done = subprocess.run([sys.executable, "-c", _SCRIPT, path], capture_output=True, text=True, check=True)
    return 1024 * int(done.stdout.splitlines()[-1])


def main() -> None:
    weight = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    weight *= create_mask(weight)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.safetensors")
        save_file({"fc.weight": weight[:16, :16].copy()}, path)
        report("a tiny model, from start to exit", fastest(partial(peak_bytes, path)), "s", at_most=1)
        idle = peak_bytes(path)
        for count in (2, 20):
            save_file({f"layers.{at}.fc.weight": weight for at in range(count)}, path)
            report(
                f"{count} tensors of 64 MiB: memory against one",
                (peak_bytes(path) - idle) / weight.nbytes,
                "x",
            )


if __name__ == "__main__":
    main()
