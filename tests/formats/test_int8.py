import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import to_array
from polygraphy.tools.sparse import SparsityPruner

from paddlenlp_asp import load_pretrained
from paddlenlp_asp.formats import quantization
from paddlenlp_asp.formats.activation_ranges import CALIBRATIONS, Histogram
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
    makers = {node.output[0]: node for node in model.graph.node if node.op_type == "DequantizeLinear"}
    for node in model.graph.node:
        if "uantizeLinear" in node.op_type and len(node.input) > 2:
            assert arrays[node.input[2]].dtype == np.int8 and not arrays[node.input[2]].any()
    return {
        maker.input[0].removesuffix("_quantized"): (arrays[maker.input[0]], arrays[maker.input[1]])
        for node in model.graph.node
        if node.op_type == "MatMul" and node.input[0] in makers and (maker := makers.get(node.input[1]))
    }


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
def test_each_family_is_symmetric_per_channel_and_still_sparse(name, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(quantization, "_GOOD", np.inf)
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
        sums = pruned[name].reshape(-1, 2, len(scales)).sum(1)
        np.testing.assert_allclose(scales, abs(np.r_[pruned[name], sums]).max(0) / 127, rtol=1e-5)
        assert (abs(values * scales - pruned[name]) <= 0.501 * scales).all()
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
    assert kinds.count("MatMulIntegerToFloat") == 12 and "12 of 12 MatMuls" in printed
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


def test_the_graph_for_tensorrt_is_half_precision_with_quantized_outputs(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(quantization, "_GOOD", np.inf)
    model = build("BertForSequenceClassification")
    path, _ = export(capsys, saved(model, tmp_path), text, "--target", "tensorrt")
    onnx.checker.check_model(graph := onnx.shape_inference.infer_shapes(onnx.load(path)), full_check=True)
    types = {entry.name: entry.type.tensor_type.elem_type for entry in graph.graph.value_info}
    makers = {node.output[0]: node for node in graph.graph.node}
    arrays = {tensor.name: to_array(tensor) for tensor in graph.graph.initializer}

    def first_beyond_epilogue(name):
        readers = [node for node in graph.graph.node if name in node.input]
        epilogue = [node for node in readers if node.op_type in ("Add", "Identity", "Mul", "Div", "Erf")]
        return {node.op_type for node in readers if node not in epilogue}.union(
            *(first_beyond_epilogue(node.output[0]) for node in epilogue)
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
        assert first_beyond_epilogue(node.output[0]) == {"QuantizeLinear"}
    heavy = [node for node in graph.graph.node if node.op_type in ("MatMul", "Softmax", "LayerNormalization")]
    assert {types[node.output[0]] for node in heavy} == {onnx.TensorProto.FLOAT16}
    (oracle := SparsityPruner(graph)).check()
    assert len(oracle.sparse_tensors) == run(capsys, "verify", path, "--json").json()["checked"] == 12
    assert 0 < error(path, model) < 0.05


def with_outliers(layers):
    """One channel of these layers' MLPs is huge for every token, and unused."""
    model = build("BertModel")
    for layer in (model.encoder.layers[at] for at in layers):
        bias, weight = layer.linear1.bias.numpy(), layer.linear2.weight.numpy()
        bias[0], weight[0] = 1e4, 0
        layer.linear1.bias.set_value(bias)
        layer.linear2.weight.set_value(weight)
    return model


def test_a_matmul_that_no_range_suits_stays_in_float(text, tmp_path, capsys):
    path, printed = export(capsys, saved(model := with_outliers([1]), tmp_path), text)
    assert (
        len(quantized_matmuls(path)) == 11 and "Left in float: encoder.layers.1.linear2.weight.\n" in printed
    )
    assert (verdict := run(capsys, "verify", path, "--json").json())["ok"] and verdict["checked"] == 12
    assert error(path, model) < 0.02


def test_a_poor_file_fails_and_does_not_get_the_usual_name(text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(quantization, "_LEAST_GAIN", 1)
    source, output = saved(model := with_outliers([0, 1]), tmp_path), tmp_path / "int8"
    result = run(capsys, "export", source, *INT8, "--calibration_file", text, "--output_dir", output)
    assert result.status == 1 and "agrees poorly" in result.err.splitlines()[-1]
    assert not list(output.glob("*.onnx")) and error(output / "model.onnx.rejected", model) > 0.05


def test_a_half_model_with_one_line_of_text(text, tmp_path, capsys):
    text.write_text("a sparse model")
    model = build("BertForSequenceClassification").to(dtype="float16")
    path, printed = export(capsys, saved(model, tmp_path, exclude="*.0.linear1.*"), text)
    assert "On 1 calibration sample, as the file has no others" in printed
    assert run(capsys, "verify", path, "--json").json()["checked"] == 11


@pytest.mark.parametrize("seed", range(5))
def test_ranges_scale_with_the_values_and_one_huge_token_does_not_set_them(seed):
    def ranges(*parts):
        histogram = Histogram()
        for part in parts:
            histogram.add(part)
        return np.array([histogram.range(name) for name in CALIBRATIONS])

    random = np.random.default_rng(seed)
    tokens, scale = np.float32(random.laplace(size=(500, 64))), np.float32(2.0 ** random.integers(-30, 30))
    plain = ranges(tokens)
    assert (np.diff(plain) >= 0).all() and 1 <= plain[-1] / abs(tokens).max() < 1.01
    np.testing.assert_allclose(ranges(scale * tokens[250:], scale * tokens[:250], 0 * tokens), scale * plain)
    assert ranges(tokens, 50 * tokens[:1])[0] < 2 * plain[0]
    assert (ranges(0 * tokens) > 0).all()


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
