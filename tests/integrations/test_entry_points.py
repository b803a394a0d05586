"""Every way to turn sparsity on gives the same run, and works with users' own Trainer classes."""

import pytest
from paddlenlp.trainer import Trainer, TrainerCallback

from paddlenlp_asp import ASPCallback, ASPError, ASPTrainer, ASPTrainingArguments
from tests.parallel import job
from tests.parallel.checks import OVERLAP, assert_equals_one_process, one_process, stage1
from tests.ranks import on_ranks
from tests.support import assert_same, assert_trained_sparse, linears, llama, trainer_for, weights

ASP = (ASPTrainer, ASPTrainingArguments)
STOCK = (Trainer, ASPTrainingArguments)
SAVING = {"save_strategy": "steps", "save_steps": 2}


def added(trainer, callback):
    trainer.add_callback(callback)
    return trainer


ENTRY_POINTS = {
    "flags": lambda *args, **flags: trainer_for(*args, classes=ASP, asp=True, asp_pattern="1:4", **flags),
    "instance": lambda *args, **flags: trainer_for(*args, [ASPCallback(pattern="1:4")], **flags),
    "class": lambda *args, **flags: trainer_for(*args, [ASPCallback], STOCK, asp_pattern="1:4", **flags),
    "both": lambda *args, **flags: trainer_for(*args, [ASPCallback(pattern="1:4")], ASP, asp=True, **flags),
    "added instance": lambda *args, **flags: added(trainer_for(*args, **flags), ASPCallback(pattern="1:4")),
    "added class": lambda *args, **flags: added(
        trainer_for(*args, classes=STOCK, asp_pattern="1:4", **flags), ASPCallback
    ),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    trainer = ENTRY_POINTS["flags"](llama(), tmp_path_factory.mktemp("reference"), max_steps=4)
    trainer.train()
    assert all((weight != 0).mean() == 0.25 for weight in linears(weights(trainer.model)).values())
    return weights(trainer.model)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_run_its_resume_and_a_finished_run_give_the_same_model(entry, reference, tmp_path):
    # With three steps in an epoch, this run ends in the middle of one.
    for seed, checkpoint in (0, None), (1, str(tmp_path / "checkpoint-2")), (2, True):
        trainer = ENTRY_POINTS[entry](llama(seed), tmp_path, max_steps=4, **SAVING)
        trainer.train(checkpoint)
        assert trainer.state.global_step == 4
        assert_same(weights(trainer.model), reference)


@pytest.mark.parametrize("entry", ["callback", "added"])
@pytest.mark.parametrize("flags", [stage1("enable_stage1_overlap"), OVERLAP], ids=["stage1", "split_param"])
@pytest.mark.slow
@pytest.mark.exhaustive(cases="stage1-added|split_param-callback")
def test_sharding_keeps_its_weight_decay_and_resumes(flags, entry, tmp_path):
    first = on_ranks(2, job.train, tmp_path, entry, **flags | SAVING)
    resumed = on_ranks(2, job.train, tmp_path, entry, resume=tmp_path / "checkpoint-2", **flags)
    assert_equals_one_process(first, one_process(), flags)
    assert_equals_one_process(resumed, one_process(), flags, resumed_at=2)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_no_method_is_replaced_on_an_instance(entry, tmp_path):
    trainer = ENTRY_POINTS[entry](llama(), tmp_path, max_steps=2, **SAVING)
    trainer.train()
    for instance, stock in (trainer, Trainer), (trainer.callback_handler, type(trainer.callback_handler)):
        assert not [name for name in vars(instance) if callable(getattr(stock, name, None))]
    assert type(trainer_for(llama(), tmp_path)) is Trainer


def subclass_of(base):
    class Mine(base):
        def train(self, **options):
            return super().train(**options)

        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs)[0]

    return Mine


@pytest.mark.parametrize("base", [Trainer, ASPTrainer])
def test_a_subclass_with_its_own_signatures_distils_and_resumes(base, tmp_path):
    def run(cls, folder, **options):
        trainer = trainer_for(llama(), folder, [ASPCallback(distill=True)], (cls, ASP[1]), **SAVING)
        trainer.train(**options)
        assert isinstance(trainer, cls)
        return weights(trainer.model)

    expected = run(base, tmp_path)
    assert_trained_sparse(expected, weights(llama()))
    assert_same(run(subclass_of(base), tmp_path / "new"), expected)
    assert_same(run(subclass_of(base), tmp_path, resume_from_checkpoint=tmp_path / "checkpoint-2"), expected)


def test_a_callback_that_joins_a_running_trainer_is_rejected(tmp_path):
    class AddsItLate(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                trainer.add_callback(ASPCallback)

    trainer = trainer_for(llama(), tmp_path, [AddsItLate])
    with pytest.raises(ASPError, match="after training had begun"):
        trainer.train()


def test_a_callback_put_straight_on_the_handler_trains_but_cannot_resume(tmp_path):
    def trainer():
        built = trainer_for(llama(), tmp_path, **SAVING)
        built.callback_handler.callbacks.append(ASPCallback())
        return built

    (first := trainer()).train()
    assert_trained_sparse(weights(first.model), weights(llama()))
    with pytest.raises(ASPError, match="too late to check its checkpoint"):
        trainer().train(str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_false_resumes_nothing(entry, tmp_path):
    (trainer := ENTRY_POINTS[entry](llama(), tmp_path)).train(resume_from_checkpoint=False)
    assert trainer.state.global_step == 6


def test_a_method_that_was_wrapped_on_the_instance_runs_inside_the_mixin(tmp_path):
    trainer, seen = trainer_for(llama(), tmp_path, max_steps=1), []
    log = trainer.log
    trainer.log = lambda logs, **options: (seen.append(logs), log(logs, **options))
    trainer.add_callback(ASPCallback)
    trainer.train()
    assert seen[-1]["asp_density"] == 0.5


def test_a_subclass_that_resumes_by_itself_is_told_where_to_ask(tmp_path):
    class Mine(ASPTrainer):
        def train(self):
            return super().train(resume_from_checkpoint=True)

    with pytest.raises(ASPError, match=r"pass that to trainer\.train"):
        trainer_for(llama(), tmp_path, [ASPCallback], (Mine, ASP[1])).train()
