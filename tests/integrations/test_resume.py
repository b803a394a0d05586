import json

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import TrainerCallback

from paddlenlp_asp import ASPCallback, ASPError, ASPTrainer, ASPTrainingArguments
from tests.support import Logs, assert_same, bert, is_2_4, linears, llama, trainer_for, weights

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1, "max_steps": 8}


def run(folder, resume=None, callbacks=None, **flags):
    """BERT has dropout, and eight steps span three epochs."""
    model, logs = bert(seed=7 if resume else 0), Logs()
    callbacks = [ASPCallback(start_step=4)] if callbacks is None else callbacks
    trainer_for(model, folder, [*callbacks, logs], **EVERY_STEP | flags).train(resume)
    return weights(model), logs.of("loss")


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("flags", [{}, {"gradient_accumulation_steps": 2, "size": 28}])
@pytest.mark.slow
@pytest.mark.exhaustive(cases="flags0-True|flags1-False")
def test_bit_exact_from_every_step(unified, flags, tmp_path):
    final, losses = run(tmp_path / "full", unified_checkpoint=unified, **flags)
    for step in range(1, 8):
        checkpoint = tmp_path / f"full/checkpoint-{step}"
        resumed, later_losses = run(tmp_path / "resumed", checkpoint, unified_checkpoint=unified, **flags)
        assert later_losses == losses[step:], step
        assert_same(resumed, final)


@pytest.mark.parametrize("unified", [False, True])
def test_from_a_stock_trainers_dense_checkpoint(unified, tmp_path):
    run(tmp_path / "dense", callbacks=[], unified_checkpoint=unified)
    final, _ = run(tmp_path / "full")
    checkpoint = tmp_path / "dense/checkpoint-4"
    resumed, _ = run(tmp_path / "resumed", checkpoint, [ASPCallback], unified_checkpoint=unified)
    assert_same(resumed, final)


@pytest.mark.parametrize("step", [3, 4])
def test_the_stock_trainer_does_not_resume_exactly(step, tmp_path):
    _, losses = run(tmp_path, callbacks=[])
    assert run(tmp_path, str(tmp_path / f"checkpoint-{step}"), [])[1] != losses[step:]


def test_resume_from_the_last_checkpoint(tmp_path):
    final, _ = run(tmp_path, save_steps=5)
    with pytest.raises(TypeError):
        run(tmp_path, True, [], save_steps=5)
    assert_same(run(tmp_path, True, save_steps=5)[0], final)


@pytest.mark.parametrize("unified", [False, True])
def test_a_kept_weight_that_is_zero_stays_kept(unified, tmp_path, code_path):
    class ZeroOneWeight(TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **kwargs):
            if state.global_step == 2:
                weight = model.bert.encoder.layers[0].linear1.weight
                weight.set_value(paddle.zeros_like(weight))

    flags = {"unified_checkpoint": unified}
    final, _ = run(tmp_path, None, [ASPCallback, ZeroOneWeight], **flags)
    assert np.mean(final["bert.encoder.layers.0.linear1.weight"][2::4] != 0) > 0.3
    assert_same(run(tmp_path, tmp_path / "checkpoint-2", [ASPCallback], **flags)[0], final)


def test_another_pattern_or_no_asp(tmp_path, log):
    run(tmp_path)
    checkpoint = tmp_path / "checkpoint-7"
    with pytest.raises(ASPError, match="trained with asp_pattern 2:4"):
        run(tmp_path, checkpoint, [ASPCallback(pattern="4:8")])
    assert "turn dense" not in log.text
    kept = run(tmp_path, checkpoint, [], classes=(ASPTrainer, ASPTrainingArguments))[0]
    assert all(map(is_2_4, linears(kept).values())) and "turn dense" not in log.text
    run(tmp_path, checkpoint, [], classes=(ASPTrainer, ASPTrainingArguments), asp=False)
    assert "will turn dense" in log.text
    assert "asp" not in json.loads((tmp_path / "checkpoint-8/config.json").read_text())


def test_a_newer_record_is_rejected(tmp_path):
    run(tmp_path)
    path = tmp_path / "checkpoint-7/config.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ASPError, match="Upgrade"):
        run(tmp_path, path.parent)


def test_training_twice_keeps_the_mask(tmp_path):
    trainer = trainer_for(llama(), tmp_path, [ASPCallback(start_step=2)], lr_scheduler_type="constant")
    trainer.train()
    first = weights(trainer.model)["llama.layers.0.mlp.up_proj.weight"]
    trainer.train()
    second = weights(trainer.model)["llama.layers.0.mlp.up_proj.weight"]
    np.testing.assert_array_equal(first != second, first != 0)
