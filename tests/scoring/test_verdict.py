"""The estimate without labels, and the verdict, on answers whose true loss is known."""

import json

import numpy as np
import pytest
from scipy.special import softmax

from paddlenlp_asp import prune, recover
from paddlenlp_asp.scoring.verdict import Results, Verdict
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.metrics import EncodedExample
from paddlenlp_asp.workflows.compress.budget import decide
from tests.workflows.support import build, chat_model, classifier, sentences


def verdict_of(dense, own, labels=None):
    """`dense` and `own` are a classifier's logits, or the scores of a regression."""
    task = task_of(build("BertForSequenceClassification", num_labels=dense.shape[1]))
    examples = [
        EncodedExample((str(at),), [], None if labels is None else labels[at]) for at in range(len(dense))
    ]
    dense, own = (list(softmax(one, 1) if one.shape[1] > 1 else one) for one in (dense, own))
    results = (Results(task.metrics(examples, dense, answers)) for answers in (dense, own))
    return Verdict.between(task, *results, "examples", "dense")


def is_ok(dense, own, budget, labels=None):
    return decide(verdict_of(dense, own, labels), budget, verdict_of(dense, dense, labels))[0]


def noisy_classifier(seed, distance, noise, size=4000):
    """Two Gaussian classes, `distance` from the boundary. Return the labels and both models' logits."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=size)
    dense = distance * (2 * labels - 1) + random.normal(size=size)
    own = dense + noise * random.normal(size=size)
    return labels, *(np.stack([0 * margins, margins], 1) for margins in (dense, own))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("distance", "noise"), [(0.8, 0.5), (1.2, 0.6), (1.2, 1.5), (2.3, 0.8)])
def test_the_estimate_is_near_the_true_loss_however_sure_the_probabilities_are(seed, distance, noise):
    labels, dense, own = noisy_classifier(seed, distance, noise)
    true, claimed = verdict_of(dense, own, labels).scores[0], verdict_of(dense, own)
    estimate = claimed.scores[0]
    assert estimate.loss <= claimed.changed.loss == pytest.approx((dense.argmax(1) != own.argmax(1)).mean())
    assert estimate.loss_interval[1] >= 1.5 * estimate.loss >= 1.5**2 * estimate.loss_interval[0]
    assert not is_ok(dense, own, 0.5 * true.loss_interval[0]) and is_ok(dense, own, 3 * true.loss)
    assert verdict_of(dense / 50, own / 50).scores[0].loss == pytest.approx(estimate.loss)


@pytest.mark.parametrize("noise", [0.2, 0.4])
def test_the_estimate_for_a_regression_is_its_loss_of_correlation(noise):
    labels, error, more = np.random.default_rng(0).normal(size=(3, 3000))
    dense = (labels + 0.5 * error)[:, None]
    own = dense + noise * more[:, None]
    true = verdict_of(dense, own, labels).scores[0]
    assert verdict_of(dense, own).scores[0].loss == pytest.approx(true.loss, rel=0.3)


def test_a_small_estimate_does_not_pass_many_changed_answers():
    _, dense, own = noisy_classifier(0, 0, 0.18)
    verdict = verdict_of(dense, own)
    assert verdict.scores[0].loss < 0.01 < 0.04 < verdict.changed.loss
    assert not is_ok(dense, own, 0.01) and is_ok(dense, own, 0.03)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize(("size", "lost", "passes"), [(100, 40, False), (100, 10, True), (2, 2, True)])
def test_a_rare_class_may_not_clearly_lose_a_fifth(size, lost, passes, has_labels):
    labels = np.repeat([0, 1, 2], [5000, 5000, size])
    dense = np.eye(3)[labels] * np.random.default_rng(0).uniform(0.1, 9, (len(labels), 1))
    own, labels = dense.copy(), labels if has_labels else None
    own[-lost:] = [1, 0, 0]
    verdict = verdict_of(dense, own, labels)
    assert (verdict.scores[-1].metric, verdict.scores[-1].loss) == ("worst_class", pytest.approx(lost / size))
    assert verdict.scores[0].loss < 0.005 and verdict.is_clearly_worse != passes
    assert is_ok(dense, own, 0.01, labels) == passes and is_ok(dense, own, 0.5, labels)


@pytest.mark.parametrize("answers", ["swapped", "random", "the commonest"])
def test_a_dense_model_at_chance_gives_no_verdict(answers):
    labels = np.int64(np.random.default_rng(0).random(500) < 0.1)
    chosen = {"swapped": 1 - labels, "random": labels[::-1], "the commonest": 0 * labels}[answers]
    assert verdict_of(*[np.eye(2)[chosen]] * 2, labels).sentence().startswith("No verdict")
    assert "not clearly worse" in verdict_of(*[np.eye(2)[labels]] * 2, labels).sentence()


def test_prune_and_recover_end_with_it_and_write_it(tmp_path):
    dense, text = classifier(tmp_path / "dense"), sentences(1500)
    first = prune(dense, method="wanda", pattern="1:4", calibration_file=text, output_dir=tmp_path / "pruned")
    second = recover(
        tmp_path / "pruned", teacher=dense, train_file=text, max_steps=1, output_dir=tmp_path / "out"
    )
    for result, folder, command in ((first, "pruned", "recover"), (second, "out", "compare")):
        last = str(result).splitlines()[-1]
        assert last.startswith("This model is clearly worse than the dense") and f"asp {command} " in last
        saved = json.loads((tmp_path / folder / "asp_results.json").read_text())
        assert saved["clearly_worse"] and saved["loss"] == result.loss > 0.02
    blind = prune(dense, method="magnitude", output_dir=tmp_path / "blind")
    assert blind.verdict.startswith("No verdict") and not blind.clearly_worse


def test_a_language_model_is_judged_without_any_text(tmp_path):
    result = prune(
        chat_model(tmp_path / "dense", pruned=False), method="magnitude", output_dir=tmp_path / "out"
    )
    assert result.metric == "general_perplexity" and result.loss != 0
    assert [
        one["dense"] != one["pruned"] and one["prompt"] in str(result) for one in result.continuations
    ] == [True] * 3
