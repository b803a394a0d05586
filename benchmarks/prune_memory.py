"""How much the peak memory of `prune` grows with the size of a bf16 checkpoint, from 2 blocks to 22."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import chosen_names, report

# isort: split
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddlenlp_asp.config import METHODS
from paddlenlp_asp.scripting import Corpus

SIZES = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
_SCRIPT = """
import sys
from paddlenlp_asp.cli import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def peak_bytes(model: Path, method: str) -> int:
    words = ["prune", str(model), "--method", method, "--output_dir", f"{model}-{method}"]
    if method != "magnitude":
        words += ["--calibration_file", "builtin:pydoc", "--num_samples", "4", "--max_seq_length", "32"]
    done = subprocess.run([sys.executable, "-c", _SCRIPT, *words], capture_output=True, text=True, check=True)
    return 1024 * int(done.stdout.splitlines()[-1])


def size(folder: Path | str) -> int:
    return Path(folder, "model.safetensors").stat().st_size


def main() -> None:
    methods = chosen_names(METHODS, __doc__)
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        for folder, blocks in ((small, 2), (large, 22)):
            model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=blocks))
            model.to(dtype="bfloat16").save_pretrained(str(folder), safe_serialization=True)
            Corpus("builtin:pydoc").build_tokenizer(SIZES["vocab_size"], folder)
        for method in methods:
            growth = (peak_bytes(large, method) - peak_bytes(small, method)) / (size(large) - size(small))
            report(f"{method}: growth of memory against the checkpoint's", growth, "x", at_most=1.25)
            report(
                f"{method}: the output's size against the checkpoint's",
                size(f"{large}-{method}") / size(large),
                "x",
            )


if __name__ == "__main__":
    main()
