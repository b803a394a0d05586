"""The remedies that `compress` tries."""

import copy
import json

import pytest

from paddlenlp_asp import compress, prune_model, verify
from paddlenlp_asp.pruning.methods.reconstruct import Reconstruct
from tests.workflows.compress.support import quarters_of
from tests.workflows.support import (
    build,
    classifier,
    run,
    save,
    sentences,
    succeed,
)


def sparse_but_for_one(model):
    prune_model(model, exclude=["*linear2*"])
    del model.config.asp
    weight = model.bert.encoder.layers[0].linear2.weight
    weight.set_value(10 * weight)


@pytest.mark.slow
@pytest.mark.parametrize("choosing_is_easy", [False, True])
def test_the_one_harmful_layer_is_left_dense(tmp_path, capsys, choosing_is_easy):
    source, text = classifier(tmp_path / "dense", sparse_but_for_one), sentences(1200)
    if choosing_is_easy:
        # To the model these are all one text, so only the report's part shows the harm.
        easy = quarters_of([f"a sparse model unknown{at}" for at in range(1200)], source, 0, 1)
        text = quarters_of(text, source, 1, 4) + easy
    options = {"num_samples": 16, "max_steps": 1, "max_loss": 0.01, "format": "hf"}
    result = compress(source, text_file=text, output_dir=tmp_path / "out", **options)
    assert ("fails on the text for the report" in capsys.readouterr().err) == choosing_is_easy
    assert result.ok and result.dense_layers == ["bert.encoder.layers.0.linear2.weight"]
    shares = [attempt["sparse_share"] for attempt in result.attempts]
    # A loss that is far over the budget goes to dense layers at once.
    assert shares == ([1, 1, 0.75] if choosing_is_easy else [1, 0.75]) and result.sparse_share == 0.75
    assert verify(tmp_path / "out").checked == 5


def test_a_model_that_is_within_the_budget_as_pruned_is_not_trained(finished):
    assert [(attempt["sparse_share"], attempt["steps"]) for attempt in finished[0].attempts] == [(1, 0)]


@pytest.mark.slow
def test_only_the_block_with_a_new_dense_layer_is_calibrated_again(tmp_path, monkeypatch):
    calibrated = []

    def noting(method, block, groups, inputs):
        calibrated.append(groups[0][0].name.split(".")[3])
        return prune_block(method, block, groups, inputs)

    def with_a_harmless_block(model):
        layers = model.bert.encoder.layers
        layers.append(copy.deepcopy(layers[0]))
        model.bert.encoder.num_layers = model.config.num_hidden_layers = 2
        for layer in (layers[1].self_attn.out_proj, layers[1].linear2):
            layer.weight.set_value(0.01 * layer.weight)
        prune_model(model, exclude=["*linear2*"])
        del model.config.asp
        layers[0].linear2.weight.set_value(10 * layers[0].linear2.weight)

    prune_block = Reconstruct.prune_block
    monkeypatch.setattr(Reconstruct, "prune_block", noting)
    source = classifier(tmp_path / "dense", with_a_harmless_block)
    options = {"num_samples": 16, "max_steps": 1, "max_loss": 0.01, "format": "hf"}
    result = compress(source, text_file=sentences(1200), output_dir=tmp_path / "out", **options)
    assert result.ok and result.dense_layers == ["bert.encoder.layers.0.linear2.weight"]
    assert calibrated == ["0", "1"] and verify(tmp_path / "out").checked == 11


@pytest.mark.slow
@pytest.mark.parametrize(
    ("losses", "plan"),
    [
        ([1.5, 0.9], ["sparse 0", "sparse 2"]),
        ([1.8, 1.2, 0.9], ["sparse 0", "sparse 2", "sparse 5"]),
        ([1.9, 1.7, 0.9], ["sparse 0", "sparse 2", "denser 2"]),
        ([1.5, 1.5, 0.9], ["sparse 0", "sparse 2", "denser 0"]),
        ([3.0, 0.9], ["sparse 0", "denser 2"]),
    ],
)
def test_the_losses_so_far_choose_the_next_attempt(dense, tmp_path, monkeypatch, losses, plan):
    """Each loss is a multiple of the budget. The plan says if all layers are sparse, and gives the steps."""
    left = iter(losses)
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.search._FIRST_STEPS", 2)
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.shipping.excess", lambda *_: next(left))
    options = {"num_samples": 16, "max_steps": 3, "max_loss": 0.9, "format": "hf"}
    result = compress(dense, text_file=sentences(200), output_dir=tmp_path, **options)
    kinds = ["sparse" if attempt["sparse_share"] == 1 else "denser" for attempt in result.attempts]
    assert [f"{kind} {one['steps']}" for kind, one in zip(kinds, result.attempts, strict=True)] == plan
    assert result.ok and verify(tmp_path).ok


def with_an_outlier(model):
    layer = model.bert.encoder.layers[0]
    bias, weight = layer.linear1.bias.numpy(), layer.linear2.weight.numpy()
    bias[0], weight[0] = 1e4, 0
    layer.linear1.bias.set_value(bias)
    layer.linear2.weight.set_value(weight)
    prune_model(model)


@pytest.mark.slow
def test_a_pruned_model_with_an_outlier_ships_all_in_int8(tmp_path, capsys):
    source = classifier(tmp_path / "sparse", with_an_outlier)
    result = compress(source, text_file=sentences(400), max_loss=0.03, output_dir=tmp_path / "out")
    assert result.ok and result.float_layers == [] and result.attempts[0]["steps"] == 0
    assert "dense INT8 is as fast" not in capsys.readouterr().err


def test_a_language_model_has_no_budget_until_it_is_given_one(tmp_path, capsys):
    llama = save(
        build("LlamaForCausalLM", vocab_size=320, num_hidden_layers=1),
        tmp_path / "dense",
        False,
        tokenizer=True,
    )
    words = ["compress", llama, "--text_file", tmp_path / "corpus.txt", "--num_samples", 4, "--max_steps", 2]
    words += ["--output_dir", out := tmp_path / "out"]
    failed = run(capsys, *words, "--max_loss", 1e-4)
    assert failed.status == 1 and "Nothing is ready to ship" in failed.out and "min left" in failed.err
    assert sorted(path.name for path in out.iterdir()) == ["report.html", "report.json", "work"]
    assert verify(out / json.loads((out / "report.json").read_text())["best_attempt"]).ok
    again = succeed(capsys, *words, "--json")
    report = again.json()
    assert "Pruning" not in again.err and (report["metric"], report["max_loss"]) == ("perplexity", None)
    assert report["loss"] == pytest.approx(report["compressed"] / report["dense"] - 1) and verify(out).ok
