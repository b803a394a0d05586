"""Every failure takes one line, and a command reports a wrong path without waiting for Paddle."""

import errno
import os
import signal

import pytest

from paddlenlp_asp.scripting import short_errors
from tests.support import ROOT, example
from tests.test_package import python

PRETRAIN = ["run_pretrain", str(ROOT / "llm_configs/quickstart.json")]
FINETUNE = ["finetune_bert", "--output_dir", "out"]
TABLES = ["--model_name_or_path", "model", "--train_file", "a.csv", "--validation_file", "a.csv"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("text,label\ngood,1\nbad,0\n")
    (tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "model" / name).write_text("{}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*PRETRAIN, "--max_step", "3"], "Did you mean 'max_steps'"),
        ([*PRETRAIN, "--max_steps", "many"], "max_steps must be an integer"),
        ([*PRETRAIN, "--lr_scheduler_type", "cosin"], "cosine"),
        ([*PRETRAIN, "--report_to", "wanb"], "report_to"),
        ([*PRETRAIN, "--asp_pattern", "5:4"], "5:4"),
        ([*PRETRAIN, "--input_dir", "nowhere"], "No such file or folder: 'nowhere'"),
        ([*PRETRAIN, "--model_name_or_path", "./nowhere"], "No such folder"),
        ([*PRETRAIN, "--output_dir", "a.csv/out"], "a.csv is a file"),
        (FINETUNE, "model_name_or_path is required"),
        ([*FINETUNE, *TABLES[:2]], "--train_file and --validation_file"),
        ([*FINETUNE, *TABLES, "--label_column", "lable"], "Did you mean 'label'"),
    ],
)
def test_a_mistake_in_a_script(words, message, files, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", words)
    with pytest.raises(SystemExit) as stop, short_errors():
        example(words[0]).main()
    assert stop.value.code == 2 and message in capsys.readouterr().err.splitlines()[-1]


def test_a_command_reports_a_wrong_path_without_paddle_or_a_hub(files, tmp_path):
    commands = {
        "prune ./nowhere --method=magnitude --output_dir out": "No such folder",
        "prune model/checkpoint-5 --method=magnitude --output_dir out": "No such folder",
        "verify modle": "Did you mean 'model'",
        "prune model --output_dir out --calibration_file b.txt": "No such file",
        "eval model --text_file b.txt": "No such file",
        "export . --format hf --output_dir out": "has no model.safetensors",
    }
    done = python(f"""
import contextlib, os, sys
from paddlenlp_asp.cli import main
os.chdir({str(tmp_path)!r})
for command in {list(commands)}:
    with contextlib.suppress(SystemExit):
        main(command.split())
assert not {{"paddle", "huggingface_hub"}} & set(sys.modules)
""")
    assert done.returncode == 0, done.stderr
    assert all(
        message in line for message, line in zip(commands.values(), done.stderr.splitlines(), strict=True)
    )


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


@pytest.mark.parametrize("library", ["raises another error", "goes on"])
def test_ctrl_c_exits_with_130_whatever_a_library_makes_of_it(library):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit) as stopped, short_errors():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if library != "goes on":
                raise ImportError("initialization failed") from None
    assert stopped.value.code == 130 and signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
