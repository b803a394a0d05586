import onnxruntime
import pytest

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
    assert "could not run these files" in result.verdict and f"{TENSORRT} failed" in capsys.readouterr().err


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
        Timing(file, provider, 4**at, sparsity, time, (0.99 * time, 1.01 * time))
        for at, gain in enumerate(gains)
        for file, sparsity, time in [("a", False, 9), ("a", True, 9), ("b", False, gain), ("b", True, 1)]
    ]
    assert words in verdict_of(timings, has_failed=False)
