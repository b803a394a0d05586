"""A rerun into the same folder never passes off old results as new ones, and loses none."""

import json
import shutil

import pytest

from paddlenlp_asp import ASPError, ASPTrainer
from tests.examples.test_run_pretrain import pretrain
from tests.scripting.test_corpus import TEXT
from tests.storage.kills import model_in


def step_of(folder):
    return max(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(TEXT)
    return path


def test_another_corpus_is_rejected_unless_it_is_meant(corpus, tmp_path, log):
    out = tmp_path / "out"
    pretrain(out, input_dir=corpus, max_steps=4)
    moved = corpus.rename(tmp_path / "moved.txt")
    pretrain(out, input_dir=moved, max_steps=4)
    assert "no step is trained" in log.text
    moved.write_text(TEXT.replace("two", "one"))
    with pytest.raises(
        ASPError, match=r"checkpoint-4 is of another run, which had other training data.*--allow_changed"
    ):
        pretrain(out, input_dir=moved)
    pretrain(out, input_dir=moved, allow_changed_inputs=True)
    pretrain(out, input_dir=moved, max_steps=12)
    assert step_of(out) == 12


def test_another_base_model_is_rejected(tmp_path):
    for seed in (1, 2):
        pretrain(tmp_path / f"base{seed}", seed=seed, max_steps=1)
    pretrain(tmp_path / "out", model_name_or_path=tmp_path / "base1", continue_training=True)
    with pytest.raises(ASPError, match="another base model"):
        pretrain(tmp_path / "out", model_name_or_path=tmp_path / "base2", continue_training=True)


def test_a_checkpoint_without_the_record_resumes_and_a_later_format_does_not(tmp_path, log):
    pretrain(tmp_path, max_steps=4)
    (tmp_path / "checkpoint-4/asp_inputs.json").unlink()
    pretrain(tmp_path)
    assert step_of(tmp_path) == 8 and "does not record its inputs" in log.text
    record = tmp_path / "checkpoint-8/asp_inputs.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(ASPError, match="Upgrade"):
        pretrain(tmp_path)


def test_overwriting_waits_for_good_inputs_and_keeps_every_earlier_run(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out = tmp_path / "out"
    pretrain(out, max_steps=4)
    first = model_in(out)
    for mistake in ({"split": "1,0,0", "do_predict": True}, {"asp_exclude": "*typo*"}):
        with pytest.raises(ASPError):
            pretrain(out, overwrite_output_dir=True, **mistake)
        assert model_in(out) == first and step_of(out) == 4
    pretrain(out, overwrite_output_dir=True, seed=2)
    second = model_in(shutil.copytree(out, tmp_path / "second"))
    monkeypatch.setattr(ASPTrainer, "training_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pretrain(out, overwrite_output_dir=True)
    assert not model_in(out) and not list(out.glob("checkpoint-*"))
    assert (model_in(out / "overwritten"), model_in(out / "overwritten-2")) == (first, second)
    assert (step_of(out / "overwritten"), step_of(out / "overwritten-2")) == (4, 8)


def test_a_finished_model_without_a_checkpoint_is_not_trained_over(tmp_path):
    pretrain(tmp_path, max_steps=2, save_strategy="no")
    first = model_in(tmp_path)
    with pytest.raises(ASPError, match=r"holds a model, and no checkpoint.*--overwrite_output_dir"):
        pretrain(tmp_path, seed=2)
    assert model_in(tmp_path) == first
