"""Where a run's settings come from: the flags, the callback, the command line and the checkpoint."""

import json
import sys
from dataclasses import fields

import pytest
from paddlenlp.trainer import Trainer, TrainingArguments

from paddlenlp_asp import ASPCallback, ASPError, ASPTrainer, ASPTrainingArguments
from paddlenlp_asp.config import ASPConfig
from tests.support import Logs, assert_same, llama, trainer_for, weights

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4}


def test_the_flags_are_the_fields_of_the_config():
    flags = {one.name: one.default for one in fields(ASPTrainingArguments) if one.name.startswith("asp_")}
    assert flags == {f"asp_{one.name}": one.default for one in fields(ASPConfig)}
    for name in flags:
        assert f"{name}:" in ASPTrainingArguments.__doc__


def run(entry, folder, settings, resume=None):
    logs = Logs()
    if entry == "callback":
        trainer = trainer_for(llama(), folder, [ASPCallback(**settings), logs], **SAVING)
    else:
        flags = {f"asp_{name}": value for name, value in settings.items()}
        classes = ASPTrainer, ASPTrainingArguments
        trainer = trainer_for(llama(), folder, [logs], classes, asp=True, **flags | SAVING)
    trainer.train(resume)
    return weights(trainer.model), logs.of("loss")


# The first run's settings, the resumed run's, and the step between them.
RESUMES = {
    "method": ({"method": "wanda", "calibration_samples": 4, "start_step": 2}, {"start_step": 2}, 1),
    "sr_ste": ({"recipe": "sr_ste", "decay": 20}, {}, 2),
    "retrain": ({"recipe": "retrain", "retrain_length": 0.5, "method": "magnitude"}, {}, 2),
    "fixed": ({}, {"recipe": "sr_ste"}, 2),
    "copied teacher": ({"distill": True, "distill_weight": 0.9}, {}, 2),
    "named teacher": ({"teacher": "teacher", "distill_weight": 0.9}, {}, 2),
}


@pytest.mark.parametrize("entry", ["callback", "flags"])
@pytest.mark.parametrize("case", RESUMES)
def test_a_resumed_run_keeps_its_method_samples_recipe_and_teacher(case, entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama(seed=3).save_pretrained("teacher")
    first, later, step = RESUMES[case]
    final, losses = run(entry, "full", first)
    resumed, later_losses = run(entry, "resumed", later, f"full/checkpoint-{step}")
    assert later_losses == losses[step:]
    assert_same(resumed, final)


def test_a_run_that_has_yet_to_prune_takes_another_method_by_name(tmp_path):
    run("callback", tmp_path / "wanda", {"method": "wanda", "start_step": 2})
    magnitude = {"method": "magnitude", "start_step": 2}
    resumed = run("callback", tmp_path / "resumed", magnitude, tmp_path / "wanda/checkpoint-1")[0]
    assert_same(resumed, run("callback", tmp_path / "magnitude", magnitude)[0])


def test_an_older_checkpoint_has_its_settings_in_its_flags(tmp_path):
    final, _ = run("flags", tmp_path / "full", {"recipe": "sr_ste", "distill": True})
    (tmp_path / "full/checkpoint-2/asp_settings.json").unlink()
    assert_same(run("flags", tmp_path / "resumed", {}, tmp_path / "full/checkpoint-2")[0], final)


def test_the_flags_of_an_older_checkpoint_do_not_override_its_callback(tmp_path):
    def train(resume):
        classes = Trainer, ASPTrainingArguments
        trainer = trainer_for(llama(), tmp_path, [ASPCallback(recipe="sr_ste")], classes, asp=True, **SAVING)
        trainer.train(resume)
        return weights(trainer.model)

    final = train(None)
    (tmp_path / "checkpoint-2/asp_settings.json").unlink()
    assert_same(train(tmp_path / "checkpoint-2"), final)


def test_settings_of_a_newer_format_are_rejected(tmp_path):
    run("callback", tmp_path, {})
    (tmp_path / "checkpoint-2/asp_settings.json").write_text('{"format_version": 2}')
    with pytest.raises(ASPError, match="Upgrade"):
        run("callback", tmp_path, {}, tmp_path / "checkpoint-2")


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
