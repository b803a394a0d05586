"""`compress` in the folder of an earlier run."""

import json
import shutil
from pathlib import Path

import pytest
from tqdm import tqdm

from paddlenlp_asp import compress, load_pretrained, recover
from tests.support import ROOT
from tests.workflows.support import (
    contents,
    sentences,
)


def test_a_finished_run_is_never_replaced(dense, finished):
    result, out, options = finished
    before = contents(out)
    assert vars(compress(dense, output_dir=out, **options)) == vars(result)
    with pytest.raises(ValueError, match="another run"):
        compress(dense, output_dir=out, **options | {"max_loss": 0.5})
    assert contents(out) == before


@pytest.mark.parametrize(
    "changed", ["dense/config.json", "dense/sentence_bert_config.json", "out/model.onnx"]
)
def test_a_finished_run_is_reused_only_if_nothing_has_changed(changed, dense, finished, tmp_path):
    model, out = shutil.copytree(dense, tmp_path / "dense"), shutil.copytree(finished[1], tmp_path / "out")
    assert compress(model, output_dir=out, **finished[2]).ok
    file = tmp_path / changed
    file.write_bytes(file.read_bytes() + b" " if file.exists() else b"{}")
    with pytest.raises(ValueError, match=r"had another config|no longer has the model\.onnx"):
        compress(model, output_dir=out, **finished[2])


def test_a_report_of_format_1_still_opens(dense, finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "out")
    report = json.loads((ROOT / "tests/released/data/d7ac3d3/report.json").read_text())
    report["inputs"] |= {name: finished[0].inputs[name] for name in ("model", "text_file")}
    (out / "report.json").write_text(json.dumps(report))
    result = compress(dense, output_dir=out, **finished[2])
    assert vars(result) == report and str(result).endswith(report["verdict"])


def labelled(dense, flip=lambda at: False):
    """Rows whose labels are the model's own answers, but for those that `flip` chooses."""
    model, tokenizer = load_pretrained(dense)
    classes = [model(**tokenizer(text, return_tensors="pd")).argmax().item() for text in sentences(120, 5)]
    return [{"text": text, "label": classes[at] ^ flip(at)} for at, text in enumerate(sentences(120, 5))]


def test_labels_must_fit_and_corrected_ones_are_not_ignored(dense, tmp_path):
    options = {"text_file": sentences(60), "max_loss": 0.6, "max_steps": 1, "format": "hf", "num_samples": 24}
    with pytest.raises(ValueError, match="not clearly better than chance"):
        compress(dense, eval_file=labelled(dense, lambda at: True), output_dir=tmp_path / "wrong", **options)
    options["output_dir"] = tmp_path / "out"
    assert compress(dense, eval_file=labelled(dense, lambda at: at % 10 == 0), **options).dense < 1
    with pytest.raises(ValueError, match="had other labels"):
        compress(dense, eval_file=labelled(dense), **options)


def test_the_users_own_files_are_neither_replaced_nor_deleted(dense, tmp_path):
    options = {"text_file": sentences(60), "max_steps": 1, "format": "hf", "num_samples": 24}
    failed = compress(dense, output_dir=tmp_path / "out", **options)
    assert not failed.ok and "too little to tell" in failed.verdict
    own = [
        tmp_path / "out" / name
        for name in ("config.json", "work/notes.txt", f"{failed.best_attempt}/notes.txt")
    ]
    for file in own:
        file.write_text("{}")
    with pytest.raises(ValueError, match="has changed since it was written"):
        compress(dense, output_dir=tmp_path / "out", **options)
    with pytest.raises(ValueError, match=r"config\.json, which no run has written"):
        compress(dense, output_dir=tmp_path / "out", max_loss=0.9, **options)
    assert own.pop(0).rename(tmp_path / "moved").read_text() == "{}"
    assert compress(dense, output_dir=tmp_path / "out", max_loss=0.9, **options).ok
    assert sorted(filter(Path.is_file, (tmp_path / "out/work").rglob("*"))) == sorted(own)


@pytest.mark.slow
def test_a_run_that_is_stopped_in_each_stage_ships_the_same_file(dense, finished, tmp_path, monkeypatch):
    stops, begin, begun = ["Pruning", "Calibrating", "Measuring layers"], tqdm.__init__, []

    def stopping(bar, *args, desc="", **options):
        begin(bar, *args, desc=desc, **options)
        begun.append(desc or "")
        if stops and begun[-1].startswith(stops[0]):
            raise KeyboardInterrupt(stops.pop(0))

    monkeypatch.setattr(tqdm, "__init__", stopping)
    for _ in list(stops):
        with pytest.raises(KeyboardInterrupt):
            compress(dense, output_dir=tmp_path, **finished[2])
        assert not (tmp_path / "model.onnx").exists()
    with pytest.raises(ValueError, match="another text_file"):
        compress(dense, output_dir=tmp_path, **finished[2] | {"text_file": sentences(200, 1)})
    assert compress(dense, output_dir=tmp_path, **finished[2]).loss == finished[0].loss
    assert sum(desc.startswith("Pruning") for desc in begun) == 2
    assert (tmp_path / "model.onnx").read_bytes() == (finished[1] / "model.onnx").read_bytes()


@pytest.mark.slow
def test_so_does_one_that_is_stopped_just_as_a_recovery_ends(dense, finished, tmp_path, monkeypatch):
    options = finished[2] | {"max_loss": 0.05, "format": "hf"}
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.search._MOST_GAIN", float("inf"))
    wanted = compress(dense, output_dir=tmp_path / "whole", **options)

    def stopping(*args, **options):
        recover(*args, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("paddlenlp_asp.workflows.compress.ranks.recover", stopping)
        compress(dense, output_dir=tmp_path / "stopped", **options)
    found = compress(dense, output_dir=tmp_path / "stopped", **options)
    assert (found.attempts, found.files) == (wanted.attempts, wanted.files)
