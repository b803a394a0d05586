import os
import subprocess

import pytest

from paddlenlp_asp import export
from tests.support import ROOT
from tests.workflows.support import build, save


@pytest.mark.transformers
def test_only_weights_with_the_pattern_and_a_supported_shape_are_converted(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1}
    llama = save(
        build("LlamaForCausalLM", intermediate_size=24, **sizes), tmp_path / "llama", exclude="*k_proj*"
    )
    gpt = save(build("GPTForCausalLM", intermediate_size=128, **sizes), tmp_path / "gpt", exclude="*linear2*")
    folders = [export(source, format="hf", output_dir=f"{source}-hf").output_dir for source in (llama, gpt)]
    command = [
        os.environ["TRANSFORMERS_PYTHON"],
        ROOT / "tests/examples/in_torch.py",
        ROOT / "examples/torch_sparse.py",
    ]
    done = subprocess.run([*command, *folders], capture_output=True, text=True)
    assert [line.split() for line in done.stdout.splitlines()] == [
        [f"model.layers.0.self_attn.{name}_proj" for name in "qvo"],
        [f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc")],
    ], done.stderr[-3000:]
