import os
import pickle
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddlenlp import layers
from safetensors.numpy import load_file, save_file

from paddlenlp_asp import ASPCallback, create_mask, prune_model
from tests.support import ROOT, trainer_for
from tests.workflows.support import assert_rejected, build, run, save

NAME = "llama.layers.1.mlp.up_proj.weight"
MOE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "num_key_value_heads": 2}
DEEPSEEK = {"n_shared_experts": 1, "n_routed_experts": 4, "first_k_dense_replace": 1, "topk_method": "greedy"}
DEEPSEEK |= dict.fromkeys(
    ["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim", "qk_nope_head_dim"], 8
)


def sparse(*shape, seed=0):
    weight = np.float32(np.random.default_rng(seed).normal(size=shape))
    return np.where(create_mask(weight), weight, 0)


@pytest.fixture
def folder(tmp_path):
    return save(build("LlamaForCausalLM"), tmp_path / "model")


def edit(folder, change):
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "np"})


@pytest.mark.parametrize(
    ("name", "config", "settings"),
    [
        ("LlamaForCausalLM", {"fuse_attention_qkv": True, "intermediate_size": 18}, {"exclude": "*.0.mlp.*"}),
        ("LlamaForCausalLM", {}, {"include": "lm_head.*", "pattern": "1:4"}),
        ("Qwen2ForCausalLM", {"tie_word_embeddings": True, "num_key_value_heads": 1}, {"include": "*embed*"}),
        ("GPTForCausalLM", {}, {"mask_algo": "mask_2d_best"}),
        ("BertModel", {}, {}),
        ("BertForPretraining", {}, {}),
        ("BertForQuestionAnswering", {}, {}),
        ("ErnieForSequenceClassification", {}, {}),
        ("ChatGLMv2ForCausalLM", {"ffn_hidden_size": 32, "kv_channels": 8, "max_sequence_length": 16}, {}),
        ("Qwen2MoeForCausalLM", MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16}, {}),
        ("DeepseekV2ForCausalLM", MOE | DEEPSEEK, {}),
    ],
)
def test_it_checks_what_prune_model_pruned(name, config, settings, tmp_path, capsys):
    model = build(name, **config)
    assert run(capsys, "verify", save(model, tmp_path / "dense", pruned=False, safe=False)).status == 1
    report = prune_model(model, **settings)
    result = run(capsys, "verify", save(model, tmp_path / "sparse", pruned=False, safe=False), "--json")
    checked = {entry["name"] for entry in result.json()["weights"] if not entry["skipped"]}
    assert result.status == 0 and result.json()["ok"]
    assert checked - {"lm_head.weight"} == set(report.pruned) - {"lm_head.weight"}
    assert "lm_head.weight" in checked or "lm_head.weight" not in report.pruned


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "saving", [{}, {"safe_serialization": True}, {"safe_serialization": True, "max_shard_size": "8KB"}]
)
def test_every_way_that_paddlenlp_saves(dtype, saving, tmp_path, capsys):
    prune_model(model := build("LlamaForCausalLM"))
    model.to(dtype=dtype).save_pretrained(str(tmp_path), **saving)
    row = next(
        entry
        for entry in run(capsys, "verify", tmp_path, "--json").json()["weights"]
        if entry["name"] == NAME
    )
    assert row == {
        "name": NAME,
        "shape": [16, 32],
        "dtype": dtype,
        "density": 0.5,
        "holds": True,
        "kernel_sizes": True,
        "skipped": None,
        "problem": None,
    }


@pytest.mark.parametrize("name", ["qwen2", "llama3", "bert_classifier", "gpt2"])
def test_dense_hugging_face_models_fail(name, capsys):
    result = run(capsys, "verify", ROOT / "tests/models/data" / name, "--json")
    assert (result.status, result.json()["layout"]) == (1, "hf")
    assert result.json()["failed"] == result.json()["checked"] > 0


def test_it_trusts_the_weights_and_names_the_first_bad_group(folder, capsys):
    edit(folder, lambda tensors: tensors[NAME].__setitem__((slice(8, 12), 5), [1, 0, -2, 1e-30]))
    result = run(capsys, "verify", folder)
    assert result.status == 1 and "1 of 14" in result.out
    assert result.out.endswith(f"First: {NAME} [8:12, 5] has 3 non-zero values: 1, 0, -2, 1e-30.\n")


@pytest.mark.parametrize("seed", range(6))
def test_one_stray_value_is_found_wherever_it_is(seed, tmp_path, capsys):
    random, torch = np.random.default_rng(seed), seed % 2
    weight = sparse(24, 20, seed=seed)
    row, column = random.choice(np.argwhere(weight == 0))
    weight[row, column] = 0.5
    weight = np.ascontiguousarray(
        weight.T if torch else weight, [np.float16, ml_dtypes.bfloat16, np.float32][seed % 3]
    )
    save_file({"fc.weight": weight}, tmp_path / "w.safetensors", {"format": "pt" if torch else "np"})
    place = [f"{row // 4 * 4}:{row // 4 * 4 + 4}", str(column)][:: -1 if torch else 1]
    assert (
        f"[{', '.join(place)}] has 3"
        in run(capsys, "verify", tmp_path / "w.safetensors", "--json").json()["first_problem"]
    )


def test_the_wrong_axis_a_convolution_and_nan(tmp_path, capsys):
    path = tmp_path / "w.safetensors"
    save_file({"fc.weight": sparse(32, 16).T.copy(), "conv.weight": sparse(6, 8, 3, 3)}, path)
    assert "along the outputs instead" in run(capsys, "verify", path).out
    assert run(capsys, "verify", path, "--layout", "hf").status == 0
    assert run(capsys, "verify", path, "--layout", "hf", "--mask_algo", "mask_2d_best").status == 1
    save_file({"fc.weight": np.where(sparse(8, 8) != 0, np.nan, 0)}, path)
    assert "NaN" in run(capsys, "verify", path, "--json").json()["first_problem"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "No such folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "cut short"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").write_text('{"asp": {"format_version": 2}}'), "Upgrade"),
        (lambda folder: edit(folder, dict.clear), "no weight to check"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "model.pdiparams"),
            "an exported graph",
        ),
        (
            lambda folder: (folder / "model.safetensors.index.json").write_text(
                '{"weight_map": {"gone.weight": "model.safetensors"}}'
            ),
            "lists gone.weight",
        ),
    ],
)
def test_unusable_input(damage, message, folder, capsys):
    damage(folder)
    assert_rejected(run(capsys, "verify", folder), message)


@pytest.mark.parametrize("name", ["llama.norm.weight", "lm_head.weight"])
def test_nan_in_a_weight_that_stays_dense_fails_too(name, folder, capsys):
    edit(folder, lambda tensors: tensors[name].fill(np.nan))
    result = run(capsys, "verify", folder)
    assert result.status == 1 and result.out.endswith(f"FAILED: {name} has NaN or infinite values.\n")


def test_integer_weights_and_a_second_stack_are_checked(folder, capsys):
    edit(folder, lambda tensors: tensors.update({NAME: np.ones((16, 32), "i1")}))
    assert run(capsys, "verify", folder, "--json").json()["failed"] == 1
    edit(folder, lambda tensors: tensors.update({f"decoder.{at}.weight": np.ones((8, 8)) for at in range(5)}))
    assert run(capsys, "verify", folder, "--json").json()["failed"] == 6


def test_it_says_how_much_it_left_out(tmp_path, capsys):
    result = run(capsys, "verify", save(build("LlamaForCausalLM", intermediate_size=18), tmp_path))
    assert result.status == 0 and "They hold 67% of" in result.out
    assert "does not divide their size: llama.layers.0.mlp.down_proj.weight and 1 more" in result.out


def test_a_pickle_runs_no_code(tmp_path, capsys):
    class Acts:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps({"w": Acts()}))
    assert_rejected(run(capsys, "verify", tmp_path), "not part of a weight")
    assert not (tmp_path / "ran").exists()


def test_a_name_stays_text_in_the_table_and_the_plot(tmp_path, capsys):
    save_file({"a$\\x$<b>\x1b[2J.weight": np.ones((8, 8), "f4")}, tmp_path / "model.safetensors")
    result = run(capsys, "verify", tmp_path, "--plot", tmp_path / "plots/w.svg")
    assert result.status == 1 and "\x1b" not in result.out and "\\x1b[2J" in result.out
    assert "<b>" not in (picture := (tmp_path / "plots/w.svg").read_text()) and "0 of 1 checked" in picture
    assert_rejected(run(capsys, "verify", tmp_path, "--plot", tmp_path / "model.safetensors"), ".png")


def test_it_streams_without_paddle(tmp_path):
    weight = np.tile(sparse(16, 1024), (128, 1))
    save_file({f"layers.{at}.fc.weight": weight for at in range(12)}, tmp_path / "model.safetensors")
    script = """
import sys
from paddlenlp_asp.cli import main
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
assert main(["verify", sys.argv[1]]) == 0
print(peak() - before, sorted({"paddle", "matplotlib", "huggingface_hub"} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, cwd=ROOT, check=True
    )
    rise, imported = done.stdout.splitlines()[-1].split(" ", 1)
    assert imported == "[]" and int(rise) < 4 * weight.nbytes


class OtherAxes(paddle.nn.Layer):
    """Layers whose reduction axis is not the one that their weights' shapes suggest."""

    def __init__(self):
        super().__init__()
        self.up, self.out = paddle.nn.Conv2DTranspose(8, 4, 3), layers.Linear(8, 12)


def test_the_recorded_axis_is_used_and_the_weights_are_still_judged(tmp_path, capsys):
    paddle.seed(0)
    prune_model(model := OtherAxes())
    trainer_for(model, tmp_path, [ASPCallback]).save_model()
    result = run(capsys, "verify", tmp_path, "--json")
    assert (result.status, result.json()["checked"]) == (0, 2)
    state = paddle.load(path := str(tmp_path / "model_state.pdparams"), return_numpy=True)
    paddle.save({name: weight + 1 for name, weight in state.items()}, path)
    result = run(capsys, "verify", tmp_path, "--json")
    assert (result.status, result.json()["failed"]) == (1, 2)
