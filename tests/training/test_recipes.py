"""Calibration, SR-STE and distillation under the Trainer, on one process."""

import copy
import json
import random
import time

import numpy as np
import paddle
import pytest
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from safetensors.numpy import load_file

from paddlenlp_asp import ASPCallback, ASPError, create_mask, load_pretrained, prune_model
from paddlenlp_asp.tasks.divergence import divergence
from tests.support import (
    Logs,
    Tokens,
    assert_same,
    assert_trained_sparse,
    bert,
    fresh_names,
    is_2_4,
    linears,
    llama,
    trainer_for,
    watch_forward,
    weights,
)

SAVING = {"save_strategy": "steps", "save_steps": 1, "unified_checkpoint": True}
RECIPES = {
    "reconstruct": {"method": "reconstruct", "calibration_samples": 4},
    "sr_ste": {"recipe": "sr_ste"},
    "distill": {"distill": True},
    "all three": {"method": "sparsegpt", "recipe": "sr_ste", "distill": True},
}


def run(folder, settings, resume=None, make=bert, callbacks=(), **flags):
    model, logs = make(seed=7 if resume else 0), Logs()
    trainer = trainer_for(model, folder, [ASPCallback(**settings), logs, *callbacks], **flags)
    trainer.train(resume)
    return trainer, logs


@pytest.mark.parametrize("recipe", RECIPES)
def test_resumes_bit_for_bit_before_at_and_after_pruning(recipe, tmp_path):
    settings = RECIPES[recipe] | {"start_step": 2}
    full, logs = run(tmp_path / "full", settings, **SAVING)
    assert all(map(is_2_4, linears(weights(full.model)).values()))
    for step in (1, 2, 4):
        resumed, later = run(tmp_path / str(step), settings, tmp_path / f"full/checkpoint-{step}", **SAVING)
        assert later.of("loss") == logs.of("loss")[step:]
        assert later.entries[-2].get("asp_flip_rate") == logs.entries[-2].get("asp_flip_rate")
        assert_same(weights(resumed.model), weights(full.model))


class Noisy(Tokens):
    def __getitem__(self, index):
        # The loader's thread is still at work when pruning starts.
        time.sleep(0.01)
        sample = super().__getitem__(index)
        sample["input_ids"] = np.r_[np.random.randint(1, 9), random.randint(1, 9), sample["input_ids"][2:]]
        return sample


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return (Tokens()[index] for index in range(12))


@pytest.mark.parametrize("data", [Noisy, Stream])
def test_calibration_leaves_the_batches_and_the_random_state_alone(data, tmp_path):
    class Seen(TrainerCallback):
        def on_load_data_end(self, args, state, control, inputs=None, **_):
            seen[-1].append((inputs["input_ids"].tolist(), float(paddle.rand([]))))

    seen, ends = [], []
    for method in ("magnitude", "reconstruct"):
        seen.append([])
        trainer = trainer_for(llama(), tmp_path, [ASPCallback(method=method, start_step=3), Seen])
        trainer.train_dataset = data()
        trainer.train()
        ends.append(linears(weights(trainer.model)))
    assert seen[0] == seen[1] and len(seen[0]) == 6
    assert all(is_2_4(w) and ((w != 0) != (ends[0][name] != 0)).any() for name, w in ends[1].items())


def test_the_trainer_calibrates_as_prune_model_does(tmp_path):
    callback = ASPCallback(method="sparsegpt", calibration_samples=12)
    trainer, expected = trainer_for(llama(), tmp_path, [callback], max_steps=1, learning_rate=0), llama()
    trainer.train()
    prune_model(expected, method="sparsegpt", calibration=Tokens().ids[:, :-1])
    for name, weight in weights(expected).items():
        np.testing.assert_allclose(weights(trainer.model)[name], weight, atol=1e-4)


def test_sr_ste_is_the_published_update(tmp_path):
    """Against plain SGD on a second model, whose weights are masked by hand."""
    rate, decay, model, twin = 0.5, 0.3, llama(), llama()
    latent, flips = weights(twin), []
    for _ in range(3):
        masks = {name: create_mask(w) for name, w in linears(latent).items()}
        twin.set_state_dict({name: w * masks.get(name, 1) for name, w in latent.items()})
        twin.clear_gradients()
        ids = paddle.to_tensor(Tokens(4).ids)
        twin(ids[:, :-1], labels=ids[:, 1:])[0].backward()
        for name, weight in twin.state_dict().items():
            latent[name] = (latent[name] - rate * weight.grad.numpy()) * np.float32(
                np.where(masks.get(name, True), 1, 1 - rate * decay)
            )
        flips.append(
            np.concatenate(
                [(create_mask(latent[name]) != mask).ravel() for name, mask in masks.items()]
            ).mean()
        )
    optimizer = paddle.optimizer.SGD(rate, model.parameters())
    logs = Logs()
    callbacks = [ASPCallback(recipe="sr_ste", decay=decay), logs]
    trainer_for(model, tmp_path, callbacks, size=4, max_steps=3, optimizers=(optimizer, None)).train()
    for name, weight in weights(model).items():
        expected = latent[name] * (create_mask(latent[name]) if name in masks else 1)
        np.testing.assert_allclose(weight, expected, atol=1e-5, err_msg=name)
    assert min(flips) > 0
    np.testing.assert_allclose(logs.of("asp_flip_rate"), flips, atol=1e-7)


def test_sr_ste_holds_its_masks_for_twice_the_warm_up(tmp_path):
    logs = run(tmp_path, {"recipe": "sr_ste"}, max_steps=10, warmup_steps=2, learning_rate=0.1)[1]
    assert [rate > 0 for rate in logs.of("asp_flip_rate")[:6]] == [False] * 4 + [True] * 2


def test_sr_ste_evaluates_and_saves_sparse_without_disturbing_the_run(tmp_path):
    class Looking(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                seen = watch_forward(trainer.model, at_once=True)
                self.loss = trainer.evaluate()["eval_loss"]
                assert seen and all(seen)
                trainer.save_model(str(tmp_path / "asked"))

    looking, settings = Looking(), {"recipe": "sr_ste"}
    trainer = trainer_for(llama(), tmp_path, [ASPCallback(**settings), looking], **SAVING)
    trainer.evaluate()
    trainer.train()
    assert_same(weights(trainer.model), weights(run(tmp_path / "plain", settings, make=llama)[0].model))

    def saved(name):
        record = json.loads((tmp_path / name / "config.json").read_text())["asp"]
        arrays = load_file(next((tmp_path / name).glob("model*.safetensors")))
        return record.get("latent", False), all(map(is_2_4, linears(arrays).values()))

    assert (saved("asked"), saved("checkpoint-3")) == ((False, True), (True, False))
    loaded = load_pretrained(tmp_path / "checkpoint-3")[0]
    assert_same(weights(loaded), weights(load_pretrained(tmp_path / "asked")[0]))
    assert trainer_for(loaded, tmp_path).evaluate()["eval_loss"] == looking.loss
    assert "latent" not in trainer.model.config.asp


def test_sr_ste_ends_with_the_best_model_as_it_was_evaluated(tmp_path):
    flags = SAVING | {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer, _ = run(
        tmp_path,
        {"recipe": "sr_ste"},
        make=llama,
        **flags,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    assert all(map(is_2_4, linears(weights(trainer.model)).values()))


def test_sr_ste_rejects_a_weight_that_it_cannot_mask(tmp_path):
    model = llama()
    mlp = model.llama.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(x @ mlp.up_proj.weight)
    with pytest.raises(ASPError, match=r"cannot mask llama\.layers\.0\.mlp\.up_proj\.weight"):
        trainer_for(model, tmp_path, [ASPCallback(recipe="sr_ste")]).train()


def logits(model):
    model.eval()
    output = model(paddle.to_tensor(Tokens().ids[:, :-1]))
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("make", [llama, bert])
def test_distillation_ends_nearer_the_dense_model(make, tmp_path):
    plain, distilled = (
        run(tmp_path, {"distill": on}, make=make, max_steps=12)[0].model for on in (False, True)
    )
    dense = logits(make())
    assert divergence(logits(distilled), dense, None) < 0.8 * divergence(logits(plain), dense, None)
    assert all(map(is_2_4, linears(weights(distilled)).values()))


def test_the_loss_is_half_the_labels_and_half_the_teachers(tmp_path):
    trainer = trainer_for(
        llama(),
        tmp_path,
        [ASPCallback(distill=True), logs := Logs()],
        max_steps=1,
        per_device_train_batch_size=12,
    )
    prune_model(pruned := llama())
    task = trainer_for(pruned, tmp_path, per_device_eval_batch_size=12).evaluate()["eval_loss"]
    student, teacher = (paddle.nn.functional.softmax(logits(model)).numpy() for model in (pruned, llama()))
    trainer.train()
    assert logs.of("loss")[0] == pytest.approx(
        (task + (teacher * np.log(teacher / student)).sum(-1).mean()) / 2, abs=1e-5
    )


def test_a_classifier_also_learns_its_teachers_last_hidden_states(tmp_path):
    """With a head of zeros the logits agree, so the whole distance is that of the states."""
    models = [bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0) for _ in range(3)]
    for model in models:
        model.classifier.weight.set_value(0 * model.classifier.weight)
    prune_model(models[1])
    callbacks = [ASPCallback(distill=True, method="magnitude"), logs := Logs()]
    trainer = trainer_for(models[2], tmp_path, callbacks, max_steps=1, per_device_train_batch_size=12)
    ids = paddle.to_tensor(np.stack([trainer.train_dataset[index]["input_ids"] for index in range(12)]))
    teacher, student = (model.bert(ids)[0].numpy() for model in models[:2])
    trainer.train()
    errors = np.square(student - teacher).sum(-1) / np.square(teacher).sum(-1)
    assert logs.of("asp_teacher_loss") == pytest.approx([errors.mean()], rel=1e-3)


def test_ignored_positions_and_regression():
    first, second = paddle.randn([2, 3, 5]), paddle.randn([2, 3, 5])
    counted = paddle.to_tensor([[True, True, False]] * 2)
    assert float(divergence(first, second, counted)) == pytest.approx(
        float(divergence(first[:, :2], second[:, :2], None))
    )
    assert float(divergence(paddle.full([4, 1], 3.0), paddle.ones([4, 1]), None)) == 4


@pytest.mark.parametrize("make", [llama, bert])
def test_with_all_the_weight_on_the_teacher_labels_are_not_needed(make, tmp_path):
    def trained(labelled, share):
        trainer = trainer_for(make(), tmp_path, [ASPCallback(distill=True, distill_weight=share)])
        if not labelled:
            trainer.train_dataset = [{"input_ids": ids[:-1]} for ids in Tokens().ids]
        trainer.train()
        return weights(trainer.model)

    assert_same(without_labels := trained(False, 1), trained(True, 1))
    assert_trained_sparse(without_labels, weights(make()), moved=0.9)
    with pytest.raises(ASPError, match="no labels"):
        trained(False, 0.9)


def test_a_named_teacher_for_a_model_that_is_pruned_already(tmp_path):
    def sparse(seed):
        prune_model(model := llama(seed))
        return model

    llama().save_pretrained(tmp_path / "dense")
    with pytest.raises(ASPError, match="give asp_teacher"):
        run(tmp_path, {"distill": True}, make=sparse)
    named = run(tmp_path, {"teacher": tmp_path / "dense"}, make=sparse)[0].model
    assert_same(weights(named), weights(run(tmp_path, {"distill": True}, make=llama)[0].model))


def test_a_teacher_without_the_trained_head_is_rejected(tmp_path):
    bert().bert.save_pretrained(tmp_path / "backbone")
    with pytest.raises(ASPError, match=r"is a BertModel, but .* a BertForSequenceClassification"):
        run(tmp_path, {"teacher": tmp_path / "backbone"})


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 4}, {"num_attention_heads": 4}, {"id2label": {0: "yes", 1: "no"}}]
)
def test_a_teacher_of_another_make_is_rejected(change, tmp_path):
    bert(**change).save_pretrained(tmp_path / "other")
    with pytest.raises(ASPError, match=f"has {next(iter(change))}"):
        run(tmp_path, {"teacher": tmp_path / "other"})


@pytest.mark.parametrize(
    ("problem", "expected"), [("regression", 1), ("multi_label_classification", 0.120115), (None, 0)]
)
def test_the_divergence_follows_the_problem(problem, expected):
    assert float(divergence(paddle.ones([2, 3]), paddle.zeros([2, 3]), None, problem)) == pytest.approx(
        expected, abs=1e-6
    )


class Plain(paddle.nn.Layer):
    """With no config, and no loss of its own."""

    def __init__(self, seed):
        super().__init__()
        fresh_names(seed)
        self.embed, self.a_proj, self.head = (
            paddle.nn.Embedding(32, 8),
            paddle.nn.Linear(8, 8),
            paddle.nn.Linear(8, 32),
        )

    def forward(self, input_ids):
        return self.head(self.a_proj(self.embed(input_ids)).tanh())


class OwnPipeline(Trainer):
    def get_train_dataloader(self):
        def collate(rows):
            ids = np.stack(rows)
            return {"input_ids": ids[:, :-1], "target": ids[:, 1:], "weight": np.float32([0.5])}

        return paddle.io.DataLoader(MapDataset(list(Tokens().ids)), batch_size=4, collate_fn=collate)

    def compute_loss(self, model, inputs, return_outputs=False):
        target, weight = inputs.pop("target"), inputs.pop("weight")
        return weight[0] * paddle.nn.functional.cross_entropy(model(**inputs), target)


def test_a_plain_layer_with_its_own_loader_and_loss_resumes_exactly(tmp_path):
    settings = RECIPES["all three"] | {"start_step": 1}
    flags = {
        "make": Plain,
        "classes": (OwnPipeline, TrainingArguments),
        "save_strategy": "steps",
        "save_steps": 4,
    }
    full, logs = run(tmp_path, settings, **flags)
    resumed, later = run(tmp_path / "again", settings, tmp_path / "checkpoint-4", **flags)
    assert later.of("loss") == logs.of("loss")[4:] and is_2_4(weights(full.model)["a_proj.weight"])
    assert_same(weights(resumed.model), weights(full.model))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"method": "wanda"}, "cannot run"), ({"distill": True, "method": "magnitude"}, "returns none")],
)
def test_what_would_fail_at_pruning_fails_at_the_start(settings, message, tmp_path):
    class LossOnly(Plain):
        def forward(self, input_ids, labels=None):
            return paddle.nn.functional.cross_entropy(super().forward(input_ids), labels + 0)

    trainer = trainer_for(LossOnly(0), tmp_path, [ASPCallback(start_step=5, **settings)])
    with pytest.raises(ASPError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_copy_and_an_interrupted_run_of_sr_ste_follow_their_own_weights(tmp_path):
    class Interrupts(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 3:
                self.copy = copy.deepcopy(model)
                raise KeyboardInterrupt

    def as_pruned(model):
        (twin := llama()).set_state_dict(model.state_dict())
        prune_model(twin)
        return logits(twin).numpy()

    model, interrupts = llama(), Interrupts()
    with pytest.raises(KeyboardInterrupt):
        trainer_for(model, tmp_path, [ASPCallback(recipe="sr_ste"), interrupts]).train()
    for checked in (model, interrupts.copy):
        np.testing.assert_array_equal(logits(checked).numpy(), as_pruned(model))
    trainer_for(model, tmp_path, [ASPCallback(recipe="sr_ste")]).train()
    np.testing.assert_array_equal(logits(model).numpy(), as_pruned(model))
    assert all(map(is_2_4, linears(weights(model)).values()))


def test_checkpoints_share_one_teacher_and_say_if_it_is_gone(tmp_path):
    run(tmp_path, {"distill": True}, **SAVING, save_total_limit=2)
    older, newer = (tmp_path / f"checkpoint-{step}/asp_teacher.safetensors" for step in (5, 6))
    assert older.samefile(newer)
    assert_same(load_file(newer), weights(bert()))
    older.unlink()
    with pytest.raises(ASPError, match=r"has no asp_teacher\.safetensors"):
        run(tmp_path, {"distill": True}, older.parent, **SAVING)


@pytest.mark.parametrize(
    "settings",
    [
        {"decay": -1},
        {"calibration_samples": 0},
        {"calibration_samples": 1.5},
        {"distill": "yes"},
        {"teacher": 3},
        {"distill_weight": 1.5},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ASPError, match=next(iter(settings))):
        ASPCallback(**settings)


class LastToken(paddle.nn.Layer):
    """A Layer of the user's, whose logits are not those of the head inside it."""

    def __init__(self, **seed):
        super().__init__()
        self.inner = llama(**seed)

    def forward(self, input_ids, labels):
        logits = self.inner(input_ids)[0][:, -1, :5]
        return paddle.nn.functional.cross_entropy(logits, labels[:, -1] % 5), logits


def test_a_layer_around_a_language_model_learns_from_its_own_logits(tmp_path):
    _, logs = run(tmp_path, {"distill": True, "distill_weight": 1}, make=LastToken, size=4, max_steps=20)
    distances = logs.of("asp_teacher_loss")
    assert 0 < distances[-1] < 0.5 * distances[0]
