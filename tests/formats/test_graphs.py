"""Exported graphs: every family and head, float16, large models, and the libraries that serve them."""

import json
import os
import resource
import signal
import subprocess

import numpy as np
import onnx
import onnxruntime
import paddle
import pytest
from onnx.reference import ReferenceEvaluator
from paddle import inference

from paddlenlp_asp import ASPError, compare, export, load_pretrained, verify
from paddlenlp_asp.models.families import FAMILIES
from paddlenlp_asp.models.families.encoder import Encoder
from tests.formats.test_export import FEED, logits
from tests.models.test_families import OWN_SETTINGS
from tests.ranks import on_ranks
from tests.support import ROOT
from tests.tasks.test_embed import POOLINGS, TEXTS, backbones, embedders, vectors  # noqa: F401
from tests.workflows.support import build, save

CLASSES = [
    name for family in FAMILIES.values() if isinstance(family, Encoder) for name in family.classes.values()
]


def imported(model, folder, **options):
    """As a user has it: in Hugging Face's format."""
    export(save(model, folder / "paddle", **options), format="hf", output_dir=folder / "hf")
    return folder / "hf"


def graph_of(source, name="onnx", **options):
    export(source, format="onnx", output_dir=source.with_name(name), **options)
    return source.with_name(name) / "model.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.exhaustive(cases="(Ernie|Electra|XLMRoberta|DistilBert)For(?!Sequence).*")
def test_each_class_of_encoder_runs_as_both_graphs(name, tmp_path):
    source = imported(
        build(name, num_hidden_layers=1, **OWN_SETTINGS["deberta-v2"] if "Deberta" in name else {}), tmp_path
    )
    has_choices = "Choice" in name
    model = load_pretrained(source)[0]
    model.num_choices = 3
    session = onnxruntime.InferenceSession(graph_of(source))
    axes = ["batch", *["choices"] * has_choices, "sequence"]
    assert all(given.shape == axes for given in session.get_inputs())
    names = [given.name for given in session.get_inputs()]
    feed = {key: np.stack([FEED[key], FEED[key][::-1]]) if has_choices else FEED[key] for key in names}
    expected = logits(model, **feed)
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-4)
    if "Deberta" in name:
        with pytest.raises(ASPError, match="use --format onnx"):
            export(source, format="inference", output_dir=tmp_path / "inference")
        return
    export(source, format="inference", output_dir=(folder := tmp_path / "inference"))
    config = inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    assert names == predictor.get_input_names()
    np.testing.assert_allclose(
        predictor.run(list(map(paddle.to_tensor, feed.values())))[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["RobertaModel", pytest.param("XLMRobertaModel", marks=pytest.mark.slow)])
def test_float16_counts_positions_past_2048(name, tmp_path, capsys):
    source = imported(build(name, max_position_embeddings=2102, num_hidden_layers=1), tmp_path)
    path = graph_of(source, dtype="float16")
    assert "stay in float32" not in capsys.readouterr().err
    feed = {"input_ids": np.full((1, 2100), 7), "attention_mask": np.ones((1, 2100), "int64")}
    # Unlike onnxruntime on a CPU, it really computes in float16.
    found = ReferenceEvaluator(str(path)).run(None, feed)[0]
    np.testing.assert_allclose(found, logits(load_pretrained(source)[0], **feed), atol=0.05)


@pytest.mark.parametrize("name", ["BertModel", "XLMRobertaModel", "MPNetModel"])
def test_only_the_mask_lies_between_the_product_of_attention_and_its_softmax(name, tmp_path):
    """That is the form which TensorRT fuses."""
    path = graph_of(save(build(name, num_hidden_layers=1), tmp_path / "model"), dtype="float16")
    nodes = onnx.load(path).graph.node
    makers = {node.output[0]: node for node in nodes}
    (softmax,) = [node for node in nodes if node.op_type == "Softmax"]
    masked = makers[softmax.input[0]]
    assert (masked.op_type, makers[masked.input[0]].op_type) == ("Add", "MatMul")
    assert [node.op_type for node in nodes if softmax.output[0] in node.input] == ["MatMul"]


def test_an_activation_that_would_overflow_stays_in_float32(tmp_path, capsys):
    model = build("BertForTokenClassification")
    layer = model.bert.encoder.layers[1]
    for weight in (layer.linear1.weight, layer.linear2.weight):
        weight.set_value(weight * 2000)
    path = graph_of(save(model, tmp_path / "model"), dtype="float16")
    assert "nodes stay in float32" in capsys.readouterr().err
    np.testing.assert_allclose(
        ReferenceEvaluator(str(path)).run(None, FEED)[0], logits(model, **FEED), atol=0.05
    )
    wide = [weight["name"] for weight in verify(path).weights if weight["dtype"] == "float32"]
    assert wide == ["bert.encoder.layers.1.linear2.weight"]


def test_a_graph_that_is_wrong_only_on_long_texts_is_not_kept(tmp_path, monkeypatch):
    from paddlenlp_asp.formats.onnx_draft import Scratch

    def without_last_position(scratch, values, tensor=Scratch.tensor):
        return tensor(scratch, np.r_[values[:-1], 0 * values[-1:]] if len(values) == 64 else values)

    monkeypatch.setattr(Scratch, "tensor", without_last_position)
    with pytest.raises(ASPError, match="differs from the model's"):
        graph_of(save(build("BertModel", max_position_embeddings=64), tmp_path / "model"))


@pytest.mark.parametrize("pooling", POOLINGS)
def test_an_embedder_gives_its_own_vector(pooling, backbones, tmp_path):  # noqa: F811
    source = embedders(backbones, tmp_path, pooling)[1]
    session = onnxruntime.InferenceSession(
        graph_of(source, dtype="float16" if pooling == "mean_tokens" else None)
    )
    feed = dict(
        load_pretrained(source)[1](TEXTS[:5], padding=True, return_attention_mask=True, return_tensors="np")
    )
    np.testing.assert_allclose(
        session.run(["sentence_embedding"], feed)[0], vectors(source, pooling, TEXTS[:5]), atol=5e-3
    )


def test_a_pooler_that_the_source_lacks_is_no_output(backbones, tmp_path):  # noqa: F811
    from safetensors.numpy import load_file, save_file

    source = embedders(backbones, tmp_path, "cls_token")[1]
    tensors = load_file(source / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if "pooler" not in name}, source / "model.safetensors")
    assert [output.name for output in onnx.load(graph_of(source)).graph.output] == [
        "last_hidden_state",
        "sentence_embedding",
    ]


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.formats.onnx_draft._LARGEST_FILE_BYTES", 2000)
    source = save(build("BertForSequenceClassification", hidden_size=48), tmp_path / "model", tokenizer=True)
    for name, options in {"float": {}, "int8": {"quantize": "int8", "calibration_file": TEXTS}}.items():
        path = graph_of(source, name, **options)
        assert sorted(file.name for file in path.parent.glob("*onnx*")) == ["model.onnx", "model.onnx_data"]
        assert verify(path).ok and compare(source, path, text_file=TEXTS).kl < 1e-3


def export_onto_a_full_disk(source, room):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    messages = []
    for format in ("onnx", "inference"):
        with pytest.raises(OSError) as raised:
            export(source, format=format, output_dir=source.with_name("out"))
        messages.append(str(raised.value))
    return messages


@pytest.mark.slow
@pytest.mark.parametrize("room", [16_384, 60_000], ids=["in the graph", "in the weights"])
def test_a_failed_write_is_not_blamed_on_the_model(room, tmp_path):
    source = save(build("BertModel", vocab_size=4000), tmp_path / "model")
    assert all(
        "File too large" in message for message in on_ranks(1, export_onto_a_full_disk, source, room)[0]
    )
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.transformers
def test_optimum_and_sentence_transformers_give_the_sources_answers(backbones, tmp_path):  # noqa: F811
    source = embedders(
        backbones, tmp_path, "mean_tokens", {"prompts": {"query": "two of "}, "default_prompt_name": "query"}
    )[1]
    modules = json.loads((source / "modules.json").read_text())
    (source / "modules.json").write_text(
        json.dumps(
            [
                module
                | {
                    "idx": at,
                    "name": str(at),
                    "type": module["type"].replace("st.", "sentence_transformers.models."),
                }
                for at, module in enumerate(modules)
            ]
        )
    )
    for file, more in {
        "1_Pooling": {"word_embedding_dimension": 16, "include_prompt": False},
        "2_Dense": {"in_features": 16, "out_features": 8},
    }.items():
        (path := source / file / "config.json").write_text(json.dumps(json.loads(path.read_text()) | more))
    cases = [["Embedder", source, graph_of(source).parent]]
    for head in ("SequenceClassification", "TokenClassification", "QuestionAnswering"):
        source = imported(build(f"BertFor{head}"), tmp_path / head, tokenizer=True)
        cases.append([head, source, graph_of(source).parent])
    command = [
        os.environ["OPTIMUM_PYTHON"],
        ROOT / "tests/formats/in_optimum.py",
        json.dumps([TEXTS[:6], cases], default=str),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("agrees") == len(cases), done.stderr[-3000:]
