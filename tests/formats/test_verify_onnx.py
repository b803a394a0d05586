import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array, to_array
from onnxruntime.quantization import QuantType, quantize_dynamic

from paddlenlp_asp.cli import main
from paddlenlp_asp.patches import graphs
from tests.formats.test_verify import sparse
from tests.workflows.support import assert_rejected, build, run, save, succeed

NAME = "bert.encoder.layers.1.linear2.weight"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    source = save(build("BertForSequenceClassification"), folder / "model")
    assert main(["export", str(source), "--format", "onnx", "--output_dir", str(folder / "out")]) == 0
    return folder / "out"


@pytest.fixture
def path(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "out") / "model.onnx"


def verdict(capsys, *words):
    return run(capsys, "verify", *words, "--json").json()


def make_dense(path, prefix):
    """Give the first group of one weight four values."""
    model = onnx.load(path)
    tensor = next(t for t in model.graph.initializer if t.name.startswith(prefix) and len(t.dims) == 2)
    values = to_array(tensor).copy()
    values[:4, 0] = 3
    tensor.CopyFrom(from_array(values, tensor.name))
    onnx.save(model, path)


def test_the_file_alone_knows_its_pattern_and_its_exceptions(tmp_path, capsys):
    settings = {"pattern": "1:4", "exclude": "*.0.linear1.*", "include": "*pooler*"}
    source = save(build("BertForSequenceClassification"), tmp_path / "model", **settings)
    succeed(
        capsys, "export", source, "--format", "onnx", "--dtype", "float16", "--output_dir", tmp_path / "out"
    )
    before, after = (
        verdict(capsys, source),
        verdict(capsys, shutil.move(tmp_path / "out/model.onnx", tmp_path)),
    )
    assert after["ok"] and (after["pattern"], after["layout"], after["checked"]) == ("1:4", "onnx", 12)
    statuses = [
        {weight["name"]: weight["skipped"] for weight in found["weights"]} for found in (before, after)
    ]
    assert statuses[0].items() <= statuses[1].items()


def test_one_dense_group_fails_and_paddle_is_not_imported(path, capsys):
    assert verdict(capsys, path.parent)["checked"] == 12 and run(capsys, "verify", path).status == 0
    make_dense(path, NAME)
    script = "import sys, paddlenlp_asp.cli as cli; print(cli.main(sys.argv[1:]), 'paddle' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "verify", path], capture_output=True, text=True)
    assert done.stdout.endswith(f"{NAME} [0:4, 0] has 4 non-zero values: 3, 3, 3, 3.\n1 False\n"), done.stderr
    assert verdict(capsys, path, "--exclude", NAME)["ok"]


def test_without_names_or_a_record_the_graph_tells_heads_from_layers(path, capsys):
    """As in the first release's files, and in those of other exporters."""
    model = onnx.load(path)
    del model.metadata_props[:]
    names = {tensor.name: f"onnx::MatMul_{at}" for at, tensor in enumerate(model.graph.initializer)}
    for tensor in model.graph.initializer:
        tensor.name = names[tensor.name]
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    onnx.save(model, path)
    assert (found := verdict(capsys, path))["ok"] and found["checked"] == 12
    path.with_name("model_config.json").unlink()
    make_dense(path, names[NAME])
    assert (found := verdict(capsys, path))["failed"] == 1 and found["checked"] == 12


def test_the_mask_of_a_padding_row_is_no_dense_layer(tmp_path, capsys, monkeypatch):
    """The first release left these masks in the file."""
    monkeypatch.setattr(graphs, "_mask_padding_rows", lambda *_: None)
    source = save(build("MPNetModel"), tmp_path / "model")
    succeed(capsys, "export", source, "--format", "onnx", "--output_dir", tmp_path / "out")
    found = verdict(capsys, tmp_path / "out")
    assert found["ok"] and [weight["skipped"] for weight in found["weights"]].count("embedding") == 5


def test_a_record_cannot_call_a_layer_an_embedding(path, capsys):
    make_dense(path, NAME)
    record = json.loads((model := onnx.load(path)).metadata_props[0].value)
    model.metadata_props[0].value = json.dumps(record | {"weights": record["weights"] | {NAME: "embedding"}})
    onnx.save(model, path)
    assert verdict(capsys, path)["first_problem"].startswith(NAME)


@pytest.mark.parametrize(
    ("tail", "in_function", "scalar", "ok"),
    [(1, False, -np.inf, True), (8, False, 1, False), (1, False, np.nan, False), (8, True, 1, False)],
)
def test_dense_layers_and_nan_cannot_hide_behind_the_last_residual(
    tail, in_function, scalar, ok, tmp_path, capsys
):
    def constant(name, values):
        return helper.make_node("Constant", [], [name], value=from_array(np.float32(values)))

    block = [constant("w", sparse(32, 32)), helper.make_node("MatMul", ["x", "w"], ["a"])]
    block.append(helper.make_node("Add", ["x", "a"], ["h0"]))
    rest = [constant("scalar", [[scalar]])]
    for at in range(tail):
        rest += [
            constant(f"w{at}", np.ones((32, 32))),
            helper.make_node("MatMul", [f"h{at}", f"w{at}"], [f"h{at + 1}"]),
        ]
    rest.append(helper.make_node("Add", [f"h{tail}", "scalar"], ["y"]))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    functions = [helper.make_function("own", "Rest", ["h0"], ["y"], rest, opsets[:1])] if in_function else []
    nodes = block + ([helper.make_node("Rest", ["h0"], ["y"], domain="own")] if in_function else rest)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 32])] for name in "xy"]
    model = helper.make_model(
        helper.make_graph(nodes, "graph", *ends), opset_imports=opsets, functions=functions
    )
    onnx.save(model, tmp_path / "model.onnx")
    assert verdict(capsys, tmp_path)["ok"] == ok


@pytest.mark.parametrize("per_channel", [False, True])
def test_an_unsigned_weights_zero_is_its_zero_point(per_channel, path, capsys):
    quantize_dynamic(path, path, per_channel=per_channel, weight_type=QuantType.QUInt8)
    assert (found := verdict(capsys, path))["ok"] and found["checked"] == 12
    make_dense(path, NAME)
    assert verdict(capsys, path)["first_problem"].startswith(NAME)


def test_the_products_that_onnxruntime_fuses_are_checked(path, capsys):
    quantize_dynamic(path, path, per_channel=True, weight_type=QuantType.QUInt8)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(fused := path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    operators = {node.op_type for node in onnx.load(fused).graph.node}
    assert {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"} <= operators
    assert (found := verdict(capsys, fused))["ok"] and found["checked"] == 12


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("form", ["MatMul", "Gemm", "Transpose"])
def test_the_axis_is_the_one_that_the_graph_reduces(form, external, tmp_path, capsys):
    nodes = {
        "MatMul": [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "Gemm": [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)],
        "Transpose": [
            helper.make_node("Transpose", ["w"], ["t"]),
            helper.make_node("MatMul", ["x", "t"], ["y"]),
        ],
    }[form]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 32])] for name in "xy"]
    for flipped in (False, True):
        weight = from_array(np.ascontiguousarray(sparse(32, 32).T if flipped else sparse(32, 32)), "w")
        model = helper.make_model(helper.make_graph(nodes, "graph", *ends, [weight]))
        onnx.save(model, path := tmp_path / f"{flipped}.onnx", save_as_external_data=external)
        assert verdict(capsys, path)["ok"] == (flipped == (form != "MatMul"))


@pytest.mark.parametrize("operator", ["QGemm", "QAttention", "QLinearConv"])
def test_the_weight_of_an_unknown_operator_never_passes(operator, tmp_path, capsys):
    """It has the pattern along axis 0, but the operator may reduce the other one."""
    weight = from_array(np.int8(sparse(32, 32) != 0), "w")
    node = helper.make_node(operator, ["x", "", "", "w"], ["y"], transB=1)
    ends = [[helper.make_tensor_value_info(name, TensorProto.INT8, [1, 32])] for name in "xy"]
    onnx.save(helper.make_model(helper.make_graph([node], "graph", *ends, [weight])), tmp_path / "model.onnx")
    result = run(capsys, "verify", tmp_path)
    assert result.status == 1 and "not a Linear or convolution weight" in result.out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "cut short"),
        (os.remove, "No such file"),
        (lambda path: os.truncate(path, 0), "no complete graph"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    ],
)
def test_unusable_input(damage, message, path, capsys):
    assert_rejected(run(capsys, "verify", path, "--layout", "hf"), "not for ONNX")
    damage(path)
    assert_rejected(run(capsys, "verify", path), message)
