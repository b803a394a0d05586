import json

import numpy as np
import pytest

from paddlenlp_asp import ASPTrainer, ASPTrainingArguments, compare, load_pretrained, prune
from paddlenlp_asp.runtime.patching import wrapped
from tests.examples.test_run_finetune import LORA, prepared
from tests.ranks import on_ranks
from tests.support import assert_same, assert_trained_sparse, llama, run_example, trainer_for, weights
from tests.workflows.support import build, write_lines

CHEAP = {"asp_method": "wanda", "asp_calibration_samples": 4, "logging_steps": 1, "save_steps": 3}


def history(folder, key):
    entries = json.loads((folder / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in entries if key in entry]


def distance(folder, name):
    return compare(folder / "dense", folder / name, text_file="builtin:pydoc", num_samples=16).kl


def test_the_teacher_keeps_what_the_model_knew_and_a_resume_is_exact(tmp_path):
    flags = prepared(tmp_path) | CHEAP
    taught = run_example("run_finetune", **flags)
    run_example("run_finetune", **flags | {"output_dir": tmp_path / "alone", "asp_distill": False})
    assert len(history(tmp_path / "out", "asp_teacher_loss")) == 6
    assert not history(tmp_path / "alone", "asp_teacher_loss")
    assert distance(tmp_path, "out") < 0.9 * distance(tmp_path, "alone")
    assert taught["asp_final_loss"] < taught["asp_pruned_loss"]

    for name in ("out", "alone"):
        resumed = {
            "resume_from_checkpoint": tmp_path / name / "checkpoint-3",
            "output_dir": tmp_path / f"{name}2",
        }
        run_example("run_finetune", **flags | resumed)
        assert history(tmp_path / f"{name}2", "loss") == history(tmp_path / name, "loss")


def test_the_base_of_an_adapter_is_recovered_first(tmp_path):
    flags = prepared(tmp_path) | CHEAP | {"lora": True}
    run_example("run_finetune", **flags | {"base_recovery_steps": 40})
    run_example("run_finetune", **flags | {"output_dir": tmp_path / "alone", "asp_distill": False})
    bases = [weights(load_pretrained(tmp_path / name / "pruned_base")[0]) for name in ("out", "alone")]
    assert_trained_sparse(*bases, moved=0.9)
    assert distance(tmp_path, "out/pruned_base") < 0.98 * distance(tmp_path, "alone/pruned_base")
    assert history(tmp_path / "out", "asp_teacher_loss") and not (tmp_path / "out/base_recovery").exists()


def test_a_recovery_that_harms_the_base_is_undone(tmp_path, monkeypatch, log):
    monkeypatch.setattr("paddlenlp_asp.workflows.recover.run._RATE_FOR_LANGUAGE", 1.0)
    flags = prepared(tmp_path) | CHEAP | LORA
    run_example("run_finetune", **flags)
    run_example("run_finetune", **flags | {"output_dir": tmp_path / "alone", "base_recovery_steps": 0})
    assert_same(*(weights(load_pretrained(tmp_path / name / "pruned_base")[0]) for name in ("out", "alone")))
    assert "no better base" in log.text


def test_the_chats_still_teach_when_the_teacher_has_all_of_the_loss(tmp_path):
    flags = prepared(tmp_path) | CHEAP | {"asp_method": "magnitude", "asp_distill_weight": 1}
    run_example("run_finetune", **flags)
    write_lines(tmp_path / "data/train.json", [{"src": "Cores", "tgt": "at last"}] * 16)
    run_example("run_finetune", **flags | {"output_dir": tmp_path / "other"})
    assert history(tmp_path / "out", "asp_teacher_loss") != history(tmp_path / "other", "asp_teacher_loss")


@pytest.mark.parametrize("cause", ["pruned already", "may not fit"])
def test_a_run_that_can_have_no_teacher_goes_on_and_says_so(cause, tmp_path, monkeypatch, log):
    flags = prepared(tmp_path) | CHEAP
    if cause == "pruned already":
        prune(tmp_path / "dense", method="magnitude", output_dir=tmp_path / "pruned")
        flags["model_name_or_path"] = tmp_path / "pruned"
    else:
        monkeypatch.setattr("paddlenlp_asp.training.memory.device_bytes", lambda: 100_000)
    assert run_example("run_finetune", **flags)["asp_pruned_weights"] == 14
    assert "without a teacher" in log.text and cause in log.text
    assert not history(tmp_path / "out", "asp_teacher_loss")


@pytest.mark.parametrize("is_trained", [True, False])
def test_pretraining_has_a_teacher_only_for_trained_weights(is_trained, tmp_path):
    prepared(tmp_path)
    run_example(
        "run_pretrain",
        **CHEAP,
        model_name_or_path=tmp_path / "dense",
        asp=True,
        continue_training=is_trained,
        input_dir="builtin:pydoc",
        max_seq_length=32,
        max_steps=6,
        eval_iters=1,
        report_to="none",
        output_dir=tmp_path / "out",
    )
    assert bool(history(tmp_path / "out", "asp_teacher_loss")) is is_trained


LAYOUTS = {
    "data": {"per_device_train_batch_size": 2},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2, "per_device_train_batch_size": 4},
    "stage2": {"per_device_train_batch_size": 2, "sharding": "stage2"},
    "stage3": {"per_device_train_batch_size": 2, "sharding": "stage3"},
}


@pytest.mark.slow
@pytest.mark.exhaustive(cases="tensor")
@pytest.mark.parametrize("mode", ["tensor", "pipeline"])
def test_a_taught_run_resumes_under_another_layout(mode, tmp_path):
    flags = prepared(tmp_path) | CHEAP | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    run_example("run_finetune", **flags)
    del flags["asp_method"]
    flags |= {"resume_from_checkpoint": tmp_path / "out/checkpoint-3", "output_dir": tmp_path / "ranks"}
    on_ranks(2, run_example, "run_finetune", **flags | {f"{mode}_parallel_degree": 2})
    assert len(history(tmp_path / "ranks", "asp_teacher_loss")) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        ("data", False),
        ("pipeline", False),
        ("tensor", True),
        *(
            pytest.param(layout, False, marks=pytest.mark.exhaustive)
            for layout in ("tensor", "stage2", "stage3")
        ),
        *(
            pytest.param(layout, True, marks=pytest.mark.exhaustive)
            for layout in ("data", "stage2", "stage3")
        ),
    ],
)
def test_ranks_learn_from_the_text_that_one_process_does(layout, lora, tmp_path):
    flags = prepared(tmp_path) | CHEAP | {"per_device_train_batch_size": 4, "learning_rate": 1e-5}
    if lora:
        flags |= LORA
    run_example("run_finetune", **flags)
    on_ranks(2, run_example, "run_finetune", **flags | LAYOUTS[layout] | {"output_dir": tmp_path / "ranks"})
    alone, together = (history(tmp_path / name, "asp_teacher_loss") for name in ("out", "ranks"))
    # Two replicas recover an adapter's base on twice the text.
    np.testing.assert_allclose(together, alone, rtol=0.1 if lora else 2e-3)


def frozen_weights_with_gradients(folder):
    model = llama()
    model.llama.embed_tokens.weight.stop_gradient = True
    trainer_for(
        model, folder, classes=(ASPTrainer, ASPTrainingArguments), asp=True, sharding="stage1"
    ).train()
    return [weight.grad is not None for weight in model.parameters() if weight.stop_gradient]


@pytest.mark.slow
def test_stage_1_leaves_the_room_of_a_frozen_weights_gradient_for_the_teacher(tmp_path):
    assert on_ranks(2, frozen_weights_with_gradients, tmp_path) == [[False], [False]]


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Mistral"])
def test_skipping_the_logits_of_prompts_and_padding_changes_no_loss(family, tmp_path, monkeypatch):
    model = build(f"{family}ForCausalLM", vocab_size=320, max_position_embeddings=64, num_key_value_heads=2)
    flags = prepared(tmp_path, model) | CHEAP | {"asp_distill": False}
    rows = []

    def note_rows(forward, head, states, *args, **kwargs):
        rows[-1] += states.size // states.shape[-1] * head.training
        return forward(head, states, *args, **kwargs)

    with wrapped(type(model.lm_head), "forward", note_rows):
        rows.append(0)
        run_example("run_finetune", **flags)
        rows.append(0)
        monkeypatch.setattr("paddlenlp_asp.scripting.language_model.lm_head_of", lambda _: None)
        run_example("run_finetune", **flags | {"output_dir": tmp_path / "all"})
    assert 0 < rows[0] < 0.7 * rows[1]
    assert history(tmp_path / "out", "loss") == pytest.approx(history(tmp_path / "all", "loss"), abs=1e-4)


def test_a_teacher_that_fails_to_write_teaches_on_the_answers(tmp_path, monkeypatch):
    flags = prepared(tmp_path) | CHEAP
    monkeypatch.setattr("paddlenlp_asp.tasks.own_text.OwnText.samples", lambda *_: [])
    run_example("run_finetune", **flags)
    run_example("run_finetune", **flags | {"asp_distill": True, "output_dir": tmp_path / "data_only"})
    assert history(tmp_path / "out", "loss") == history(tmp_path / "data_only", "loss") != []
