"""What the bare callback does, and what it says of it."""

import json
import os
import random

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import AutoModelForSequenceClassification, BertModel, LlamaForCausalLM

from paddlenlp_asp import ASPCallback, ASPError, load_pretrained, prune_model
from paddlenlp_asp.config import CALIBRATION_TOKENS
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


class Pruning(TrainerCallback):
    """The weights on either side of pruning, and the rows that the model read meanwhile, pass by pass."""

    def on_prune_begin(self, args, state, control, model, **_):
        self.step, self.before, self.passes = state.global_step, weights(model), []
        embedding = model.get_input_embeddings()
        self.hook = embedding.register_forward_pre_hook(
            lambda _, inputs: self.passes.append(inputs[0].tolist())
        )

    def on_prune_end(self, args, state, control, model, **_):
        self.after = weights(model)
        self.hook.remove()

    @property
    def was_calibrated(self):
        """Magnitude leaves the kept weights as they are."""
        after = linears(self.after)
        assert all(map(is_2_4, after.values()))
        return all((w != self.before[name])[w != 0].any() for name, w in after.items())


def trained(model, folder):
    trainer_for(model, folder, max_steps=1).train()
    return model


def saved(model, folder):
    model.save_pretrained(str(folder))
    return str(folder)


def with_state_of(source):
    (model := llama(seed=1)).set_state_dict(source.state_dict())
    return model


def with_frozen_norms(model):
    for weight in model.parameters():
        weight.stop_gradient = weight.ndim == 1
    return model


def scaled(model):
    for weight in model.parameters():
        weight.set_value(weight * (3 if weight.ndim > 1 else 1))
    return model


TRAINED = {
    "loaded": lambda folder: load_pretrained(saved(llama(), folder))[0],
    "loaded by PaddleNLP": lambda folder: LlamaForCausalLM.from_pretrained(
        saved(trained(llama(), folder), folder)
    ),
    "given a state": lambda folder: with_state_of(trained(llama(), folder)),
    "trained with frozen norms": lambda folder: trained(with_frozen_norms(llama()), folder),
    "larger than its initialiser's": lambda folder: scaled(llama()),
    "under a new head": lambda folder: AutoModelForSequenceClassification.from_pretrained(
        saved(trained(bert(), folder).bert, folder)
    ),
}


@pytest.mark.parametrize("kind", TRAINED)
def test_a_trained_model_is_calibrated(kind, tmp_path, log):
    model = TRAINED[kind](tmp_path)
    trainer_for(model, tmp_path / "out", [ASPCallback, pruning := Pruning()], max_steps=1).train()
    assert pruning.was_calibrated and "chose reconstruct, because the model counts as trained" in log.text
    assert_trained_sparse(weights(model), pruning.after)


@pytest.mark.parametrize(("start_step", "method"), [(0, "magnitude"), (2, "reconstruct")])
def test_a_new_model_is_calibrated_only_after_dense_steps(start_step, method, tmp_path, log):
    config = load_pretrained(saved(bert(), tmp_path))[0].config
    model = AutoModelForSequenceClassification.from_config(config)
    trainer_for(
        model, tmp_path, [ASPCallback(start_step=start_step), pruning := Pruning()], max_steps=3
    ).train()
    assert pruning.was_calibrated == bool(start_step) and f"chose {method}" in log.text


@pytest.mark.parametrize(("length", "batch", "stream"), [(8, 64, False), (512, 256, False), (64, 16, True)])
def test_calibration_takes_a_number_of_tokens_and_none_that_is_scored(length, batch, stream, tmp_path):
    class Stream(paddle.io.IterableDataset):
        def __iter__(self):
            yield from data

    ids = np.random.default_rng(0).integers(1, 32, (4000, length + 8))
    ids[:, length:] = 0
    data = [{"input_ids": row, "attention_mask": np.int64(row > 0), "labels": row} for row in ids]
    model = llama(num_hidden_layers=1, max_position_embeddings=length + 8)
    trainer = trainer_for(
        model, tmp_path, [ASPCallback(method="wanda"), pruning := Pruning(), Stop], max_steps=1
    )
    trainer.train_dataset, trainer.args.per_device_train_batch_size = Stream() if stream else data, batch
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    # Calibration takes the padding off.
    rows = [tuple(row) for rows in pruning.passes for row in rows]
    scored = [row[:length] for row in rows if len(row) > length]
    calibrated = {row for row in rows if len(row) == length}
    assert len(calibrated) * length == CALIBRATION_TOKENS
    assert scored[: len(scored) // 2] == scored[len(scored) // 2 :] != [] and not calibrated & set(scored)


class Stop(TrainerCallback):
    def on_step_begin(self, *_, **__):
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "settings", [{}, {"recipe": "sr_ste"}, {"method": "sparsegpt", "calibration_samples": 8}]
)
def test_the_logged_losses_are_those_of_the_models_on_the_held_out_rows(settings, tmp_path, log):
    def loss(state):
        (twin := llama()).set_state_dict(state)
        labels = {tuple(row[:-1]): row[1:] for row in Tokens().ids.tolist()}
        rows = pruning.passes[0]
        return float(
            twin(paddle.to_tensor(rows), labels=paddle.to_tensor([labels[tuple(row)] for row in rows]))[0]
        )

    trainer = trainer_for(model := llama(), tmp_path, [ASPCallback(**settings), pruning := Pruning()])
    trainer.train()
    entry = trainer.state.log_history[0]
    if settings.get("recipe"):
        (twin := llama()).set_state_dict(pruning.after)
        prune_model(twin)
        pruning.after = weights(twin)
    expected = [loss(state) for state in (pruning.before, pruning.after, weights(model))]
    assert [entry["asp_dense_loss"], entry["asp_pruned_loss"]] == pytest.approx(expected[:2], abs=1e-5)
    assert (
        "are 2:4. Loss: {:.4f} before pruning, {:.4f} after it, {:.4f} at the end.".format(*expected)
        in log.text
    )


def test_measuring_disturbs_neither_the_data_nor_dropout(tmp_path):
    class Noisy(Tokens):
        def __getitem__(self, index):
            noise = random.randrange(2) + np.random.randint(2)
            return super().__getitem__(index) | {"input_ids": np.minimum(self.ids[index, :-1] + noise, 31)}

    results = []
    for is_pruned in (False, True):
        trainer = trainer_for(model := bert(), tmp_path, [ASPCallback, logs := Logs()])
        trainer.train_dataset = Noisy(classify=True)
        if is_pruned:
            prune_model(model)
        # Not the Trainer's seed, which the measurement itself starts from.
        random.seed(1)
        np.random.seed(1)
        trainer.train()
        assert any("asp_dense_loss" in entry for entry in logs.entries) != is_pruned
        results.append(weights(model))
    assert_same(*results)


def test_a_resumed_run_closes_with_the_same_line(tmp_path, log):
    for checkpoint in (None, tmp_path / "checkpoint-3"):
        trainer_for(llama(), tmp_path, [ASPCallback], save_strategy="steps", save_steps=3).train(checkpoint)
    first, second = (line for line in log.messages if line.startswith("Sparsity check passed"))
    assert first == second and "at the end" in first
    assert (
        "asp_pruned_loss"
        in json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())["log_history"][0]
    )


def test_distillation_logs_both_parts_of_the_loss(tmp_path):
    trainer_for(
        llama(), tmp_path, [ASPCallback(distill=True, distill_weight=0.25), logs := Logs()], logging_steps=2
    ).train()
    blended = 0.75 * np.array(logs.of("asp_task_loss")) + 0.25 * np.array(logs.of("asp_teacher_loss"))
    np.testing.assert_allclose(blended, logs.of("loss"), rtol=1e-5)
    assert len(blended) == 3 and min(logs.of("asp_teacher_loss")) > 0


def test_without_labels_the_cost_is_the_distance_from_the_teacher(tmp_path):
    trainer = trainer_for(
        BertModel(bert().config), tmp_path, [ASPCallback(distill=True, distill_weight=1), logs := Logs()]
    )
    trainer.train_dataset = [{"input_ids": row} for row in Tokens().ids]
    trainer.train()
    assert logs.once("asp_dense_loss") == 0 < logs.once("asp_pruned_loss")


class OwnKeys(Trainer):
    def compute_loss(self, model, inputs):
        return model(inputs["x"], labels=inputs["y"])[0]


def test_a_trainer_with_keys_of_its_own_is_measured_and_calibrated(tmp_path):
    def train(model, **settings):
        trainer = trainer_for(
            model,
            tmp_path,
            [ASPCallback(**settings)],
            (OwnKeys, TrainingArguments),
            remove_unused_columns=False,
        )
        trainer.train_dataset = [{"x": row[:-1], "y": row[1:]} for row in Tokens().ids]
        trainer.train()
        return trainer.state.log_history[0]

    assert train(llama())["asp_pruned_loss"] > 0
    by_magnitude = train(scaled(llama()), method="magnitude")
    assert train(scaled(llama()))["asp_pruned_loss"] != by_magnitude["asp_pruned_loss"]


def test_a_trainer_whose_keys_only_its_step_reads_is_told_how_to_prune(tmp_path):
    class OwnStep(Trainer):
        def training_step(self, model, inputs):
            return super().training_step(model, {"input_ids": inputs["x"], "labels": inputs["y"]})

    classes = (OwnStep, TrainingArguments)
    trainer = trainer_for(scaled(llama()), tmp_path, [ASPCallback], classes, remove_unused_columns=False)
    trainer.train_dataset = [{"x": row[:-1], "y": row[1:]} for row in Tokens().ids]
    with pytest.raises(ASPError, match="batches of x, y") as error:
        trainer.train()
    assert_says_what_to_do(str(error.value))


def test_a_trainer_whose_loss_cannot_be_measured_still_trains(tmp_path, log):
    class OwnStep(Trainer):
        def training_step(self, model, inputs):
            return super().training_step(model, {"input_ids": inputs["x"], "labels": inputs["y"]})

    classes, before = (OwnStep, TrainingArguments), weights(model := llama())
    trainer = trainer_for(model, tmp_path, [ASPCallback], classes, remove_unused_columns=False)
    trainer.train_dataset = [{"x": row[:-1], "y": row[1:]} for row in Tokens().ids]
    trainer.train()
    assert_trained_sparse(weights(model), before)
    assert log.text.count("Cannot measure what pruning costs") == 1


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_early_stopping_starts_the_sparse_phase_with_new_patience(strategy, tmp_path):
    callbacks = [ASPCallback(start_step=30), EarlyStoppingCallback(2, 100), pruning := Pruning()]
    each = {"evaluation_strategy": strategy, "save_strategy": strategy, "eval_steps": 3, "save_steps": 3}
    trainer = trainer_for(
        model := llama(), tmp_path, callbacks, max_steps=60, load_best_model_at_end=True, **each
    )
    trainer.train()
    assert (pruning.step, trainer.state.global_step) == (9, 18)
    assert_trained_sparse(weights(model), pruning.after)


def assert_says_what_to_do(message):
    assert "`paddlenlp-asp prune MODEL --method reconstruct --calibration_file" in message
    assert 'asp_method="magnitude"' in message


def test_to_static_stops_before_the_first_step_and_says_what_to_do(tmp_path):
    model = load_pretrained(saved(llama(), tmp_path))[0]
    before = weights(model)
    with pytest.raises(ASPError, match="under to_static") as error:
        trainer_for(model, tmp_path, [ASPCallback(start_step=3)], to_static=True).train()
    assert_says_what_to_do(str(error.value))
    assert_same(weights(model), before)


def test_the_oldest_checkpoint_is_deleted_whatever_the_times_say(tmp_path):
    flags = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    trainer_for(llama(), tmp_path, [ASPCallback], max_steps=4, **flags).train()
    os.utime(tmp_path / "checkpoint-2", (4e9, 4e9))
    trainer_for(llama(), tmp_path, [ASPCallback], max_steps=6, **flags).train(str(tmp_path / "checkpoint-4"))
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-6"}
    # A new run in the same folder does not lose its checkpoints to those of the earlier one.
    trainer_for(llama(), tmp_path, [ASPCallback], max_steps=2, **flags | {"save_steps": 1}).train()
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-1", "checkpoint-2"}
