import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import AutoModelForCausalLM
from visualdl import LogReader

from paddlenlp_asp import (
    ASPCallback,
    ASPError,
    ASPTrainer,
    ASPTrainingArguments,
    check_sparsity,
    load_pretrained,
    prune_model,
)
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

ASP = (ASPTrainer, ASPTrainingArguments)


@dataclass
class Mine(ASPTrainingArguments):
    extra: int = 0


def all_sparse(model):
    return all(is_2_4(w) for w in linears(weights(model)).values())


@pytest.mark.parametrize("build", [llama, bert])
@pytest.mark.parametrize(
    "flags", [{}, {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01}, {"recompute": True}]
)
def test_sparse_at_every_forward_pass(build, flags, tmp_path):
    model = build()
    before, seen = weights(model), watch_forward(model)
    trainer_for(model, tmp_path, [ASPCallback], evaluation_strategy="steps", eval_steps=2, **flags).train()
    assert len(seen) > 100
    assert all(seen)
    assert_trained_sparse(weights(model), before)


def test_without_asp_it_is_the_stock_trainer(tmp_path):
    stock, ours = bert(), bert()
    trainer_for(stock, tmp_path, gradient_accumulation_steps=2).train()
    trainer_for(ours, tmp_path, classes=ASP, gradient_accumulation_steps=2).train()
    assert_same(weights(ours), weights(stock))


def test_the_users_own_optimizer(tmp_path):
    model = llama()
    before = weights(model)
    schedule = paddle.optimizer.lr.LambdaDecay(0.1, lambda step: 1.0)
    optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters())
    trainer_for(model, tmp_path, [ASPCallback], optimizers=(optimizer, schedule)).train()
    assert_trained_sparse(weights(model), before)


@pytest.mark.parametrize("start", [3, 0.5])
def test_dense_then_pruned_then_retrained(start, tmp_path):
    class Events(TrainerCallback):
        def on_prune_begin(self, args, state, control, model, **kwargs):
            self.step, self.dense = state.global_step, weights(model)

        def on_prune_end(self, args, state, control, model, **kwargs):
            self.sparse = all_sparse(model)

    dense, model, logs, events = bert(), bert(), Logs(), Events()
    trainer_for(dense, tmp_path, max_steps=3, lr_scheduler_type="constant").train()
    trainer_for(
        model,
        tmp_path,
        [logs, events, ASPCallback(start_step=start, method="magnitude")],
        lr_scheduler_type="constant",
    ).train()
    assert logs.of("asp_density") == [1, 1, 1, 0.5, 0.5, 0.5]
    assert (events.step, events.sparse) == (3, True)
    assert_same(events.dense, weights(dense))
    assert_trained_sparse(weights(model), weights(dense))


@pytest.mark.parametrize("start", [0, 3])
def test_a_sparse_model_keeps_its_mask(start, tmp_path):
    source, model = llama(seed=1), llama()
    prune_model(source)
    model.set_state_dict(source.state_dict())
    seen = watch_forward(model)
    trainer_for(model, tmp_path, [ASPCallback(start_step=start)], learning_rate=0.3).train()
    assert all(seen)
    assert_trained_sparse(weights(model), weights(source))


def test_nothing_before_training_changes_a_weight(tmp_path):
    trainer = trainer_for(model := llama(), tmp_path, [ASPCallback])
    before, dense_loss = weights(model), trainer_for(llama(), tmp_path).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == dense_loss
    assert trainer.predict(trainer.eval_dataset).metrics["test_loss"] == dense_loss
    trainer.save_model()
    assert_same(weights(model), before)
    assert_same(weights(saved := AutoModelForCausalLM.from_pretrained(str(tmp_path))), before)
    assert not hasattr(saved.config, "asp")
    trainer.train()
    assert_trained_sparse(weights(model), before)


def test_a_removed_callback_prunes_nothing(tmp_path):
    trainer = trainer_for(llama(), tmp_path, [ASPCallback])
    trainer.remove_callback(ASPCallback)
    trainer.evaluate()
    trainer.train()
    assert all(w.all() for w in linears(weights(trainer.model)).values())


@pytest.mark.parametrize("unified", [False, True])
def test_the_best_model_is_never_a_dense_one(unified, tmp_path):
    model = llama()
    # The highest loss counts as best, so the earliest checkpoint wins.
    trainer = trainer_for(
        model,
        tmp_path,
        [ASPCallback(start_step=3)],
        max_steps=8,
        learning_rate=0.05,
        evaluation_strategy="steps",
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        greater_is_better=True,
        unified_checkpoint=unified,
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-4")
    assert all_sparse(model)
    assert_same(weights(model), weights(AutoModelForCausalLM.from_pretrained(str(tmp_path / "checkpoint-4"))))


def test_stopping_before_the_start_step_is_loud_and_sparse(tmp_path, log):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    model = llama()
    trainer_for(model, tmp_path, [Stop, ASPCallback(start_step=4)]).train()
    assert all_sparse(model)
    assert "stopped before asp_start_step" in log.text


@pytest.mark.slow
def test_checkpoints_load_without_this_package(tmp_path):
    for unified in (False, True):
        flags = {"save_strategy": "steps", "save_steps": 6, "unified_checkpoint": unified}
        trainer_for(
            llama(), tmp_path / str(unified), classes=ASP, asp=True, asp_exclude="*k_proj*", **flags
        ).train()
    stored = json.loads((tmp_path / "True/checkpoint-6/config.json").read_text())["asp"]
    assert stored.pop("weights") == {
        "llama.embed_tokens.weight": "embedding",
        "llama.layers.*.self_attn.k_proj.weight": "excluded by *k_proj*",
        **{f"llama.layers.*.self_attn.{name}_proj.weight": 0 for name in "qvo"},
        **{f"llama.layers.*.mlp.{name}_proj.weight": 0 for name in ("gate", "up", "down")},
        "lm_head.weight": "LM head",
    }
    assert stored == {
        "format_version": 1,
        "pattern": "2:4",
        "mask_algo": "mask_1d",
        "include": [],
        "exclude": ["*k_proj*"],
    }
    script = """
import sys
sys.modules["paddlenlp_asp"] = None
from paddlenlp.transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    print((model.llama.layers[1].mlp.up_proj.weight.numpy() != 0).mean())
"""
    folders = [str(path) for path in tmp_path.glob("*/checkpoint-6")]
    done = subprocess.run(
        [sys.executable, "-c", script, *folders], capture_output=True, text=True, timeout=240
    )
    assert done.stdout.split() == ["0.5", "0.5"], done.stderr


def test_density_and_the_cost_of_pruning_reach_visualdl(tmp_path):
    flags = {"report_to": "visualdl", "logging_dir": str(tmp_path / "vdl"), "max_steps": 2}
    trainer_for(llama(), tmp_path, [ASPCallback(start_step=1)], **flags).train()
    (path,) = (tmp_path / "vdl").glob("vdlrecords*")
    points = LogReader(file_path=str(path)).get_data("scalar", "train/asp_density")
    assert [(point.id, point.value) for point in points][:2] == [(1, 1.0), (2, 0.5)]
    for tag in ("asp_dense_loss", "asp_pruned_loss"):
        assert [point.id for point in LogReader(file_path=str(path)).get_data("scalar", f"train/{tag}")] == [
            1
        ]


def test_flags_parse_in_a_users_subclass(tmp_path):
    flags = "--asp true --asp_mask_algo mask_2d_best --asp_exclude *.0.* *q_proj* --use_causal_mask true"
    (args,) = PdArgumentParser(Mine).parse_args_into_dataclasses(
        ["--output_dir", str(tmp_path), *flags.split()]
    )
    assert args.use_casual_mask
    trainer = ASPTrainer(model=llama(), args=args, train_dataset=Tokens(4))
    trainer.train()
    for name, w in linears(weights(trainer.model)).items():
        assert check_sparsity(w, mask_algo="mask_2d_best") == (".1." in name and "q_proj" not in name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ASP, "asp_pattern": "2/4"}, "Unknown pattern"),
        ({"classes": ASP, "asp": True, "asp_start_step": 6}, "would stay dense"),
        ({"classes": ASP, "asp": True, "asp_start_step": 1.5}, "start_step must be"),
        ({"classes": ASP, "asp": True, "asp_start_step": -1}, "start_step must be"),
        ({"classes": (Trainer, ASPTrainingArguments), "asp": True}, "this Trainer ignores it"),
        ({"callbacks": [ASPCallback(exclude="nothing", start_step=3)]}, "matches no weight"),
        ({"callbacks": [ASPCallback, ASPCallback]}, "two ASPCallbacks"),
    ],
)
def test_mistakes_stop_the_run_before_any_weight_changes(options, message, tmp_path):
    model = llama()
    before = weights(model)
    with pytest.raises(ASPError, match=message):
        trainer_for(model, tmp_path, **options).train()
    assert_same(weights(model), before)


def test_asp_trainer_with_stock_arguments_says_it_is_dense(tmp_path, log):
    trainer_for(llama(), tmp_path, classes=(ASPTrainer, TrainingArguments))
    assert "trains dense" in log.text


def test_masks_from_prune_model_outlast_the_callback(tmp_path):
    model = llama()
    prune_model(model, include=["lm_head*"])
    trainer_for(model, tmp_path, [ASPCallback]).train()
    assert is_2_4(weights(model)["lm_head.weight"])


def test_a_partly_sparse_model_keeps_its_masks_through_the_dense_steps(tmp_path):
    pruned = llama()
    prune_model(pruned, exclude=["*layers.0.self_attn.q_proj*"])
    model, logs = llama(), Logs()
    model.set_state_dict(pruned.state_dict())
    before = weights(model)
    trainer_for(model, tmp_path, [ASPCallback(start_step=3, method="magnitude"), logs]).train()
    assert 0.5 < logs.of("asp_density")[0] < 0.55
    del before["llama.layers.0.self_attn.q_proj.weight"]
    assert_trained_sparse(weights(model), before)


def test_a_model_pruned_to_another_pattern_gets_a_warning(tmp_path, log):
    model = llama()
    prune_model(model, pattern="1:4")
    model.save_pretrained(tmp_path)
    trainer_for(load_pretrained(tmp_path)[0], tmp_path, [ASPCallback(include=[])], max_steps=1).train()
    assert "pruned to 1:4" in log.text


def test_a_pruned_model_keeps_its_choice_of_weights(tmp_path):
    prune_model(model := llama(), include="lm_head*", exclude="*q_proj*")
    model.save_pretrained(tmp_path)
    before = weights(model)
    for checkpoint in (None, tmp_path / "checkpoint-3"):
        fresh_names(0)
        model = load_pretrained(tmp_path)[0]
        trainer_for(model, tmp_path, [ASPCallback], save_strategy="steps", save_steps=3).train(checkpoint)
        for name, weight in weights(model).items():
            np.testing.assert_array_equal(weight != 0, before[name] != 0)
            assert (weight != before[name]).any()


def test_a_resume_with_other_globs_is_rejected(tmp_path):
    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer_for(llama(), tmp_path, [ASPCallback(exclude="*mlp*")], **saving).train()
    with pytest.raises(ASPError, match=r"asp_exclude \['\*mlp\*'\], not \[\]"):
        trainer_for(llama(), tmp_path, [ASPCallback]).train(resume_from_checkpoint=True)
