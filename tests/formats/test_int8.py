import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import to_array
from polygraphy.tools.sparse import SparsityPruner

from paddlenlp_asp import load_pretrained
from tests.formats.test_export import FEED, logits
from tests.support import weights
from tests.workflows.support import WORDS, assert_rejected, build, run, save, succeed

INT8 = ("--format", "onnx", "--quantize", "int8")


@pytest.fixture
def text(tmp_path):
    random = np.random.default_rng(0)
    lines = (" ".join(random.choice(WORDS[5:11], random.integers(2, 9))) for _ in range(40))
    (path := tmp_path / "text.txt").write_text("\n".join(lines))
    return path


def saved(model, tmp_path, **settings):
    """Any family gets BERT's tokenizer."""
    bert = save(build("BertModel"), tmp_path / "tokenizer", tokenizer=True)
    source = save(model, tmp_path / "model", **settings)
    for name in ("vocab.txt", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(bert / name, source)
    return source


def export(capsys, source, text, *words):
    output = source.with_name("int8")
    result = succeed(
        capsys, "export", source, *INT8, "--calibration_file", text, "--output_dir", output, *words
    )
    return output / "model.onnx", result.out


def quantized_matmuls(path):
    """By its weight's name: the INT8 values and their scales, for each MatMul of two quantized inputs."""
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    arrays = {tensor.name: to_array(tensor) for tensor in model.graph.initializer}
    names = [node.input[1] for node in model.graph.node if node.op_type == "MatMulInteger"]
    weights = [name.removesuffix("_quantized") for name in names]
    return {name: (arrays[f"{name}_quantized"], arrays[f"{name}_scale"]) for name in weights}


def error(path, model):
    session = onnxruntime.InferenceSession(path)
    feed = {given.name: FEED[given.name] % 11 for given in session.get_inputs()}
    found, expected = session.run(None, feed)[0], logits(model, **feed)
    return np.square(found - expected).sum() / np.square(expected).sum()


@pytest.mark.parametrize(
    "name",
    [
        "BertForSequenceClassification",
        "DistilBertForQuestionAnswering",
        "RobertaForSequenceClassification",
        "XLMRobertaForTokenClassification",
        "ErnieForMaskedLM",
        "ElectraForSequenceClassification",
        "MPNetModel",
    ],
)
@pytest.mark.slow
@pytest.mark.exhaustive(cases="(Electra|XLMRoberta).*")
def test_each_family_is_quantized_by_channel_and_still_sparse(name, text, tmp_path, capsys):
    source = saved(build(name), tmp_path)
    model = load_pretrained(source)[0]
    path, printed = export(capsys, source, text)
    assert "as onnx in int8" in printed and "of its size in float32" in printed
    assert "On 10 held-out samples" in printed and " the float32 " in printed
    pruned = {name: weight for name, weight in weights(model).items() if (weight == 0).mean() == 0.5}
    matmuls = quantized_matmuls(path)
    assert len(matmuls) >= 12 and matmuls.keys() == pruned.keys()
    for name, (values, scales) in matmuls.items():
        assert values.dtype == np.int8 and not values[pruned[name] == 0].any()
        # Each row has been multiplied by a factor of its own.
        rows = zip(values * scales, pruned[name], strict=True)
        assert all(np.corrcoef(found, wanted)[0, 1] > 0.99 for found, wanted in rows if wanted.any())
    assert 0 < error(path, model) < 0.05
    verdict = run(capsys, "verify", shutil.move(path, tmp_path), "--json").json()
    tables = [found for found in verdict["weights"] if found["skipped"] == "embedding"]
    assert all(found["name"].endswith(".weight") for found in tables)
    quantized = [found["name"].split(".")[-2] for found in tables if found["dtype"] == "int8"]
    assert quantized == ([] if "MaskedLM" in type(model).__name__ else ["word_embeddings"])
    assert verdict["ok"] and verdict["checked"] == len(pruned)


def test_onnxruntime_computes_each_matmul_in_integers(text, tmp_path, capsys):
    """Left to itself, it would dequantize most of them, and be slower than in float32."""
    path, printed = export(capsys, saved(build("BertForSequenceClassification"), tmp_path), text)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert kinds.count("MatMulIntegerToFloat") == 12 and "All 12 Linear layers" in printed
    assert kinds.count("QuantizeLinear") == 8
    assert sorted(file.name for file in path.parent.glob("*.onnx*")) == ["model.onnx"]


def test_no_sum_overflows_on_a_cpu_without_vnni(text, tmp_path, capsys):
    """There, inputs of up to 255 meet the weights in pairs, and each pair's sum has 16 bits."""
    path, _ = export(capsys, saved(build("BertModel"), tmp_path), text)
    for values, _ in quantized_matmuls(path).values():
        pairs = values.astype(int).reshape(-1, 2, values.shape[1])
        largest = np.maximum(pairs.clip(min=0).sum(1), -pairs.clip(max=0).sum(1)).max(0)
        assert (255 * largest < 2**15).all() and (largest >= 126).all()
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    in_integers, in_float = (
        onnxruntime.InferenceSession(path, options).run(None, FEED)[0] for options in (None, plain)
    )
    assert np.square(in_integers - in_float).sum() < 1e-4 * np.square(in_float).sum()


def test_the_graph_for_tensorrt_is_half_precision_with_quantized_outputs(text, tmp_path, capsys):
    model = build("BertForSequenceClassification")
    path, printed = export(
        capsys, saved(model, tmp_path, exclude="*.0.linear1.*"), text, "--target", "tensorrt"
    )
    assert "All 12 Linear layers" in printed and "A sparse kernel can take 11 of them" in printed
    onnx.checker.check_model(graph := onnx.shape_inference.infer_shapes(onnx.load(path)), full_check=True)
    types = {entry.name: entry.type.tensor_type.elem_type for entry in graph.graph.value_info}
    makers = {node.output[0]: node for node in graph.graph.node}
    arrays = {tensor.name: to_array(tensor) for tensor in graph.graph.initializer}

    def first_beyond_bias(name):
        readers = [node for node in graph.graph.node if name in node.input]
        epilogue = [node for node in readers if node.op_type in ("Add", "Identity")]
        return {node.op_type for node in readers if node not in epilogue}.union(
            *(first_beyond_bias(node.output[0]) for node in epilogue)
        )

    matmuls = [
        node
        for node in graph.graph.node
        if node.op_type == "MatMul"
        and all(name in makers and makers[name].op_type == "DequantizeLinear" for name in node.input)
    ]
    assert len(matmuls) == 12
    for node in matmuls:
        weight, scales, zeros = (arrays[name] for name in makers[makers[node.input[1]].input[0]].input)
        assert (
            scales.shape == weight.shape[1:]
            and scales.min() > 0
            and zeros.dtype == np.int8
            and not zeros.any()
        )
        assert first_beyond_bias(node.output[0]) == {"QuantizeLinear"}
    heavy = [node for node in graph.graph.node if node.op_type in ("MatMul", "Softmax", "LayerNormalization")]
    assert {types[node.output[0]] for node in heavy} == {onnx.TensorProto.FLOAT16}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(path, options)
    for nodes in (graph.graph.node, onnx.load(tmp_path / "loaded.onnx").graph.node):
        assert sum(node.op_type == "DequantizeLinear" for node in nodes) == 3 * 12
    (oracle := SparsityPruner(graph)).check()
    assert len(oracle.sparse_tensors) == run(capsys, "verify", path, "--json").json()["checked"] == 11
    assert 0 < error(path, model) < 0.05


def with_outliers():
    """In each MLP, one channel is a thousand times as large as the others, and its weights are small."""
    model = build("BertModel")
    for layer in model.encoder.layers:
        bias, weight = layer.linear1.bias.numpy(), layer.linear2.weight.numpy()
        bias[0] = 1000
        weight[0] /= 1000
        layer.linear1.bias.set_value(bias)
        layer.linear2.weight.set_value(weight)
    return model


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_huge_channel_leaves_the_others_their_precision(target, text, tmp_path, capsys):
    model = with_outliers()
    path, printed = export(capsys, saved(model, tmp_path), text, "--target", target)
    assert "All 12 Linear layers" in printed and run(capsys, "verify", path, "--json").json()["checked"] == 12
    assert error(path, model) < 0.02


def test_an_answer_does_not_depend_on_the_batch_or_its_padding(text, tmp_path, capsys):
    path, _ = export(capsys, saved(build("BertForSequenceClassification"), tmp_path), text)
    session = onnxruntime.InferenceSession(path)
    together = session.run(None, FEED)[0]
    for row, length in enumerate(FEED["attention_mask"].sum(1)):
        alone = session.run(None, {name: values[None, row, :length] for name, values in FEED.items()})[0]
        np.testing.assert_allclose(alone[0], together[row], atol=1e-5)


def test_a_poor_file_fails_and_does_not_get_the_usual_name(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.formats.activation_ranges._SMOOTHING", 0)
    source, output = saved(model := with_outliers(), tmp_path), tmp_path / "int8"
    result = run(capsys, "export", source, *INT8, "--calibration_file", text, "--output_dir", output)
    assert result.status == 1 and "agrees poorly" in result.err.splitlines()[-1]
    assert not list(output.glob("*.onnx")) and error(output / "model.onnx.rejected", model) > 0.05


def test_calibration_ends_after_enough_tokens_unless_samples_are_asked_for(
    text, tmp_path, capsys, monkeypatch
):
    source = saved(build("BertModel"), tmp_path)

    def graph(*words):
        path, _ = export(capsys, source, text, *words)
        content = onnx.load(path).graph.initializer
        shutil.rmtree(path.parent)
        return content

    from_all = graph()
    monkeypatch.setattr("paddlenlp_asp.formats.quantization._CALIBRATION_TOKENS", 10)
    assert graph() != from_all
    assert graph("--num_samples", 40) == from_all


def test_a_half_model_with_one_line_of_text(text, tmp_path, capsys):
    text.write_text("a sparse model")
    model = build("BertForSequenceClassification").to(dtype="float16")
    path, printed = export(capsys, saved(model, tmp_path, exclude="*.0.linear1.*"), text)
    assert "On 1 calibration sample, as the file has no others" in printed
    assert run(capsys, "verify", path, "--json").json()["checked"] == 11


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (INT8, "needs --calibration_file"),
        ((*INT8, "--calibration_file", "gone.txt"), "gone.txt"),
        ((*INT8, "--calibration_file", "text.txt", "--dtype", "float16"), "leave out --dtype"),
        ((*INT8, "--calibration_file", "text.txt", "--max_seq_length", 9999), "max_seq_length must be"),
        (("--format", "hf", "--quantize", "int8"), "needs --format onnx"),
        (("--format", "onnx", "--calibration_file", "text.txt"), "only for --quantize"),
    ],
)
def test_bad_options_leave_nothing(words, message, text, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save(build("BertModel"), tmp_path / "model", tokenizer=True)
    assert_rejected(run(capsys, "export", source, *words, "--output_dir", "out"), message)
    assert sorted(tmp_path.iterdir()) == [source, text]
