"""What `compress` ships, and what it reports."""

import json
import shlex
import sys
from html.parser import HTMLParser

import onnx
import pytest

from paddlenlp_asp import ASPError, compare, compress, prune_model, verify
from paddlenlp_asp.formats.timing import CPU, TENSORRT
from paddlenlp_asp.workflows.compress.report import speed_in_words
from tests.workflows.compress.support import MARKUP, quarters_of
from tests.workflows.support import (
    classifier,
    contents,
    sentences,
    succeed,
)


def test_it_ships_a_sparse_int8_file_with_its_report(dense, finished):
    result, out, _ = finished
    report = json.loads((out / "report.json").read_text())
    assert report == vars(result) and (result.ok, result.metric, result.sparse_share) == (
        True,
        "estimated_score",
        1,
    )
    assert 0 < result.loss == pytest.approx(1 - result.compressed / result.dense)
    assert verify(out).ok and "int8" in {weight["dtype"] for weight in verify(out).weights}
    assert result.models["compressed"]["bytes"] == (out / "model.onnx").stat().st_size
    assert list(result.models) == ["dense", "dense_int8", "compressed"] and len(result.layers) == 6
    assert [
        path.name for path in out.iterdir() if path.is_dir() or path.is_symlink() or path.name[0] == "."
    ] == ["sparse_model"]
    assert verify(out / "sparse_model").ok
    assert result.timed.endswith("CPUExecutionProvider") and "2:4 pays only on a GPU" in result.speed
    assert "script" not in json.dumps(report) and str(dense.parent) not in json.dumps(report)


def test_the_reported_loss_is_the_files_on_text_that_nothing_learned_from(dense, finished):
    result, out, options = finished
    parts = [quarters_of(options["text_file"], dense, *bounds) for bounds in ((0, 1), (1, 2), (2, 4))]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 200 and result.examples == len(parts[1])
    assert compare(dense, out / "model.onnx", text_file=parts[1]).loss == pytest.approx(result.loss)


def test_a_run_for_a_cpu_starts_with_a_command_for_dense_int8(dense, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.output.search_and_ship", sys.exit)
    text = tmp_path / "my text.csv"
    text.write_text("\n".join(["first,second", *(f"{line},{line}" for line in sentences(200))]))
    with pytest.raises(SystemExit):
        compress(dense, text_file=text, text_columns="second", output_dir=tmp_path / "out")
    notice, command = capsys.readouterr().err.split("run: ")
    assert "dense INT8 is as fast" in notice
    assert "in int8" in succeed(capsys, *shlex.split(command)[1:]).out


def test_the_folder_holds_none_of_the_text(finished):
    assert not [name for name, content in contents(finished[1]).items() if content and b"alert(" in content]


def test_the_page_is_self_contained_and_shows_text_as_text(finished):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            words.append(data)

    tags, links, words = set(), [], []
    (page,) = finished[1].parent.glob("out-changes-*.html")
    Page().feed(page.read_text())
    assert "script" not in tags and MARKUP in "".join(words) and finished[0].verdict in words
    assert [link[:22] for link in links] == ["data:image/png;base64,"]


@pytest.mark.parametrize("runtime", [CPU, TENSORRT])
def test_only_sparse_kernels_get_the_credit_for_a_gain_in_speed(runtime):
    words = speed_in_words({"dense": 30, "dense_int8": 12, "compressed": 10}, runtime, "dense")
    assert "1.2 times the speed of dense INT8" in words and ("No sparse kernel" in words) == (runtime == CPU)
    assert ("3.0 times the speed of the dense model in float16" in words) == (runtime == TENSORRT)


@pytest.mark.parametrize("dtype", ["float16", pytest.param(None, marks=pytest.mark.slow)])
def test_a_file_for_tensorrt_stands_beside_dense_float16_and_has_no_time_from_a_cpu(
    dtype, dense, finished, tmp_path, capsys
):
    options = finished[2] | {"output_dir": tmp_path / "out", "target": "tensorrt"}
    result = compress(dense, dtype=dtype, **options)
    assert "too narrow to be expected to gain" in capsys.readouterr().err
    graph = onnx.load(tmp_path / "out/model.onnx").graph
    assert ("QuantizeLinear" in {node.op_type for node in graph.node}) == (dtype is None)
    checked = verify(tmp_path / "out")
    assert result.ok and checked.ok and {weight["dtype"] for weight in checked.weights} == {"float16"}
    assert ("dense_int8" in result.models) == (dtype is None) and "dense, float16" in str(result)
    assert result.models["dense"]["bytes"] < finished[0].models["dense"]["bytes"]
    assert result.timed is None and {model["milliseconds"] for model in result.models.values()} == {None}
    assert "not timed" in str(result) and "The time is" not in (tmp_path / "out/report.html").read_text()
    if dtype:
        with pytest.raises(ASPError, match="another dtype"):
            compress(dense, **options)
        with pytest.raises(ASPError, match="A CPU gains nothing"):
            compress(dense, dtype=dtype, **options | {"target": "cpu"})


def test_half_precision_for_transformers_has_no_time_from_a_cpu(tmp_path):
    source = classifier(tmp_path / "sparse", prune_model)
    result = compress(
        source, text_file=sentences(800), format="hf", dtype="float16", output_dir=tmp_path / "out"
    )
    assert result.timed is None and {model["milliseconds"] for model in result.models.values()} == {None}


def test_a_model_that_came_pruned_is_not_called_dense_and_gets_all_the_text_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.job._ROWS", 40)
    source = classifier(tmp_path / "sparse", prune_model)
    result = compress(source, text_file=sentences(2000), format="hf", output_dir=tmp_path / "out")
    assert result.ok and result.compared_with == "given" and "pruned already" in result.verdict
    # A budget of 1% needs 150 examples.
    assert result.examples == 160 and "Dense" not in str(result) + (tmp_path / "out/report.html").read_text()
