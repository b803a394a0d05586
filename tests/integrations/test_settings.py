"""Where a run's settings come from: the flags, the callback, the command line and the checkpoint."""

import json
import sys
from dataclasses import fields

import pytest
from paddlenlp.trainer import TrainingArguments

from paddlenlp_asp import ASPCallback, ASPError, ASPTrainingArguments
from paddlenlp_asp.config import ASPConfig
from tests.support import llama, trainer_for


def test_the_flags_are_the_fields_of_the_config():
    flags = {one.name: one.default for one in fields(ASPTrainingArguments) if one.name.startswith("asp_")}
    assert flags == {f"asp_{one.name}": one.default for one in fields(ASPConfig)}
    for name in flags:
        assert f"{name}:" in ASPTrainingArguments.__doc__


@pytest.mark.parametrize(
    ("words", "rejected"),
    [
        ("--tensor_parallel_degree 2", "tensor_parallel_degree 2"),
        ("--pipeline_parallel_degree=4", "pipeline_parallel_degree 4"),
        ("--sharding stage1 --sharding_degree 2", "sharding_parallel_degree 2"),
        ("run.json", "tensor_parallel_degree 8"),
        ("run.yaml", "sharding_parallel_degree 2"),
        ("run.json --tensor_parallel_degree 1", None),
        ("--tensor_parallel_degree -1 --polynomial_degree 3", None),
    ],
)
def test_the_callback_rejects_degrees_that_stock_arguments_erase(words, rejected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"tensor_parallel_degree": 8}))
    (tmp_path / "run.yaml").write_text("sharding_parallel_degree: 2\n# tensor_parallel_degree: 2\n")
    monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
    assert TrainingArguments("out", tensor_parallel_degree=2).tensor_parallel_degree == -1
    if rejected:
        with pytest.raises(ASPError, match=f"^{rejected} needs a multiple of"):
            trainer_for(llama(), "out", [ASPCallback])
    else:
        trainer_for(llama(), "out", [ASPCallback])
