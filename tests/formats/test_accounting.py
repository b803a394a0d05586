"""`verify` passes no file of which it has left a large part unchecked."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddlenlp.transformers import LlamaForCausalLM
from safetensors.numpy import load_file, save_file

from paddlenlp_asp import load_pretrained
from tests.formats.test_verify import sparse
from tests.workflows.support import assert_rejected, build, run, save

HF = {"model_type": "llama", "num_hidden_layers": 2}


def dense(*shape):
    return np.float32(np.random.default_rng(0).normal(size=shape))


def in_each_layer(name, weight, prefix="model"):
    return {f"{prefix}.layers.{number}.{name}": weight for number in range(2)}


def write(folder, tensors, config=HF, metadata=None):
    """A Hugging Face model with sparse attention, and `tensors`."""
    base = {"model.embed_tokens.weight": dense(100, 32)} | in_each_layer("q_proj.weight", sparse(32, 32).T)
    arrays = {name: np.ascontiguousarray(array) for name, array in (base | tensors).items()}
    save_file(arrays, folder / "model.safetensors", metadata)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("tensors", "glob"),
    [
        (in_each_layer("mlp.experts.gate_up_proj", dense(8, 32, 32)), "*experts*"),
        (in_each_layer("mlp.experts.weight", dense(8, 32, 32)), "*experts*"),
        (in_each_layer("mlp.up_proj.qweight", np.ones((4, 64), np.int32)), "*qweight"),
        (in_each_layer("attn.in_proj_weight", dense(96, 32)), "*in_proj*"),
        (in_each_layer("mlp.up_proj.weight", np.ones((2048, 1), np.uint8)), "*up_proj*"),
        (in_each_layer("moe.input_linear.weight", dense(8, 30, 32)), "*moe*"),
        (in_each_layer("mlp.shared.weight", dense(64, 64)), "*shared*"),
        (in_each_layer("_flat_param", dense(4096)), "*flat*"),
        (in_each_layer("mlp.w1", dense(64, 32)), "*.w1"),
        ({f"classifier.layers.{number}.fc.weight": dense(32, 32) for number in range(8)}, "classifier.*"),
        (in_each_layer("mlp.up_proj.weight", np.zeros((64, 32), np.float32)), "*up_proj*"),
    ],
)
def test_large_weights_fail_until_they_are_excluded(tensors, glob, tmp_path, capsys):
    result = run(capsys, "verify", write(tmp_path, tensors), "--json")
    assert (result.status, result.json()["failed"]) == (1, len(tensors))
    assert min(tensors) in result.json()["first_problem"]
    assert run(capsys, "verify", tmp_path, "--exclude", glob).status == 0


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_stack_of_experts_never_passes(axes, tmp_path, capsys):
    """Some families store `[experts, in, out]` and others `[experts, out, in]`."""
    stack = np.stack([sparse(32, 16, seed=seed) for seed in range(8)]).transpose(axes)
    write(tmp_path, in_each_layer("mlp.experts.gate_up_proj", stack))
    for words in ([], ["--include", "*experts*"]):
        assert run(capsys, "verify", tmp_path, *words, "--json").json()["failed"] == 2


def test_an_unknown_matrix_is_checked_only_if_it_is_included(tmp_path, capsys):
    """Its reduction axis is a guess, so its zeros prove nothing."""
    write(tmp_path, in_each_layer("mlp.w1", sparse(32, 64).T))
    result = run(capsys, "verify", tmp_path)
    assert result.status == 1 and "--include" in result.out
    assert run(capsys, "verify", tmp_path, "--include", "*.w1").status == 0


def test_heads_and_routers_may_be_dense(tmp_path, capsys):
    small = {"lm_head.weight": dense(100, 32), "score.weight": dense(2, 32), "model.mixing": dense(2, 32)}
    assert run(capsys, "verify", write(tmp_path, small)).status == 0


@pytest.mark.parametrize("config", [{"n_layers": 32}, {"text_config": {"num_hidden_layers": 32}}])
def test_missing_layers_make_the_input_unusable(config, tmp_path, capsys):
    write(tmp_path, {}, {"model_type": "llama"} | config)
    assert_rejected(run(capsys, "verify", tmp_path), "has 2 of the 32 layers")


def test_a_file_without_metadata_is_read_as_load_pretrained_reads_it(tmp_path, capsys):
    assert run(capsys, "verify", write(tmp_path, {}), "--json").json()["layout"] == "hf"
    wrong_axis = in_each_layer("q_proj.weight", sparse(32, 32))
    assert run(capsys, "verify", write(tmp_path, wrong_axis)).status == 1


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fp8_is_unusable_input(dtype, tmp_path):
    """It needs a process of its own, because importing PaddleNLP adds these types to NumPy."""
    write(tmp_path, in_each_layer("up_proj.weight", sparse(32, 64).T.astype(dtype)))
    command = [sys.executable, "-m", "paddlenlp_asp", "verify", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "unsupported" in done.stderr and "float8" in done.stderr


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model_state.pdparams"])
def test_a_git_lfs_pointer_is_named(name, tmp_path, capsys):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    assert_rejected(run(capsys, "verify", tmp_path), "Git LFS pointer")


@pytest.mark.parametrize("is_safe", [False, True])
def test_two_sets_of_weights_are_an_error_whichever_is_newer(is_safe, tmp_path, capsys):
    older = next(save(build("LlamaForCausalLM"), tmp_path / "old", False, not is_safe).glob("model*[sm]"))
    folder = save(build("LlamaForCausalLM"), tmp_path / "new", safe=is_safe)
    os.utime(older.rename(folder / older.name), (1e9, 1e9))
    assert_rejected(run(capsys, "verify", folder), "two sets of weights")


@pytest.mark.parametrize("format", ["paddle", "hf"])
@pytest.mark.parametrize("gone", ["1.mlp.up_proj", "mlp.up_proj", "0.mlp."])
def test_a_recorded_weight_that_is_missing_fails(gone, format, tmp_path, capsys):
    folder = save(build("LlamaForCausalLM"), tmp_path / "paddle")
    run(capsys, "export", folder, "--format", "hf", "--output_dir", tmp_path / "hf")
    folder = tmp_path / format
    assert run(capsys, "verify", folder).status == 0
    kept = {name: w for name, w in load_file(folder / "model.safetensors").items() if gone not in name}
    save_file(kept, folder / "model.safetensors")
    result = run(capsys, "verify", folder)
    assert result.status == 1 and gone in result.out.splitlines()[-1] and "is missing" in result.out


def test_a_weight_that_only_some_blocks_have_is_not_missed_in_the_others(tmp_path, capsys):
    model = build("LlamaForCausalLM")
    model.llama.layers[0].extra = paddle.nn.Linear(16, 16)
    assert run(capsys, "verify", save(model, tmp_path)).status == 0


def test_weights_that_were_fused_or_got_a_head_since_are_not_missing(tmp_path, capsys):
    fused = load_pretrained(
        save(build("LlamaModel"), tmp_path / "a"), LlamaForCausalLM, fuse_attention_qkv=True
    )[0]
    assert run(capsys, "verify", save(fused, tmp_path / "b", pruned=False)).status == 0


def test_a_gate_beside_experts_is_a_router(tmp_path, capsys):
    experts = {
        name: w
        for at in range(4)
        for name, w in in_each_layer(f"mlp.experts.{at}.up_proj.weight", sparse(32, 32).T).items()
    }
    result = run(
        capsys, "verify", write(tmp_path, experts | in_each_layer("mlp.gate.weight", dense(4, 32))), "--json"
    ).json()
    assert result["ok"] and sum(weight["skipped"] == "router" for weight in result["weights"]) == 2
