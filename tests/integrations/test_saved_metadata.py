"""No saved folder claims a pattern that its weights lack."""

import json

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPCallback, ASPTrainer, ASPTrainingArguments, load_pretrained, prune_model, verify
from tests.parallel import job
from tests.parallel.checks import OVERLAP, PIPELINE, TENSOR
from tests.ranks import on_ranks
from tests.support import assert_same, assert_trained_sparse, is_2_4, linears, llama, trainer_for, weights

FLAGS = ASPTrainer, ASPTrainingArguments


def is_labelled(folder):
    return "asp" in json.loads((folder / "config.json").read_text())


def assert_saved_dense(folder, model):
    assert not is_labelled(folder)
    assert_same(saved := weights(load_pretrained(folder)[0]), weights(model))
    assert not all(map(is_2_4, linears(saved).values()))


class Average(TrainerCallback):
    """Copies a moving average of the weights into the model at the end, as an EMA does."""

    def __init__(self, model):
        self.model, self.average = model, weights(model)

    def on_step_end(self, args, state, control, **_):
        self.average = {name: 0.9 * self.average[name] + 0.1 * w for name, w in weights(self.model).items()}

    def on_train_end(self, args, state, control, **_):
        for name, weight in self.model.state_dict().items():
            weight.copy_(paddle.to_tensor(self.average[name]), True)


@pytest.mark.parametrize("unified", [True, False])
def test_an_average_of_the_weights_is_saved_as_dense(unified, tmp_path, log):
    model = llama()
    trainer = trainer_for(model, tmp_path, [ASPCallback, Average(model)], unified_checkpoint=unified)
    trainer.train()
    trainer.save_model()
    assert_saved_dense(tmp_path, model)
    assert "saved as a dense one" in log.text


@pytest.mark.parametrize("recipe", ["fixed", "sr_ste"])
def test_the_label_follows_the_weights_after_set_state_dict(recipe, tmp_path, log):
    model = llama()
    dense = weights(model)
    trainer = trainer_for(model, tmp_path, [ASPCallback(recipe=recipe)])
    trainer.train()
    sparse = weights(model)
    trainer.save_model()
    assert is_labelled(tmp_path) and "dense one" not in log.text
    model.set_state_dict(dense)
    trainer.save_model()
    assert_saved_dense(tmp_path, model)
    model.set_state_dict(sparse)
    trainer.save_model()
    assert is_labelled(tmp_path)


def test_a_checkpoint_is_checked_too(tmp_path):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 6:
                model.llama.layers[1].mlp.up_proj.weight.detach().fill_(0.1)

    trainer_for(llama(), tmp_path, [ASPCallback, Spoil], save_strategy="steps", save_steps=3).train()
    assert is_labelled(tmp_path / "checkpoint-3") and not is_labelled(tmp_path / "checkpoint-6")


def test_ctrl_c_before_the_start_step(tmp_path, log):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    trainer = trainer_for(llama(), tmp_path, [Interrupt], FLAGS, asp=True, asp_start_step=4)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    assert_saved_dense(tmp_path, trainer.model)
    assert "has not reached asp_start_step" in log.text


def test_a_trainer_with_asp_off_checks_a_pruned_model(tmp_path):
    prune_model(model := llama())
    trainer = trainer_for(model, tmp_path, classes=FLAGS)
    trainer.save_model()
    assert is_labelled(tmp_path)
    model.set_state_dict(weights(llama()))
    trainer.save_model()
    assert_saved_dense(tmp_path, model)


def test_loading_warns_of_a_label_that_another_writer_left(tmp_path, log):
    prune_model(model := llama())
    before = weights(llama())
    model.set_state_dict(before)
    model.save_pretrained(str(tmp_path))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(str(tmp_path))
    loaded = load_pretrained(tmp_path)[0]
    assert "is labelled 2:4, but these weights are not" in log.text
    trainer_for(loaded, tmp_path / "out", [ASPCallback(method="magnitude")]).train()
    assert_trained_sparse(weights(loaded), before)


@pytest.mark.parametrize("unified", [True, False])
def test_a_stock_trainer_keeps_a_loaded_model_sparse(unified, tmp_path):
    prune_model(model := llama())
    model.save_pretrained(str(tmp_path / "pruned"))
    flags = {"unified_checkpoint": unified, "save_strategy": "steps", "save_steps": 6}
    trainer = trainer_for(model := load_pretrained(tmp_path / "pruned")[0], tmp_path, **flags)
    trainer.save_model()
    assert is_labelled(tmp_path)
    trainer.train()
    trainer.save_model()
    for folder in (tmp_path, tmp_path / "checkpoint-6"):
        assert is_labelled(folder)
        assert_trained_sparse(weights(load_pretrained(folder)[0]), weights(llama()))


def test_save_pretrained_judges_the_state_that_it_is_given(tmp_path):
    prune_model(model := llama())
    model.save_pretrained(str(tmp_path / "other"), state_dict=(dense := llama()).state_dict())
    model.save_pretrained(str(tmp_path / "own"))
    assert_saved_dense(tmp_path / "other", dense)
    assert is_labelled(tmp_path / "own")


class Wrapper(paddle.nn.Layer):
    """A plain layer around a PaddleNLP model. A Trainer saves only its weights."""

    def __init__(self):
        super().__init__()
        self.llama = llama()

    def forward(self, input_ids, labels):
        return self.llama(input_ids, labels=labels)


def test_a_wrapper_has_its_settings_in_a_file_of_their_own(tmp_path):
    callback = ASPCallback(exclude="*down_proj*")
    trainer = trainer_for(Wrapper(), tmp_path, [callback], max_steps=1, save_strategy="steps", save_steps=1)
    trainer.train()
    trainer.save_model()
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        record = json.loads((folder / "asp.json").read_text())["asp"]
        assert record["exclude"] == ["*down_proj*"]
        assert record["weights"]["llama.llama.layers.*.mlp.up_proj.weight"] == 0
        result = verify(folder)
        assert (result.ok, result.checked) == (True, 12)


def test_a_wrapper_resumes_with_its_latent_weights(tmp_path):
    def train(resume):
        callback = ASPCallback(recipe="sr_ste", method="wanda")
        trainer = trainer_for(Wrapper(), tmp_path, [callback], save_strategy="steps", save_steps=3)
        trainer.train(resume)
        return weights(trainer.model)

    assert_same(train(None), train(tmp_path / "checkpoint-3"))


def save_after_spoiling_the_last_rank(folder, flags):
    trainer = job.make_trainer(folder, "flags", None, [], dict(flags))[0]
    trainer.train()
    trainer.save_model(str(folder / "sparse"))
    if trainer.args.process_index == (0 if "sharding" in flags else trainer.args.world_size - 1):
        weight = next(w for name, w in trainer.model.state_dict().items() if "up_proj" in name)
        weight.set_value(np.ones(weight.shape, "float32"))
    trainer.save_model(str(folder / "dense"))


@pytest.mark.parametrize("flags", [TENSOR, PIPELINE, OVERLAP], ids=["tensor", "pipeline", "overlap"])
@pytest.mark.slow
def test_one_dense_shard_takes_the_label_off(flags, tmp_path):
    on_ranks(2, save_after_spoiling_the_last_rank, tmp_path, flags)
    assert is_labelled(tmp_path / "sparse") and not is_labelled(tmp_path / "dense")
