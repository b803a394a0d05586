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
from tests.released import record_4d5083e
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


def test_names_arguments_flags_and_options_remain():
    now = interface()
    for name, released in json.loads((DATA / "interface.json").read_text()).items():
        if name in ("paddlenlp-asp prune", "paddlenlp-asp export"):
            # The default was float32, which doubled a half-precision model. Now it is the stored type.
            released["dtype"] = released["dtype"].replace("'float32'", "None")
        # CHANGELOG.md has the defaults that now calibrate by tokens.
        # It also has that of `asp`, which now follows the model.
        for changed in {"asp", "asp_method", "asp_calibration_samples"} & released.keys():
            released[changed] = now[name][changed]
        if name == "paddlenlp-asp prune":
            released |= {changed: now[name][changed] for changed in ("method", "num_samples")}
        if name == "paddlenlp-asp compare":
            # It may be given labels instead, and reads more by default.
            released |= {changed: now[name][changed] for changed in ("text_file", "num_samples")}
        if name == "run_pretrain":
            # This was the default of a class that the script imported, and never the script's own.
            del released["enable_auto_parallel"]
        if name == "finetune_bert":
            # These are the fields of a class that it imported, and no flags.
            del released["label"], released["texts"]
            # And the default that now retrains. An explicit do_eval of false is now honoured.
            released |= {
                changed: now[name][changed] for changed in ("asp_recipe", "asp_start_step", "do_eval")
            }
        assert released.items() <= now[name].items(), name
        if name.startswith("paddlenlp_asp.") and "Arguments" not in name:
            assert list(released) == list(now[name])[: len(released)], name
