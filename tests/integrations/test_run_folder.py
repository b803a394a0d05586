"""With only the callback, a Trainer never loses or mistakes what an earlier run has left in its folder."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddlenlp_asp import ASPCallback, ASPError, load_pretrained
from tests.support import Tokens, assert_same, bert, fresh_names, llama, trainer_for, weights


def run(folder, resume=None, model=None, data=None, teacher=None, **flags):
    """Train for 6 steps, with a checkpoint at step 4, and return the saved weights."""
    flags = {"save_strategy": "steps", "save_steps": 4} | flags
    trainer = trainer_for(
        model or llama(), folder, [ASPCallback(method="magnitude", teacher=teacher)], **flags
    )
    trainer.train_dataset = data or trainer.train_dataset
    trainer.train(resume)
    trainer.save_model()
    return saved(folder)


def loaded(folder, **config):
    fresh_names(0)
    return load_pretrained(folder, **config)[0]


def saved(folder):
    return weights(loaded(folder))


def other_tokens():
    data = Tokens()
    data.ids[5, 3] = data.ids[5, 3] % 7 + 1
    return data


@pytest.mark.parametrize("save_strategy", ["steps", "no"])
@pytest.mark.parametrize("unified", [False, True])
def test_a_second_run_sets_the_first_aside(save_strategy, unified, tmp_path):
    first = run(tmp_path, save_strategy=save_strategy)
    second = run(tmp_path, model=llama(1), max_steps=2, unified_checkpoint=unified)
    (config,) = tmp_path.glob("overwritten*/config.json")
    assert_same(saved(config.parent), first)
    assert all((second[name] != first[name]).any() for name in first)
    assert not list(tmp_path.glob("checkpoint-*"))
    assert (tmp_path / "overwritten/checkpoint-4").is_dir() == (save_strategy == "steps")


def test_the_same_model_and_a_trainers_own_saves_leave_no_copies(tmp_path):
    first = run(tmp_path)
    assert_same(run(tmp_path, True), first)
    trainer = trainer_for(llama(), tmp_path / "other", [ASPCallback])
    trainer.train()
    trainer.save_model()
    trainer.model.lm_head.weight.set_value(trainer.model.lm_head.weight * 2)
    trainer.save_model()
    assert not list(tmp_path.rglob("overwritten/model*"))


def test_no_order_of_runs_and_saves_loses_a_model_or_a_verdict(tmp_path):
    first, second = (trainer_for(llama(seed), tmp_path, [ASPCallback]) for seed in (0, 1))
    models = []
    for trainer in (first, second, first):
        trainer.train()
        trainer.save_model()
        models.append(saved(tmp_path))
    second.save_model()
    aside = sorted(path.parent for path in tmp_path.glob("overwritten*/config.json"))
    for folder, model in zip(aside, models, strict=True):
        assert_same(saved(folder), model)
    assert len(list(tmp_path.rglob("asp_results.json"))) == 3


def test_a_stopped_run_resumes_beside_a_longer_one_of_other_data(tmp_path):
    run(tmp_path, max_steps=9)
    flags = {"save_strategy": "steps", "save_steps": 4, "max_steps": 4}
    stopped = trainer_for(llama(), tmp_path, [ASPCallback(method="magnitude")], **flags)
    stopped.train_dataset = other_tokens()
    stopped.train()
    assert_same(run(tmp_path, True, data=other_tokens(), max_steps=4), saved(tmp_path / "checkpoint-4"))


@pytest.mark.parametrize("max_steps", [2, 4, 5])
def test_a_finished_model_is_not_rolled_back(max_steps, tmp_path):
    first = run(tmp_path)
    with pytest.raises(ASPError, match="finished model of step 6"):
        run(tmp_path, True, max_steps=max_steps)
    assert_same(saved(tmp_path), first)


def test_a_finished_run_may_be_made_longer(tmp_path):
    first = run(tmp_path)
    longer = run(tmp_path, True, max_steps=8)
    assert_same(saved(tmp_path / "overwritten"), first)
    assert_same(longer, saved(tmp_path / "checkpoint-8"))


def test_a_checkpoint_of_other_data_resumes_only_into_another_folder(tmp_path):
    run(tmp_path / "out")
    for resume in (True, tmp_path / "out/checkpoint-4"):
        with pytest.raises(ASPError, match=r"other training data.*another output_dir"):
            run(tmp_path / "out", resume, data=other_tokens())
    run(tmp_path / "next", tmp_path / "out/checkpoint-4", data=other_tokens())


def test_samples_that_are_drawn_anew_do_not_pass_for_other_data(tmp_path):
    class Noisy(Tokens):
        random = np.random.default_rng(0)

        def __getitem__(self, index):
            return super().__getitem__(index) | {"labels": self.random.integers(1, 9, 8)}

    run(tmp_path, data=Noisy())
    run(tmp_path, True, data=Noisy())


def test_a_checkpoint_of_another_base_or_other_labels_is_refused(tmp_path):
    out = tmp_path / "out"
    for seed in (0, 1):
        bert(seed, id2label={0: "dog", 1: "cat"}).save_pretrained(tmp_path / f"base{seed}")
    run(out, model=loaded(tmp_path / "base0"))
    with pytest.raises(ASPError, match="another base model"):
        run(out, True, loaded(tmp_path / "base1"))
    with pytest.raises(ASPError, match="id2label"):
        run(out, True, loaded(tmp_path / "base0", id2label={0: "cat", 1: "dog"}))
    for same in (shutil.move(tmp_path / "base0", tmp_path / "moved"), out / "checkpoint-4", out):
        run(out, True, loaded(same))


def test_the_callbacks_teacher_stays_where_it_is_and_cannot_be_swapped(tmp_path):
    teacher = tmp_path / "out/checkpoint-99"
    for seed, folder in enumerate([teacher, tmp_path / "other"]):
        llama(seed).save_pretrained(folder)
    run(tmp_path / "out", teacher=teacher)
    assert teacher.is_dir()
    with pytest.raises(ASPError, match="another teacher"):
        run(tmp_path / "out", tmp_path / "out/checkpoint-4", teacher=tmp_path / "other")


def test_the_checkpoint_that_a_new_run_starts_from_stays(tmp_path):
    run(tmp_path, save_steps=3)
    run(tmp_path, model=loaded(tmp_path / "checkpoint-3"), max_steps=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


@pytest.mark.parametrize("unified", [False, True])
def test_the_log_names_places_that_exist(unified, tmp_path, log):
    log.set_level("INFO", "PaddleNLP")
    run(tmp_path, unified_checkpoint=unified)
    named = re.findall(rf"{re.escape(str(tmp_path))}/\S*\w", log.text)
    assert len(named) > 2 and all(Path(path).exists() for path in named), named
