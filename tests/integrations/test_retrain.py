"""The recipe `retrain`: a whole dense run, and then a sparse phase that learns from it."""

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import EarlyStoppingCallback, TrainerCallback
from safetensors.numpy import load_file

from paddlenlp_asp import ASPCallback, ASPError, ASPTrainer, ASPTrainingArguments, prune_model
from tests.support import (
    Logs,
    Tokens,
    assert_same,
    assert_trained_sparse,
    bert,
    is_2_4,
    linears,
    llama,
    trainer_for,
    weights,
)

RETRAIN = {"recipe": "retrain", "calibration_samples": 4}
FLAGS = {"max_steps": 4, "lr_scheduler_type": "linear", "warmup_steps": 1, "learning_rate": 0.003}
FLAGS |= {"unified_checkpoint": True}
SAVING = {"save_strategy": "steps", "save_steps": 1}


class Watch(TrainerCallback):
    def __init__(self):
        self.rates = []

    def on_optimizer_begin(self, *_, optimizer, **__):
        self.rates.append(optimizer.get_lr())

    def on_prune_begin(self, *_, model, **__):
        self.dense = weights(model)

    def on_prune_end(self, *_, model, **__):
        self.pruned = weights(model)


def run(folder, settings=RETRAIN, resume=None, model=None, callbacks=(), prepare=None, **flags):
    logs, watch = Logs(), Watch()
    callbacks = [*([ASPCallback(**settings)] if settings else []), logs, watch, *callbacks]
    trainer = trainer_for(model or bert(seed=7 if resume else 0), folder, callbacks, **FLAGS | flags)
    if prepare:
        prepare(trainer)
    trainer.train(resume)
    return trainer, logs, watch


def distilled_steps(logs):
    return sum("loss" in entry and "asp_teacher_loss" in entry for entry in logs.entries)


@pytest.mark.parametrize("length", [{}, {"max_steps": -1, "num_train_epochs": 1.5}], ids=["steps", "epochs"])
def test_the_dense_phase_is_the_dense_run_and_the_teacher(length, tmp_path):
    dense, dense_logs, dense_watch = run(tmp_path / "dense", None, **length)
    trainer, logs, watch = run(tmp_path / "sparse", **length | SAVING)
    steps = dense.state.global_step
    assert trainer.state.global_step == 3 * steps
    assert logs.of("loss")[:steps] == dense_logs.of("loss")
    assert_same(watch.dense, weights(dense.model))
    assert_same(load_file(tmp_path / f"sparse/checkpoint-{3 * steps}/asp_teacher.safetensors"), watch.dense)
    assert distilled_steps(logs) == 2 * steps
    assert_trained_sparse(weights(trainer.model), watch.pruned, moved=0.9)
    assert watch.rates == pytest.approx([*dense_watch.rates, *2 * np.repeat(dense_watch.rates, 2)])


@pytest.mark.parametrize("kind", ["CosineAnnealingDecay", "LinearLR"])
def test_a_scheduler_that_builds_on_its_last_rate_is_replayed(kind, tmp_path):
    def own_schedule(trainer):
        trainer.lr_scheduler = getattr(paddle.optimizer.lr, kind)(0.001, 4)
        trainer.optimizer = paddle.optimizer.AdamW(
            trainer.lr_scheduler, parameters=trainer.model.parameters()
        )

    rates = run(tmp_path / "full", prepare=own_schedule, **SAVING)[2].rates
    assert rates[4:] == pytest.approx(2 * np.repeat(rates[:4], 2))
    assert run(tmp_path, resume=tmp_path / "full/checkpoint-7", prepare=own_schedule)[2].rates == rates[7:]


class Wrapper(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = bert()

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)


def test_the_best_checkpoint_of_a_plain_layer_is_pruned(tmp_path):
    def falling_scores(trainer):
        trainer.train_dataset = trainer.eval_dataset = Tokens(classify=True)
        trainer.compute_metrics = lambda _: {"score": -trainer.state.global_step}

    flags = SAVING | {"evaluation_strategy": "steps", "eval_steps": 1, "unified_checkpoint": False}
    flags |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "prepare": falling_scores}
    watch = run(tmp_path, model=Wrapper(), **flags)[2]
    assert_same(
        watch.dense, paddle.load(str(tmp_path / "checkpoint-1/model_state.pdparams"), return_numpy=True)
    )


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return (Tokens(100, classify=True)[index] for index in range(100))


def stream(trainer):
    trainer.train_dataset = Stream()


@pytest.mark.parametrize("prepare", [None, stream])
def test_resumes_bit_for_bit_in_either_phase(prepare, tmp_path):
    full, logs, _ = run(tmp_path / "full", prepare=prepare, **SAVING)
    for step in (2, 4, 5, 9, 12):
        checkpoint = tmp_path / f"full/checkpoint-{step}"
        resumed, later, _ = run(tmp_path / str(step), resume=checkpoint, prepare=prepare)
        assert later.of("loss") == logs.of("loss")[step:]
        assert_same(weights(resumed.model), weights(full.model))


def test_lora_on_a_dense_base_resumes_with_its_teacher_and_its_schedule(tmp_path):
    def adapted():
        return LoRAModel(llama(), LoRAConfig(target_modules=[".*_proj"], r=2))

    settings = {"recipe": "retrain", "method": "magnitude"}
    full, logs, _ = run(tmp_path / "full", settings, model=adapted(), **SAVING)
    resumed, later, _ = run(tmp_path / "resumed", settings, tmp_path / "full/checkpoint-7", adapted())
    assert later.of("loss") == logs.of("loss")[7:]
    assert_same(weights(resumed.model), weights(full.model))


def test_a_finished_dense_run_goes_on_with_the_sparse_phase(tmp_path):
    run(tmp_path / "dense", None, **SAVING)
    resumed = run(tmp_path / "resumed", resume=tmp_path / "dense/checkpoint-4")[0]
    assert_same(weights(resumed.model), weights(run(tmp_path / "full")[0].model))


def test_early_stopping_shortens_both_phases_and_the_best_model_teaches(tmp_path):
    def falling_scores(trainer):
        trainer.eval_dataset = Tokens(4, classify=True)
        trainer.compute_metrics = lambda _: {
            "score": step if (step := trainer.state.global_step) > 3 else -step
        }

    flags = SAVING | {"max_steps": 100, "evaluation_strategy": "steps", "eval_steps": 1, "warmup_steps": 0}
    flags |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "prepare": falling_scores}
    full, _, watch = run(tmp_path / "full", callbacks=[EarlyStoppingCallback(2)], **flags)
    assert full.state.global_step == 9
    assert_same(watch.dense, load_file(tmp_path / "full/checkpoint-1/model-00001-of-00001.safetensors"))
    assert watch.rates[3:] == pytest.approx(np.linspace(0.006, 0.001, 6), abs=1e-4)
    resumed = run(tmp_path / "resumed", resume=tmp_path / "full/checkpoint-5", **flags)[0]
    assert_same(weights(resumed.model), weights(full.model))


def test_the_flag_takes_a_length_and_a_language_model(tmp_path):
    flags = {"asp": True, "asp_recipe": "retrain", "asp_retrain_length": 0.5, "max_steps": 4}
    trainer = trainer_for(llama(), tmp_path, [watch := Watch()], (ASPTrainer, ASPTrainingArguments), **flags)
    assert trainer.train().global_step == 6
    assert_trained_sparse(weights(trainer.model), watch.pruned, moved=0.9)


def test_a_pruned_model_trains_once_with_its_mask(tmp_path):
    prune_model(model := bert())
    before = weights(model)
    trainer, logs, _ = run(tmp_path, model=model)
    assert (trainer.state.global_step, distilled_steps(logs)) == (4, 0)
    assert_trained_sparse(weights(model), before, moved=0.9)


@pytest.mark.parametrize("step", [1, 3])
def test_a_run_with_one_schedule_resumes_with_it(step, tmp_path):
    flags = {"classes": (ASPTrainer, ASPTrainingArguments), "asp": True, "asp_calibration_samples": 4}
    full = run(tmp_path / "full", None, asp_start_step=0.5, **flags | SAVING)[0]
    resumed = run(tmp_path, None, tmp_path / f"full/checkpoint-{step}", asp_recipe="retrain", **flags)[0]
    assert all(map(is_2_4, linears(weights(resumed.model)).values()))
    assert_same(weights(resumed.model), weights(full.model))


@pytest.mark.parametrize("setting", [{"start_step": 0.5}, {"retrain_length": 0}])
def test_settings_that_make_no_sense(setting):
    with pytest.raises(ASPError, match=next(iter(setting))):
        ASPCallback(**RETRAIN | setting)
