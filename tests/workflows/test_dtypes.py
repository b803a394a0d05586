"""`prune` and `export` write the source's dtype, and `prune` computes in float32 all the same."""

import json

import numpy as np
import pytest

from paddlenlp_asp import load_pretrained
from paddlenlp_asp.storage.weights import open_weights
from tests.support import linears, weights
from tests.workflows.support import assert_rejected, build, run, save


def stored(folder):
    return {name: read() for name, read in open_weights(folder).tensors.items()}


def dtypes(folder):
    return {array.dtype.name for array in stored(folder).values()}


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_weight_keeps_its_dtype(dtype, safe, tmp_path, capsys):
    model = build("LlamaForCausalLM", vocab_size=320).to(dtype=dtype)
    model.llama.norm.to(dtype="float32")
    dense, out = save(model, tmp_path / "dense", False, safe, tokenizer=True), tmp_path / "out"
    options = ["--method", "sparsegpt", "--calibration_file", tmp_path / "corpus.txt", "--num_samples", 8]
    assert run(capsys, "prune", dense, "--method=magnitude", "--output_dir", out, *options).status == 0
    before, after = stored(dense), stored(out)
    for name, array in before.items():
        assert array.dtype == after[name].dtype
        assert np.array_equal(array, after[name]) != (name in linears(before))
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype

    wide = save(load_pretrained(dense)[0], tmp_path / "wide", False, tokenizer=True)
    assert run(capsys, "prune", wide, "--output_dir", tmp_path / "wide-out", *options).status == 0
    in_float32 = load_pretrained(tmp_path / "wide-out")[0]
    name = "llama.layers.0.mlp.down_proj.weight"
    np.testing.assert_array_equal(after[name], weights(in_float32)[name].astype(dtype))
    assert run(capsys, "export", out, "--format", "hf", "--output_dir", tmp_path / "hf").status == 0
    assert dtypes(tmp_path / "hf") == {dtype}


def test_dtype_converts_and_rejects_what_would_overflow(tmp_path, capsys):
    dense = save(model := build("BertModel"), tmp_path / "dense", pruned=False)
    run(
        capsys, "prune", dense, "--method=magnitude", "--output_dir", tmp_path / "half", "--dtype", "bfloat16"
    )
    assert dtypes(tmp_path / "half") == {"bfloat16"}
    assert (
        "in float32"
        in run(capsys, "export", tmp_path / "half", "--format", "onnx", "--output_dir", tmp_path / "onnx").out
    )
    model.pooler.dense.bias.set_value(np.full(16, 1e6, "float32"))
    save(model, dense, pruned=False)
    result = run(
        capsys, "prune", dense, "--method=magnitude", "--output_dir", tmp_path / "out", "--dtype", "float16"
    )
    assert_rejected(result, "pooler.dense.bias has a value that is too large for float16")
