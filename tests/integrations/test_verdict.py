"""The verdict at the end of a Trainer's run."""

import json

import numpy as np
import paddle
import pytest
from paddlenlp.data import (
    DataCollatorForLanguageModeling,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
)
from seqeval.metrics import f1_score

from paddlenlp_asp import ASPCallback, compare, load_pretrained, prune_model
from tests.support import Tokens, bert, llama, trainer_for
from tests.tasks.test_scores import TAGS
from tests.workflows.support import build, chat_model, save, sentences


class Agreeing(Tokens):
    """Its labels are the answers of `model`, with which a test makes that model always right."""

    def __init__(self, model):
        super().__init__(200, classify=True)
        model.eval()
        logits = model(paddle.to_tensor(self.ids[:, :-1])).numpy()
        model.classifier.bias.set_value(model.classifier.bias.numpy() - np.median(logits, 0))
        self.labels = (logits - np.median(logits, 0)).argmax(1)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"labels": int(self.labels[index])}


def run(model, folder, data=None, resume=None, flags=None, **settings):
    callback = ASPCallback(**{"method": "magnitude", "start_step": 1, "pattern": "1:4"} | settings)
    trainer = trainer_for(model, folder, [callback], **{"max_steps": 3, "learning_rate": 0} | (flags or {}))
    trainer.eval_dataset = data
    trainer.train(resume)
    return json.loads((folder / "asp_results.json").read_text())


def test_a_model_that_is_clearly_worse_gets_the_last_line(tmp_path, log):
    data = Agreeing(model := bert())
    results = run(model, tmp_path, data)
    model.eval()
    accuracy = (model(paddle.to_tensor(data.ids[:, :-1])).numpy().argmax(1) == data.labels).mean()
    assert (results["metric"], results["dense"], results["pruned"]) == ("accuracy", 1, accuracy)
    first, *_, last = log.messages[-1].splitlines()
    assert first.startswith("Sparsity check passed") and log.records[-1].levelname == "WARNING"
    assert last.startswith("This model is clearly worse than the dense one") and "Next, " in last


def test_a_resumed_run_has_the_same_verdict_or_none(tmp_path):
    flags, checkpoint = {"save_strategy": "steps", "save_steps": 2}, str(tmp_path / "checkpoint-2")
    data = Agreeing(model := bert())
    assert run(model, tmp_path, data, flags=flags) == run(bert(), tmp_path, data, checkpoint)
    assert "other samples" in run(bert(), tmp_path, Tokens(9, True), checkpoint)["verdict"]


def test_without_eval_data_it_says_what_it_has_scored(tmp_path):
    verdict = run(llama(), tmp_path, pattern="3:4")["verdict"]
    assert verdict.startswith("On training data") and "without a tokenizer" in verdict


def test_a_new_model_is_not_compared_with_its_random_weights(tmp_path):
    assert run(llama(), tmp_path, Tokens(), start_step=0)["verdict"].startswith("No verdict")


def test_a_run_without_labels_is_compared_with_its_teacher(tmp_path):
    model = bert()
    data = [{"input_ids": row} for row in Agreeing(model).ids[:, :-1]]
    results = run(model, tmp_path, data, start_step=0, distill=True, distill_weight=1)
    assert results["metric"] == "estimated_score" and results["changed"] > 0.1 and results["clearly_worse"]


def test_a_language_model_gets_the_general_test_of_compare(tmp_path):
    dense = chat_model(tmp_path / "dense", pruned=False)
    model = load_pretrained(dense)[0]
    data = Tokens()
    ids = paddle.to_tensor(data.ids)
    # The last label has no input.
    wanted = np.exp(float(model(ids[:, :-2], labels=ids[:, 1:-1])[0]))
    trainer = trainer_for(model, tmp_path / "out", [ASPCallback(method="magnitude")])
    trainer.train()
    trainer.save_model()
    results = json.loads((tmp_path / "out/asp_results.json").read_text())
    assert results["dense"] == pytest.approx(wanted, rel=1e-4)
    other = compare(dense, tmp_path / "out", text_file=["a sparse model"])
    assert results["continuations"] == other.continuations
    for name in ("dense", "pruned"):
        general = other.scores["general_perplexity"][name]
        assert results["scores"]["general_perplexity"][name] == pytest.approx(general, rel=1e-4)


def test_a_tagger_is_scored_by_its_entities_without_the_padding(tmp_path):
    folder = save(
        build("BertForTokenClassification", id2label=dict(enumerate(TAGS))), tmp_path, False, tokenizer=True
    )
    (model, tokenizer), random = load_pretrained(folder), np.random.default_rng(0)
    rows = [random.integers(1, 16, random.integers(4, 12)).tolist() for _ in range(30)]

    def tags():
        model.eval()
        return [model(paddle.to_tensor([row]))[0].argmax(-1).tolist()[1:] for row in rows]

    dense = tags()
    data = [{"input_ids": row, "labels": [-100, *own]} for row, own in zip(rows, dense, strict=True)]
    trainer = trainer_for(model, tmp_path / "out", [ASPCallback(method="magnitude")], learning_rate=0)
    trainer.train_dataset = trainer.eval_dataset = data
    trainer.data_collator = DataCollatorForTokenClassification(tokenizer, "max_length", 14)
    trainer.train()
    results = json.loads((tmp_path / "out/asp_results.json").read_text())
    wanted = f1_score(*([[TAGS[at] for at in row] for row in side] for side in (dense, tags())))
    assert (results["metric"], results["dense"], results["pruned"]) == ("entity_f1", 1, pytest.approx(wanted))


def test_a_model_that_came_pruned_is_compared_with_its_teacher(tmp_path):
    data = Agreeing(model := bert())
    dense = save(model, tmp_path / "dense", pruned=False)
    prune_model(model, pattern="1:4")
    results = run(model, tmp_path / "out", {"first": data}, start_step=0, teacher=dense)
    assert (results["metric"], results["dense"], results["clearly_worse"]) == ("accuracy", 1, True)


@pytest.mark.parametrize("kind", ["MaskedLM", "QuestionAnswering"])
def test_other_tasks_have_their_own_scores(kind, tmp_path):
    model, tokenizer = load_pretrained(save(build(f"BertFor{kind}"), tmp_path, pruned=False, tokenizer=True))
    data = [dict(tokenizer("two weights", text)) for text in sentences(40)]
    trainer = trainer_for(model, tmp_path / "out", [ASPCallback(method="magnitude")], max_steps=1)
    trainer.data_collator = DataCollatorForLanguageModeling(tokenizer)
    if kind == "QuestionAnswering":
        data = [row | {"start_positions": 5, "end_positions": 6} for row in data]
        trainer.data_collator = DataCollatorWithPadding(tokenizer)
    trainer.train_dataset = trainer.eval_dataset = data
    trainer.train()
    results = json.loads((tmp_path / "out/asp_results.json").read_text())
    assert results["metric"] == {"MaskedLM": "accuracy", "QuestionAnswering": "f1"}[kind]
