import json
import os
import subprocess
from base64 import b64encode

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from paddle import inference
from paddlenlp.transformers import Llama3Tokenizer
from tokenizers import Tokenizer

from paddlenlp_asp import ASPCallback, load_pretrained, prune_model
from paddlenlp_asp.cli import main
from paddlenlp_asp.runtime.outputs import main_output
from tests.support import ROOT, assert_same, is_2_4, llama, trainer_for, weights
from tests.workflows.support import assert_rejected, build, run, save

IDS = np.random.default_rng(0).integers(1, 32, (3, 7))
FEED = {
    "input_ids": IDS,
    "token_type_ids": IDS % 2,
    "attention_mask": np.int64(np.arange(7) < [[7], [3], [5]]),
}
TEXTS = ["A sparse model keeps  two weights.", " Of every four,\n稀疏 models!"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}
MODELS = {
    "llama": ("LlamaForCausalLM", {"vocab_size": 320, "num_key_value_heads": 1, "rope_theta": 50.0}),
    "llama fused": (
        "LlamaForCausalLM",
        {"fuse_attention_qkv": True, "fuse_attention_ffn": True, "rope_scaling": LLAMA3},
    ),
    "llama tied": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "llama square head": ("LlamaForCausalLM", {"hidden_size": 32}),
    "llama backbone": ("LlamaModel", {}),
    "qwen2": ("Qwen2ForCausalLM", {"num_key_value_heads": 1}),
    "qwen2 tied": ("Qwen2ForCausalLM", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "gpt": ("GPTForCausalLM", {}),
    "gpt backbone": ("GPTModel", {}),
    "bert": (
        "BertForSequenceClassification",
        {"id2label": {0: "no", 1: "yes", 2: "maybe"}, "layer_norm_eps": 5e-4},
    ),
    "bert backbone": ("BertModel", {}),
    "bert tokens": ("BertForTokenClassification", {}),
    "bert answers": ("BertForQuestionAnswering", {}),
    "bert masked": ("BertForMaskedLM", {}),
    "bert pretraining": ("BertForPretraining", {}),
}


def logits(model, **feed):
    with paddle.no_grad():
        return main_output(model(**{name: paddle.to_tensor(value) for name, value in feed.items()})).numpy()


def export(capsys, source, format, *words):
    output = source.with_name(f"{source.name} {format}")
    result = run(capsys, "export", source, "--format", format, "--output_dir", output, *words)
    assert result.status == 0, result.err
    return output


def saved(key, tmp_path, **settings):
    model = build(MODELS[key][0], **MODELS[key][1])
    return model, save(model, tmp_path / key, safe=False, tokenizer=key in ("llama", "bert"), **settings)


@pytest.mark.parametrize("key", MODELS)
def test_hf_verifies_and_imports_as_the_same_model(key, tmp_path, capsys):
    model, source = saved(key, tmp_path)
    output = export(capsys, source, "hf")
    verdict = run(capsys, "verify", output, "--json").json()
    assert verdict["ok"] and verdict["layout"] == "hf" and verdict["checked"] >= 8
    np.testing.assert_allclose(
        logits(load_pretrained(output)[0], input_ids=IDS), logits(model, input_ids=IDS), atol=1e-5
    )


def compare_in_transformers(cases, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    command = [
        os.environ["TRANSFORMERS_PYTHON"],
        ROOT / "tests/formats/in_transformers.py",
        tmp_path / "cases.json",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("agrees") == len(cases)


def case(model, tokenizer, folder, tolerance=1e-4):
    return {
        "folder": str(folder),
        "ids": IDS.tolist(),
        "logits": logits(model, input_ids=IDS)[..., :64].tolist(),
        "tolerance": tolerance,
        "tokens": {text: tokenizer(text)["input_ids"] for text in TEXTS} if tokenizer else {},
    }


@pytest.mark.transformers
def test_transformers_computes_the_same(tmp_path, capsys):
    cases = []
    for key in MODELS:
        model, source = saved(key, tmp_path)
        cases.append(case(model, load_pretrained(source)[1], export(capsys, source, "hf")))
    for dtype, key in [("float16", "bert"), ("bfloat16", "llama")]:
        model, source = saved(key, tmp_path / dtype)
        cases.append(
            case(model, None, export(capsys, source, "hf", "--dtype", dtype), 0.1) | {"dtype": dtype}
        )
    compare_in_transformers(cases, tmp_path)


@pytest.mark.hub
@pytest.mark.transformers
@pytest.mark.exhaustive
def test_hub_models_go_back_to_transformers_with_their_tokenizers(tmp_path, capsys):
    cases = []
    for name in (
        "sentence-transformers/all-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
    ):
        model, tokenizer = load_pretrained(name, num_hidden_layers=1)
        tokenizer.save_pretrained(str(source := save(model, tmp_path / name.partition("/")[2])))
        cases.append(case(model, tokenizer, export(capsys, source, "hf"), 1e-3))
    compare_in_transformers(cases, tmp_path)


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("bert", {"exclude": "*.0.linear1.*", "include": "*pooler*"}),
        ("gpt", {"exclude": "*1.self_attn.k_proj*"}),
    ],
)
def test_the_record_follows_the_names(key, settings, tmp_path, capsys):
    source = saved(key, tmp_path, **settings)[1]
    before, after = (
        run(capsys, "verify", folder, "--json").json() for folder in (source, export(capsys, source, "hf"))
    )
    assert before["ok"] and after["ok"] and after["checked"] == {"bert": 12, "gpt": 7}[key]


def test_globs_on_fused_weights_find_their_parts(tmp_path, capsys):
    source = saved("llama fused", tmp_path, exclude=["*.0.*qkv_proj*", "*gate_up_fused*"])[1]
    assert run(capsys, "verify", export(capsys, source, "hf"), "--json").json()["checked"] == 7


@pytest.mark.parametrize(("glob", "checked"), [("*[qkv]_proj*", 8), ("*[v]_proj*", 12), ("*.[!0].mlp*", 11)])
def test_globs_with_brackets(glob, checked, tmp_path, capsys):
    source = saved("llama", tmp_path, exclude=glob)[1]
    result = run(capsys, "verify", export(capsys, source, "hf"), "--json").json()
    assert result["ok"] and result["checked"] == checked


def test_a_chat_model_keeps_its_settings_through_prune_and_export(tmp_path, capsys):
    source, settings = (
        saved("llama", tmp_path, pruned=False)[1],
        {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6},
    )
    (source / "generation_config.json").write_text(json.dumps(settings))
    (source / "chat_template.jinja").write_text("{{ messages }}")
    assert run(capsys, "prune", source, "--method=magnitude", "--output_dir", tmp_path / "pruned").status == 0
    output = export(capsys, tmp_path / "pruned", "hf")
    assert json.loads((output / "generation_config.json").read_text()).items() >= settings.items()
    assert (output / "chat_template.jinja").read_text() == "{{ messages }}"
    assert json.loads((output / "tokenizer_config.json").read_text())["padding_side"] == "left"


def test_llama_3s_tokenizer(tmp_path, capsys):
    source = save(build("LlamaForCausalLM", vocab_size=520), tmp_path / "model")
    pieces = [bytes([byte]) for byte in range(256)] + [b"se", b" m", b"rse"]
    (ranks := tmp_path / "tokenizer.model").write_bytes(
        b"".join(b"%s %d\n" % (b64encode(one), at) for at, one in enumerate(pieces))
    )
    (tokenizer := Llama3Tokenizer(str(ranks))).save_pretrained(str(source))
    exported = Tokenizer.from_file(str(export(capsys, source, "hf") / "tokenizer.json"))
    for text in [*TEXTS, "a<|eot_id|>b"]:
        assert exported.encode(text).ids == tokenizer(text)["input_ids"]


def test_an_edited_config_is_named(tmp_path, capsys, log):
    source = saved("qwen2", tmp_path)[1]
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    export(capsys, source, "hf")
    assert "Qwen2ForCausalLM does not use qwen2.layers.1." in log.text
    (source / "config.json").write_text(json.dumps(config | {"hidden_size": "16"}))
    assert_rejected(
        run(capsys, "export", source, "--format", "hf", "--output_dir", tmp_path / "out"), "makes no"
    )


def test_a_large_model_is_sharded(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.models.hf_folder._SHARD_BYTES", 9000)
    model, source = saved("qwen2", tmp_path)
    output = export(capsys, source, "hf")
    assert len(list(output.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert_same(weights(load_pretrained(output)[0]), weights(model))


@pytest.mark.parametrize(
    ("key", "dtype", "tolerance"),
    [("bert", "float32", 1e-4), ("bert", "float16", 2e-2), ("bert tokens", "float32", 1e-4)],
)
def test_onnx_runs_in_onnxruntime(key, dtype, tolerance, tmp_path, capsys):
    model, source = saved(key, tmp_path)
    path = export(capsys, source, "onnx", "--dtype", dtype) / "model.onnx"
    session = onnxruntime.InferenceSession(path)
    for feed in (FEED, {name: value[:1, :4] for name, value in FEED.items()}):
        np.testing.assert_allclose(session.run(["logits"], feed)[0], logits(model, **feed), atol=tolerance)
    onnx.checker.check_model(graph := onnx.load(path))
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    right_sides = [
        arrays[node.input[1]]
        for node in graph.graph.node
        if node.op_type == "MatMul" and node.input[1] in arrays
    ]
    assert sum(map(is_2_4, right_sides)) == 12 and {tensor.dtype.name for tensor in right_sides} == {dtype}
    assert (path.parent / "tokenizer.json").is_file() == (key == "bert")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2), ("bfloat16", 1e-1)])
def test_inference_runs_in_paddle_inference(dtype, tolerance, tmp_path, capsys):
    model, source = saved("bert", tmp_path)
    output = export(capsys, source, "inference", "--dtype", dtype)
    config = inference.Config(str(output / "model.json"), str(output / "model.pdiparams"))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for feed in (FEED, {name: value[:1, :4] for name, value in FEED.items()}):
        found = predictor.run([paddle.to_tensor(feed[name]) for name in predictor.get_input_names()])[0]
        np.testing.assert_allclose(found.numpy(), logits(model, **feed), atol=tolerance)
    stored = [tensor for tensor in paddle.jit.load(str(output / "model")).parameters() if tensor.ndim == 2]
    assert [str(tensor.dtype) for tensor in stored if is_2_4(tensor.astype("float32").numpy())] == [
        f"paddle.{dtype}"
    ] * 12
    assert json.loads((output / "model_config.json").read_text())["id2label"]["2"] == "maybe"


@pytest.mark.parametrize("format", ["hf", "onnx", "inference"])
def test_a_dense_model_is_rejected_whatever_its_config_says(format, tmp_path, capsys):
    prune_model(model := build("BertForSequenceClassification"))
    model.bert.encoder.layers[1].linear2.weight.set_value(np.ones((32, 16), "f4"))
    source = save(model, tmp_path / "model", pruned=False)
    assert_rejected(
        run(capsys, "export", source, "--format", format, "--output_dir", tmp_path / "out"),
        "not 2:4 sparse: bert.encoder.layers.1.linear2.weight",
    )
    assert list(tmp_path.iterdir()) == [source]
    assert all(
        "asp" not in json.loads(path.read_text())
        for path in export(capsys, source, format, "--allow_dense").glob("*config.json")
    )


@pytest.mark.parametrize(
    ("name", "config", "words", "message"),
    [
        ("LlamaForCausalLM", {}, ["onnx"], "use --format hf"),
        ("LlamaForCausalLM", {"alibi": True}, ["hf"], "cannot compute alibi=True"),
        (
            "LlamaForCausalLM",
            {"initializer_range": 1e5},
            ["hf", "--dtype", "float16"],
            "not finite in float16",
        ),
        ("AlbertModel", {}, ["hf"], "only the usual classes of BERT, DistilBERT"),
        ("BertModel", {}, ["onnx", "--dtype", "bfloat16"], "no bfloat16"),
        ("RoFormerModel", {"embedding_size": 16}, ["onnx"], "cannot become a graph"),
        ("BertModel", {}, ["tensorrt"], "invalid choice"),
    ],
)
def test_what_cannot_be_exported_says_why(name, config, words, message, tmp_path, capsys):
    source = save(build(name, **config), tmp_path / "model")
    assert_rejected(
        run(capsys, "export", source, "--output_dir", tmp_path / "out", "--format", *words), message
    )
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.transformers
def test_transformers_refuses_every_folder_in_paddles_format(tmp_path):
    source = save(build("LlamaForCausalLM"), tmp_path / "saved")
    assert (
        main(["export", str(source), "--format", "paddle", "--output_dir", str(tmp_path / "exported")]) == 0
    )
    trainer = trainer_for(llama(), tmp_path / "trained", [ASPCallback], unified_checkpoint=True, max_steps=1)
    trainer.train()
    trainer.save_model()
    script = """
import sys, transformers
for folder in sys.argv[1:]:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    except ValueError as error:
        print(error)
"""
    folders = [tmp_path / name for name in ("saved", "exported", "trained")]
    for python in ("TRANSFORMERS_PYTHON", "OPTIMUM_PYTHON"):
        printed = subprocess.check_output([os.environ[python], "-c", script, *folders], text=True)
        assert printed.count("is in Paddle's format") == 3
