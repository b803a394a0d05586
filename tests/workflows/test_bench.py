import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from paddlenlp_asp import bench, export
from paddlenlp_asp.formats.timing import TENSORRT, Timing
from paddlenlp_asp.workflows.bench import verdict_of
from tests.workflows.support import assert_rejected, build, run, save, succeed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = save(build("BertModel", num_hidden_layers=1), tmp_path_factory.mktemp("bench") / "model")
    export(source, format="onnx", output_dir=source.with_name("onnx"))
    return source.with_name("onnx")


@pytest.fixture
def with_gpu(tmp_path, monkeypatch):
    """Puts an `nvidia-smi` on the path that prints the given line."""

    def install(line):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


def test_rows_for_each_file_and_size_and_a_verdict(folder, with_gpu, capsys):
    with_gpu("No devices were found")
    words = ["bench", folder, "--batch_sizes", 4, 1, "--max_seq_length", 16]
    rows = succeed(capsys, *words, "--json").json()
    assert [(row["file"], row["provider"], row["batch_size"]) for row in rows] == [
        (str(folder / "model.onnx"), "CPUExecutionProvider", size) for size in (1, 4)
    ]
    assert all(0 < row["quartiles"][0] <= row["milliseconds"] <= row["quartiles"][1] for row in rows)
    assert "cannot pay here, because this is a CPU" in succeed(capsys, *words).out.splitlines()[-1]
    assert_rejected(run(capsys, *words[:-1], 17), "cannot run")
    assert_rejected(run(capsys, "bench", folder, "--batch_sizes", 0), "above 0")
    assert_rejected(run(capsys, "bench", folder.with_name("model")), "is not an ONNX file")


def test_a_provider_that_falls_back_to_the_cpu_is_not_taken_for_a_gpu(folder, monkeypatch, capsys):
    monkeypatch.setattr(
        onnxruntime,
        "get_available_providers",
        lambda: [TENSORRT, "CUDAExecutionProvider", "CPUExecutionProvider"],
    )
    result = bench(folder, batch_sizes=[2], max_seq_length=8)
    assert [(row["provider"], row["sparsity"]) for row in result.rows] == [("CPUExecutionProvider", None)]
    assert "it does not start" in result.verdict and f"{TENSORRT} failed" in capsys.readouterr().err


def graph_of(path, length="sequence", outputs=("logits",)):
    nodes = [helper.make_node("Cast", ["input_ids"], [name], to=TensorProto.FLOAT) for name in outputs]
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", length])
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "graph", [ids], results)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def test_a_graph_of_a_fixed_length_is_reported_with_that_length(tmp_path):
    result = bench([graph_of(tmp_path / "open.onnx"), graph_of(tmp_path / "short.onnx", 8)], batch_sizes=[1])
    assert [row["tokens"] for row in result.rows] == [128, 8]
    assert "short.onnx, fixed at 8 tokens" in str(result) and str(result).count("fixed at") == 1


@pytest.fixture
def sessions(monkeypatch):
    """Lets the CPU stand in for TensorRT, and lists the sessions that are made."""
    made = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers):
            super().__init__(path, options, providers=["CPUExecutionProvider"])
            ((self.provider, self.options),) = providers
            self.level = options.graph_optimization_level
            made.append(self)

        def get_providers(self):
            return [self.provider]

        def run(self, names, feed):
            self.fetched = names
            return super().run(names, feed)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, "CPUExecutionProvider"])
    return made


def test_tensorrt_gets_each_good_file_as_it_is(sessions, tmp_path, capsys):
    (bad := tmp_path / "bad.onnx").write_text("no graph")
    good = graph_of(tmp_path / "good.onnx", outputs=["last_hidden_state", "sentence_embedding"])
    rows = bench([bad, good], batch_sizes=[2]).rows
    assert [(row["file"], row["provider"]) for row in rows] == 2 * [(str(good), TENSORRT)]
    assert f"cannot run {bad}" in capsys.readouterr().err
    assert [one.options for one in sessions] == [{"trt_sparsity_enable": on} for on in (False, True)]
    assert all(
        one.level.name == "ORT_DISABLE_ALL" and one.fetched == ["sentence_embedding"] for one in sessions
    )
    assert_rejected(run(capsys, "bench", bad), "cannot run")


def test_a_missing_library_is_named_and_no_file_is_blamed(sessions, tmp_path, monkeypatch, capsys):
    (ldd := tmp_path / "ldd").write_text(
        "#!/bin/sh\necho 'libm.so.6 => not found libnvinfer.so.99 => not found'"
    )
    ldd.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = bench(graph_of(tmp_path / "good.onnx"), batch_sizes=[1])
    assert [row["provider"] for row in result.rows] == ["CPUExecutionProvider"]
    assert "libnvinfer.so.99 is missing" in result.verdict and "good.onnx" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpu", "provider", "gains", "words"),
    [
        (
            "NVIDIA A100, 8.0",
            TENSORRT,
            [1.2, 0.9, 1.1, 1.3],
            "from a batch size of 16, and at 64 it makes b 1.30 times",
        ),
        ("NVIDIA A100, 8.0", TENSORRT, [1.2, 1.2, 1.2, 1.02], "does not pay here at a batch size of 64"),
        ("Tesla T4, 7.5", TENSORRT, [1.2] * 4, "the Tesla T4 is older than Ampere"),
        ("NVIDIA A100, 8.0", "CUDAExecutionProvider", [1.2] * 4, "TensorRT provider, which is missing"),
    ],
)
def test_the_verdict_on_a_gpu(gpu, provider, gains, words, with_gpu):
    with_gpu(gpu)
    timings = [
        Timing(file, provider, 4**at, sparsity, time, (0.99 * time, 1.01 * time), 128)
        for at, gain in enumerate(gains)
        for file, sparsity, time in [("a", False, 9), ("a", True, 9), ("b", False, gain), ("b", True, 1)]
    ]
    assert words in verdict_of(timings, failures=[])
