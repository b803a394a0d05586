"""An embedder is judged, recovered and quantised on the vectors that its users get."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import paddle
import pytest
from safetensors.numpy import save_file

from paddlenlp_asp import compare, export, load_pretrained, recover
from tests.workflows.support import WORDS, build, save

RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(WORDS[5:10], RANDOM.integers(1, 9))) for _ in range(120)]
DENSE = {"linear.weight": np.float32(RANDOM.normal(size=(8, 16))), "linear.bias": np.ones(8, "float32")}
POOLINGS = {
    "cls_token": lambda states: states[0],
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.max(0),
    "lasttoken": lambda states: states[-1],
}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    for name in ("dense", "pruned"):
        source = save(build("BertModel"), folder / f"{name}-paddle", pruned=name == "pruned", tokenizer=True)
        export(source, format="hf", allow_dense=True, output_dir=folder / name)
    return folder


def embedders(backbones, folder, pooling, prompts=None):
    kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
    files = {
        "modules.json": [
            {"path": f"{at}_{kind}" * bool(at), "type": f"st.{kind}"} for at, kind in enumerate(kinds)
        ],
        "1_Pooling/config.json": {f"pooling_mode_{name}": name == pooling for name in POOLINGS},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "config_sentence_transformers.json": prompts or {},
    }
    for name in ("dense", "pruned"):
        shutil.copytree(backbones / name, folder / name)
        for file, content in files.items():
            (folder / name / file).parent.mkdir(exist_ok=True)
            (folder / name / file).write_text(json.dumps(content))
        save_file(DENSE, folder / name / "2_Dense/model.safetensors")
    return folder / "dense", folder / "pruned"


def vectors(folder, pooling, texts, graph=None):
    """Each text goes alone, so that nothing is padded."""
    (model, tokenizer), found = load_pretrained(folder), []
    for ids in (np.array([tokenizer(text)["input_ids"]]) for text in texts):
        feed = {"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": ids * 0 + 1}
        states = graph.run(None, feed)[0] if graph else model(paddle.to_tensor(ids))[0].numpy()
        found.append(np.tanh(DENSE["linear.weight"] @ POOLINGS[pooling](states[0]) + DENSE["linear.bias"]))
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def assert_scores(result, first, second):
    cosine = (np.array(first) * second).sum(1).mean()
    assert (result.cosine, result.squared_error) == pytest.approx((cosine, 2 - 2 * cosine), abs=2e-5)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_compare_uses_the_modules_and_the_prompts(pooling, backbones, tmp_path):
    prompts = {"prompts": {"query": "two of ", "passage": "four "}, "default_prompt_name": "passage"}
    models, texts = embedders(backbones, tmp_path, pooling, prompts), TEXTS[:12]
    read = [f"four {text}" for text in texts]
    assert_scores(compare(*models, text_file=texts), *(vectors(model, pooling, read) for model in models))
    read += [f"two of {text}" for text in texts]
    pairs = compare(*models, text_file=list(zip(texts, texts, strict=True)))
    assert_scores(pairs, *(vectors(model, pooling, read) for model in models))


def test_recover_does_better_for_knowing_the_real_output(backbones, tmp_path):
    dense, pruned = embedders(backbones, tmp_path, "cls_token")
    options = {"train_file": TEXTS, "max_steps": 30, "batch_tokens": 128, "learning_rate": 0.02}
    result = recover(pruned, teacher=dense, output_dir=tmp_path / "real", **options)
    recover(backbones / "pruned", teacher=backbones / "dense", output_dir=tmp_path / "mean", **options)
    before, real, mean = (
        compare(dense, tmp_path / name, text_file=TEXTS) for name in ("pruned", "real", "mean")
    )
    assert result.improved and before.cosine < mean.cosine < real.cosine


def test_int8_is_scored_on_the_real_output(backbones, tmp_path):
    pruned = embedders(backbones, tmp_path, "max_tokens")[1]
    options = {"format": "onnx", "quantize": "int8", "calibration_file": TEXTS[:1]}
    result = export(pruned, output_dir=tmp_path / "int8", **options)
    graph = onnxruntime.InferenceSession(tmp_path / "int8/model.onnx")
    assert_scores(result, *(vectors(pruned, "max_tokens", TEXTS[:1], run) for run in (None, graph)))


@pytest.mark.transformers
def test_the_vectors_are_those_of_sentence_transformers(backbones, tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    cases = [([mode], include, False) for mode in modes for include in (True, False)] + [
        (modes[::-2], True, True)
    ]
    texts = TEXTS[:10]
    shutil.copytree(backbones, tmp_path, dirs_exist_ok=True)
    (tmp_path / "cases.json").write_text(json.dumps([texts, cases]))
    script = Path(__file__).with_name("in_sentence_transformers.py")
    subprocess.run([os.environ["TRANSFORMERS_PYTHON"], script, tmp_path], check=True)
    for at in range(len(cases)):
        wanted, models = (
            json.loads((tmp_path / f"{at}.json").read_text()),
            [tmp_path / f"{name}{at}" for name in ("dense", "pruned")],
        )
        assert_scores(compare(*models, text_file=texts), wanted["dense"][0], wanted["pruned"][0])
        pairs = compare(*models, text_file=list(zip(texts, texts, strict=True)))
        assert_scores(pairs, *(np.concatenate(wanted[name]) for name in ("dense", "pruned")))
