"""UIE, `PromptTrainer`, `CompressionArguments` and `Taskflow`, on PaddleNLP's own classes."""

import socket

import numpy as np
import paddle
import pytest
from paddlenlp import Taskflow
from paddlenlp.datasets import MapDataset
from paddlenlp.prompt import (
    AutoTemplate,
    ManualVerbalizer,
    PromptModelForSequenceClassification,
    PromptTrainer,
    PromptTuningArguments,
    SoftVerbalizer,
)
from paddlenlp.trainer import CompressionArguments, PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.transformers import (
    UIE,
    ErnieConfig,
    ErnieForMaskedLM,
    ErnieForSequenceClassification,
    ErnieTokenizer,
)
from paddlenlp.utils.ie_utils import compute_metrics, uie_loss_func

from paddlenlp_asp import ASPCallback, ASPCompressionArguments, ASPTrainer, verify
from tests.support import SIZES, as_flags, fresh_names, is_2_4, linears, weights

WORDS = list("abcdefghijklmnopqrstuvwx")
FLAGS = {"device": "cpu", "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "max_steps": 2}
SPANS = ["start_positions", "end_positions"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """`Taskflow` reports its use to Baidu, and downloads any file that its folder lacks."""
    calls = []

    def refuse(*args, **_):
        calls.append(args)
        raise OSError("This test is offline.")

    monkeypatch.setattr("paddlenlp.taskflow.utils.DOWNLOAD_CHECK", True)
    monkeypatch.setattr("paddlenlp.taskflow.task.download_file", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not calls


@pytest.fixture
def tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    return ErnieTokenizer.from_pretrained(str(tmp_path))


def ernie(kind):
    """Its norms and biases are off their initial values, so it counts as trained."""
    fresh_names(0)
    sizes = SIZES | {"max_position_embeddings": 32, "initializer_range": 0.2}
    model = kind(ErnieConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
    for vector in (one for one in model.parameters() if one.ndim == 1):
        vector.set_value(vector + 0.1 * paddle.randn(vector.shape))
    return model


def texts(count=24):
    return [" ".join(row) for row in np.random.default_rng(0).choice(WORDS[1:], (count, 5))]


def assert_calibrated(trainer):
    assert trainer.asp_run.sparse.settings.method == "reconstruct"
    pruned = {name: w for name, w in linears(weights(trainer.model)).items() if "encoder.layers" in name}
    assert len(pruned) == 12 and all(map(is_2_4, pruned.values()))


def spans(tokenizer):
    """The span to find is the word `a`, which no other place of a text has."""
    rows = []
    for at, text in enumerate(texts()):
        words = text.split()
        words[at % 5] = "a"
        row = dict(tokenizer("x", " ".join(words), return_position_ids=True, return_attention_mask=True))
        rows.append(row | dict.fromkeys(SPANS, np.eye(9, dtype="float32")[3 + at % 5]))
    return rows


def test_a_uie_script_with_swapped_imports_scores_its_spans_and_loads_in_taskflow(tmp_path, tokenizer):
    flags = FLAGS | {"output_dir": tmp_path / "uie", "max_steps": 40, "learning_rate": 0.02}
    words = as_flags(
        flags | {"asp": True, "asp_recipe": "retrain", "asp_retrain_length": 1, "strategy": "qat"}
    )
    (args,) = PdArgumentParser(ASPCompressionArguments).parse_args_into_dataclasses(words)
    args.label_names = SPANS
    rows = spans(tokenizer)
    trainer = ASPTrainer(
        model=ernie(UIE),
        criterion=uie_loss_func,
        args=args,
        train_dataset=rows,
        eval_dataset=rows,
        tokenizer=tokenizer,
        compute_metrics=compute_metrics,
    )
    trainer.train()
    trainer.save_model()
    assert_calibrated(trainer)
    assert trainer.evaluate()["eval_f1"] == trainer.predict(rows).metrics["test_f1"] == 1
    assert trainer.compute_metrics is compute_metrics

    extract = Taskflow("information_extraction", schema=["x"], task_path=args.output_dir, max_seq_len=9)
    extract.set_argument({"max_seq_len": 32})
    ((span,),) = extract("b c a d e")[0].values()
    assert (span["text"], span["start"]) == ("a", 4)
    assert verify(args.output_dir).ok


def test_the_stock_trainer_gives_the_metrics_one_column_of_two(tmp_path, tokenizer):
    args = TrainingArguments(str(tmp_path), label_names=SPANS, **FLAGS)
    trainer = Trainer(ernie(UIE), uie_loss_func, args, compute_metrics=compute_metrics)
    with pytest.raises(ValueError, match="unpack"):
        trainer.evaluate(spans(tokenizer))


def test_the_compression_arguments_keep_their_defaults_and_gain_the_checks(tmp_path):
    ours = ASPCompressionArguments(str(tmp_path), **FLAGS)
    stock = CompressionArguments(str(tmp_path), **FLAGS)
    for name in ("warmup_ratio", "logging_steps", "save_steps", "strategy", "do_compress"):
        assert getattr(ours, name) == getattr(stock, name)
    with pytest.raises(ValueError, match="recipe"):
        ASPCompressionArguments(str(tmp_path), asp_recipe="none", **FLAGS)


def test_a_classifier_under_stock_compression_arguments_loads_in_taskflow(tmp_path, tokenizer):
    model = ernie(ErnieForSequenceClassification)
    rows = [{**tokenizer(text), "labels": at % 2} for at, text in enumerate(texts())]
    args = CompressionArguments(str(tmp_path / "out"), **FLAGS)
    trainer = Trainer(model, args=args, train_dataset=rows, tokenizer=tokenizer, callbacks=[ASPCallback])
    trainer.train()
    trainer.save_model()
    assert_calibrated(trainer)

    model.eval()
    chances = paddle.nn.functional.softmax(model(**tokenizer(texts(1), return_tensors="pd")))
    (answer,) = Taskflow("text_classification", task_path=args.output_dir)(texts(1))
    assert answer["predictions"][0]["score"] == pytest.approx(float(chances.max()), abs=1e-4)


def prompt_trainer(folder, tokenizer, prompt, is_manual=False, recipe="fixed", **flags):
    plm = ernie(ErnieForMaskedLM)
    template = AutoTemplate.create_from(prompt + "{'text': 'text_a'}{'mask'}", tokenizer, 16, plm)
    args = PromptTuningArguments(str(folder), max_seq_length=16, save_plm=True, **FLAGS | flags)
    words = {"no": "b", "yes": "c"}
    verbalizer = ManualVerbalizer(words, tokenizer) if is_manual else SoftVerbalizer(words, tokenizer, plm)
    rows = [{"text_a": text[: 3 + at % 7], "labels": at % 2} for at, text in enumerate(texts())]
    return PromptTrainer(
        PromptModelForSequenceClassification(plm, template, verbalizer, args.freeze_plm),
        tokenizer,
        criterion=paddle.nn.CrossEntropyLoss(),
        args=args,
        train_dataset=MapDataset(rows),
        compute_metrics=lambda _: {},
        callbacks=[ASPCallback(recipe=recipe)],
    )


@pytest.mark.parametrize(("recipe", "prompt"), [("fixed", "{'hard': 'a'}"), ("retrain", "{'soft': 'a'}")])
def test_the_prompt_trainers_result_exports_and_loads_in_taskflow(tmp_path, tokenizer, recipe, prompt):
    trainer = prompt_trainer(tmp_path / "out", tokenizer, prompt, recipe=recipe)
    trainer.train()
    trainer.save_model()
    assert_calibrated(trainer)
    logits = trainer.predict(MapDataset([{"text_a": "d e f", "labels": 0}])).predictions

    trainer.export_model(str(tmp_path / "export"))
    exported = [weight.numpy() for weight in paddle.jit.load(str(tmp_path / "export/model")).parameters()]
    assert sum(is_2_4(weight) for weight in exported if weight.ndim == 2 and len(weight) % 4 == 0) == 12
    assert verify(tmp_path / "out/plm").ok
    classify = Taskflow("text_classification", mode="prompt", task_path=str(tmp_path / "out"), max_length=16)
    (answer,) = classify(["d e f"])
    chance = np.exp(logits).max() / np.exp(logits).sum()
    assert answer["predictions"][0]["score"] == pytest.approx(chance, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("{'hard': 'a'}", {"is_manual": True, "recipe": "retrain"}),
        ("{'soft': 'a b'}", {"freeze_plm": True}),
        ("{'soft': 'a b'}", {"use_rdrop": True, "recipe": "retrain"}),
    ],
)
def test_each_kind_of_prompt_calibrates(tmp_path, tokenizer, prompt, settings, log):
    trainer = prompt_trainer(tmp_path / "out", tokenizer, prompt, **settings)
    trainer.train()
    assert_calibrated(trainer)
    assert len(trainer.asp_run.sparse.report.pruned) == 12
    assert "by magnitude" not in log.text and "Cannot measure" not in log.text


def test_the_prompt_trainer_resumes(tmp_path, tokenizer):
    flags = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = prompt_trainer(tmp_path / "whole", tokenizer, "{'soft': 'a'}", **flags)
    whole.train()
    resumed = prompt_trainer(tmp_path / "resumed", tokenizer, "{'soft': 'a'}", **flags)
    resumed.train(str(tmp_path / "whole/checkpoint-2"))
    assert_calibrated(whole)
    for name, weight in linears(weights(whole.model)).items():
        np.testing.assert_allclose(weights(resumed.model)[name], weight, rtol=1e-6, err_msg=name)
