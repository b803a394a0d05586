"""The example and its benchmark run whole here, on the stand-in kernels and the clock of in_torch.py."""

import os
import subprocess

import pytest

from paddlenlp_asp import export
from tests.support import ROOT
from tests.workflows.support import build, save

pytestmark = pytest.mark.transformers


def in_torch(*words):
    command = [os.environ["TRANSFORMERS_PYTHON"], ROOT / "tests/examples/in_torch.py", *words]
    return subprocess.run(command, capture_output=True, text=True)


def exported(folder, name, width, mlp_width, **settings):
    model = build(name, hidden_size=width, intermediate_size=mlp_width, num_hidden_layers=1)
    return export(save(model, folder, **settings), format="hf", output_dir=f"{folder}-hf").output_dir


def test_only_layers_with_the_pattern_a_supported_shape_and_a_gain_are_converted(tmp_path):
    llama = exported(tmp_path / "llama", "LlamaForCausalLM", 96, 24, exclude="*k_proj*")
    gpt = exported(tmp_path / "gpt", "GPTForCausalLM", 64, 128, exclude="*linear2*")
    narrow = exported(tmp_path / "narrow", "LlamaForCausalLM", 32, 64)
    done = in_torch("right", "example", llama, gpt, narrow)
    assert done.stdout.splitlines() == [
        "3 weights can use the sparse kernels.",
        "Batch of 1: 3 layers are faster sparse.",
        "  Without a graph: dense 480.00 ms, sparse 510.00 ms",
        "  As a CUDA graph: dense 480.00 ms, sparse 420.00 ms",
        "  Gain, with each model run in its faster way: 1.14x",
        "3 weights can use the sparse kernels.",
        "Batch of 1: 2 layers are faster sparse.",
        "  Without a graph: dense 300.00 ms, sparse 320.00 ms",
        "  This model cannot be recorded as a CUDA graph.",
        "  Gain, with each model run in its faster way: 0.94x",
        "7 weights can use the sparse kernels.",
        "Batch of 1: no layer gains, so run the model dense.",
    ], done.stderr[-3000:]


def test_the_benchmark_prints_its_tables():
    done = in_torch("right", "benchmark")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.startswith("No card, PyTorch")
    assert {
        "| Narrow | 16 | – | – | – |",
        "| BERT | 32 | 1.05 (420.0 ms) | 1.05 (420.0 ms) | 0.98 |",
        "| Llama | 128 | 1.31 (420.0 ms) | 1.31 (420.0 ms) | 0.89 |",
        "| 32 → 128 | 1.50 | 1.50 | 1.50 | 1.50 |",
        "| 128 → 32 | 0.67 | 0.67 | 0.67 | 0.67 |",
    } <= set(done.stdout.splitlines()), done.stdout


def test_a_wrong_kernel_gets_no_figure():
    done = in_torch("bias", "benchmark")
    assert "The sparse outputs differ from the dense ones" in done.stderr
    assert done.returncode and "| Narrow" not in done.stdout
