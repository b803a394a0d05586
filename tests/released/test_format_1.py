"""What users stored with a release still opens, and programs written against it still run."""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel

from paddlenlp_asp import (
    ASPAutoTrainingArguments,
    ASPError,
    ASPTrainingArguments,
    load_pretrained,
    prune_model,
    recover,
)
from paddlenlp_asp.cli import main
from tests.released import record_4d5083e, record_d7ac3d3
from tests.released.record import DATA, RUNS, interface, small_llama, trainer_of
from tests.support import weights


def assert_released_weights(model, name):
    expected, found = np.load(DATA / f"{name}.npz"), weights(model)
    assert found.keys() == set(expected)
    for key, weight in found.items():
        np.testing.assert_array_equal(weight != 0, expected[key] != 0, err_msg=key)
        # Another processor rounds otherwise.
        np.testing.assert_allclose(weight, expected[key], atol=2e-5, err_msg=key)


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_resumes_to_the_same_weights(run, tmp_path):
    shutil.copytree(DATA / run, tmp_path / "checkpoint-2")
    trainer = trainer_of(run, tmp_path)
    with paddle.no_grad():
        # So that only the checkpoint can lead to the right weights.
        for weight in trainer.model.parameters():
            weight.scale_(0.5 if weight.trainable else 1)
    trainer.train(resume_from_checkpoint=True)
    assert_released_weights(trainer.model, run)


@pytest.mark.parametrize("run", record_4d5083e.RUNS)
def test_a_run_that_has_yet_to_prune_keeps_the_defaults_that_it_began_with(run, tmp_path):
    shutil.copytree(record_4d5083e.DATA / run, tmp_path / "checkpoint-2")
    trainer = record_4d5083e.trainer_of(run, tmp_path)
    trainer.train(resume_from_checkpoint=True)
    assert_released_weights(trainer.model, f"4d5083e/{run}")


@pytest.mark.parametrize(("run", "step"), record_d7ac3d3.RUNS.items())
def test_a_retraining_run_resumes_to_the_same_weights(run, step, tmp_path):
    shutil.copytree(record_d7ac3d3.DATA / run, tmp_path / f"checkpoint-{step}")
    trainer = record_d7ac3d3.trainer_of(run, tmp_path)
    trainer.train(resume_from_checkpoint=True)
    assert_released_weights(trainer.model, f"d7ac3d3/{run}")


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_an_unfinished_recover_goes_on_from_its_step_and_weights(suffix, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(record_4d5083e.DATA / "recover", tmp_path / "run"))
    name = "encoder.layers.0.linear1.weight"
    pruned, stopped = (weights(load_pretrained(one)[0])[name] for one in ("pruned", "recovered/checkpoint-2"))
    resumed = weights(record_4d5083e.recover(suffix))[name]
    assert "Resuming from recovered/checkpoint-2" in capsys.readouterr().err
    np.testing.assert_array_equal(resumed != stopped, pruned != 0)
    # Its new checkpoints record today's digests, by which other text is refused.
    Path("other.txt").write_text("a sparse model\n" * 9 + "a model\n" * 9)
    with pytest.raises(ASPError, match="other training data"):
        recover("pruned", teacher="dense", train_file="other.txt", output_dir="recovered", batch_tokens=64)


@pytest.mark.parametrize("run", ["fixed-unified", "fixed-pdparams", "distilled-unified"])
def test_a_checkpoint_verifies(run):
    assert main(["verify", str(DATA / run)]) == 0


def test_latent_weights_load_pruned():
    model = load_pretrained(DATA / "sr_ste-unified")[0]
    assert np.mean(weights(model)["llama.layers.0.mlp.up_proj.weight"] != 0) == 0.5


def test_an_adapter_merges_to_the_same_weights():
    prune_model(base := small_llama())
    model = LoRAModel.from_pretrained(base, str(DATA / "adapter"))
    model.merge()
    assert_released_weights(model.restore_original_model(), "adapter")


@pytest.mark.parametrize(
    ("file", "cls"),
    [
        ("fixed-unified/training_args.bin", ASPTrainingArguments),
        ("auto_training_args.bin", ASPAutoTrainingArguments),
    ],
)
def test_pickled_arguments_open(file, cls):
    args = paddle.load(str(DATA / file))
    assert type(args) is cls and args.asp and not args.sharding_options.overlaps_forward


# What CHANGELOG.md lists as changed: each parameter's new default, or None if it is gone.
CHANGES = {
    "paddlenlp_asp.ASPAutoTrainingArguments": {"asp": "None"},
    "paddlenlp_asp.ASPTrainingArguments": {"asp": "None"},
    "paddlenlp_asp.scripting.FinetuningArguments": {"asp": "None"},
    "paddlenlp_asp.scripting.check_same_inputs": {"schedule": None},
    "paddlenlp_asp.scripting.InstructionArguments": {"asp_distill": "None"},
    "paddlenlp_asp.compress": {"text_file": "None"},
    "paddlenlp_asp.recover": {"train_file": "None"},
    "run_pretrain": {"asp": "None", "asp_distill": "None"},
    "paddlenlp-asp compress": {"text_file": "(None, None, False)"},
    "paddlenlp-asp recover": {"train_file": "(None, None, False)"},
    "run_finetune": {"asp_distill": "None"},
    "finetune_bert": {"asp": "None"},
}


def test_names_arguments_flags_and_options_remain():
    now = interface()
    for name, released in json.loads((record_d7ac3d3.DATA / "interface.json").read_text()).items():
        expected = released | CHANGES.get(name, {})
        assert {parameter: now[name].get(parameter) for parameter in expected} == expected, name
        if name.startswith("paddlenlp_asp.") and "Arguments" not in name:
            order = [
                parameter for parameter, default in expected.items() if default not in (None, "VAR_KEYWORD")
            ]
            assert list(now[name])[: len(order)] == order, name
