"""Mistakes are reported before Paddle is imported, and every failure takes one line."""

import errno
import os
import subprocess
import sys
from dataclasses import fields

import pytest
from paddlenlp.trainer.integrations import INTEGRATION_TO_CALLBACK

from paddlenlp_asp.scripting import early, short_errors
from paddlenlp_asp.scripting.declared import declared_settings
from tests.support import ROOT, example

PRETRAIN = [str(ROOT / "examples/run_pretrain.py"), str(ROOT / "llm_configs/quickstart.json")]
FINETUNE = [str(ROOT / "examples/finetune_bert.py"), "--output_dir", "out"]
TABLES = ["--model_name_or_path", "model", "--train_file", "a.csv", "--validation_file", "a.csv"]
COMMAND = ["-m", "paddlenlp_asp"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*PRETRAIN, "--max_step", "3"], "Did you mean 'max_steps'"),
        ([*PRETRAIN, "--max_steps", "many"], "max_steps must be an integer"),
        ([*PRETRAIN, "--lr_scheduler_type", "cosin"], "must be one of linear, cosine"),
        ([*PRETRAIN, "--report_to", "wanb"], "report_to"),
        ([*PRETRAIN, "--asp_pattern", "5:4"], "5:4"),
        ([*PRETRAIN, "--input_dir", "nowhere"], "No such file or folder: 'nowhere'"),
        ([*PRETRAIN, "--input_dir", "a.jsonl"], 'has no "text"'),
        ([*PRETRAIN, "--model_name_or_path", "./nowhere"], "No such folder"),
        ([*PRETRAIN, "--output_dir", "a.csv/out"], "a.csv is a file"),
        (FINETUNE, "model_name_or_path is required"),
        ([*FINETUNE, *TABLES[:4]], "Give both"),
        ([*FINETUNE, *TABLES, "--label_column", "lable"], "Did you mean 'label'"),
        ([*COMMAND, "prune", "./nowhere", "--method=magnitude", "--output_dir", "out"], "No such folder"),
        ([*COMMAND, "prune", "model", "--output_dir", "out", "--calibration_file", "b.txt"], "No such file"),
        ([*COMMAND, "eval", "model", "--text_file", "b.txt"], "No such file"),
        ([*COMMAND, "export", ".", "--format", "hf", "--output_dir", "out"], "has no model.safetensors"),
    ],
)
def test_a_mistake_is_reported_without_paddle(words, message, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\ngood,1\nbad,0\n")
    (tmp_path / "a.jsonl").write_text('{"content": "good"}')
    (tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "model" / name).write_text("{}")
    command, environment = (
        [sys.executable, "-X", "importtime", *words],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    *imports, last = done.stderr.splitlines()
    assert done.returncode == 2 and message in last
    assert "paddle" not in {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}


@pytest.mark.parametrize(
    ("script", "classes"),
    [
        ("run_pretrain", ["ModelArguments", "DataArguments", "AutoPretrainingArguments"]),
        ("finetune_bert", ["TaskArguments", "FinetuningArguments"]),
    ],
)
def test_the_early_check_knows_every_setting(script, classes):
    real = {field.name for name in classes for field in fields(getattr(example(script), name)) if field.init}
    assert real <= declared_settings(ROOT / f"examples/{script}.py").keys()
    assert INTEGRATION_TO_CALLBACK.keys() <= set(early._REPORTERS)


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (KeyboardInterrupt(), 130, "Interrupted."),
        (MemoryError(), 2, "error: Out of memory. The host has no more. Try a smaller"),
        (
            MemoryError("\n\nTrace\nCannot allocate 2GB memory on GPU 0.\n\nAdvice"),
            2,
            "2GB memory on GPU 0. Try",
        ),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "out/a"), 2, "The disk is full."),
        (Exception("No space left on device (os error 28)"), 2, "The disk is full."),
    ],
)
def test_one_useful_line(error, status, line, capsys):
    with pytest.raises(SystemExit) as stop, short_errors():
        raise error
    (printed,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == status and line in printed
