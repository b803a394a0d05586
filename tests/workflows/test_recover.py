import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import paddlenlp_asp
from paddlenlp_asp import ASPTrainer, load_pretrained, prune_model
from paddlenlp_asp.runtime.layers import blocks_of
from paddlenlp_asp.storage.weights import open_weights
from paddlenlp_asp.tasks.batches import in_batches
from tests.ranks import ENVIRONMENT, free_ports
from tests.support import assert_same, fresh_names, linears, weights
from tests.workflows.support import WORDS, assert_rejected, build, run, samples_of, save


def twins(folder, name="BertModel", dtype="float32", **config):
    """Returns the words of a command that recovers a tiny model on random sentences."""
    config |= {"vocab_size": 320} if "Bert" not in name else {}
    save(build(name, **config).to(dtype=dtype), folder / "dense", pruned=False, tokenizer=True)
    save(build(name, **config).to(dtype=dtype), folder / "pruned", tokenizer=True)
    random = np.random.default_rng(0)
    lines = (" ".join(random.choice(WORDS[5:], random.integers(2, 9))) for _ in range(200))
    (folder / "text.txt").write_text("\n".join(lines))
    inputs = [folder / "pruned", "--teacher", folder / "dense", "--train_file", folder / "text.txt"]
    return ["recover", *inputs, "--batch_tokens", 128, "--output_dir", folder / "out"]


def recover(capsys, *words):
    fresh_names(0)
    return run(capsys, *words)


def saved(folder):
    return weights(load_pretrained(folder)[0])


def distance(capsys, folder, name):
    text = ["--text_file", folder / "text.txt", "--json"]
    result = run(capsys, "compare", folder / "dense", folder / name, *text).json()
    return result.get("kl", result.get("squared_error"))


def assert_only_kept_weights_changed(folder):
    before, after = saved(folder / "pruned"), saved(folder / "out")
    assert {name for name in before if (before[name] != after[name]).any()} == linears(before).keys()
    assert_same(*({name: w != 0 for name, w in state.items()} for state in (before, after)))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("LlamaForCausalLM", {}),
        ("BertModel", {}),
        ("BertModel", {"initializer_range": 0.02}),
        ("BertForSequenceClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForTokenClassification", {}),
        ("BertForQuestionAnswering", {}),
        ("BertForMaskedLM", {}),
        ("Qwen2ForSequenceClassification", {"pad_token_id": None, "num_key_value_heads": 2}),
    ],
)
def test_any_head_comes_nearer_to_its_teacher(name, config, tmp_path, capsys, log):
    result = recover(capsys, *twins(tmp_path, name, **config), "--max_steps", 30)
    assert result.status == 0 and "After:" in result.out and "30/30" in result.err
    assert "distance from the teacher" in result.err and "not its original" not in log.text
    assert "Asynchronous saving" not in log.text
    assert distance(capsys, tmp_path, "out") < 0.95 * distance(capsys, tmp_path, "pruned")
    assert_only_kept_weights_changed(tmp_path)
    configs = (load_pretrained(tmp_path / name)[0].config.to_dict() for name in ("pruned", "out"))
    assert next(configs) == next(configs)


def test_a_classifier_is_trained_and_checked_by_its_blocks_whatever_its_head(tmp_path, capsys):
    """The head's error is noisy, so it must neither steer the training nor choose the step."""
    runs = []
    for scale in (1, 0.25):
        words = twins(folder := tmp_path / str(scale), "BertForSequenceClassification")
        for name in ("dense", "pruned"):
            model = load_pretrained(folder / name)[0]
            model.classifier.weight.set_value(scale * model.classifier.weight)
            model.save_pretrained(str(folder / name), safe_serialization=True)
        assert "After:" in recover(capsys, *words, "--max_steps", 20).out
        assert_only_kept_weights_changed(folder)
        runs.append((checks_in(folder / "out", "asp_block_error"), linears(saved(folder / "out"))))
    assert runs[0][0] == runs[1][0] and runs[0][0][20] < runs[0][0][0]
    assert_same(*(weights for _, weights in runs))


@pytest.mark.parametrize("name", ["BertForQuestionAnswering", "Qwen2ForSequenceClassification"])
def test_a_block_learns_nothing_from_the_blocks_after_it(name, tmp_path, capsys):
    runs = []
    for scale in (1, -1):
        words = twins(folder := tmp_path / str(scale), name, num_key_value_heads=2)
        model = load_pretrained(folder / "dense")[0]
        for weight in blocks_of(model)[-1].parameters():
            weight.set_value(scale * weight if weight.ndim == 2 else weight)
        model.save_pretrained(str(folder / "dense"), safe_serialization=True)
        # The warm-up's first rate is 0. The one step after it goes against the sign of each gradient.
        recover(capsys, *words, "--max_steps", 2)
        runs.append(linears(saved(folder / "out/checkpoint-2")))
    before = saved(folder / "pruned")
    for key, weight in runs[0].items():
        assert (weight != before[key]).any()
        share_alike = np.mean(np.sign(weight - before[key]) == np.sign(runs[1][key] - before[key]))
        assert (share_alike > 0.99) == (".0." in key)


def test_a_run_that_checked_its_output_resumes_by_its_blocks(tmp_path, capsys, monkeypatch):
    """An earlier release trained a tagger by its output, at another rate."""
    words = [*twins(tmp_path, "BertForTokenClassification"), "--max_steps", 20, "--save_steps", 5]
    with monkeypatch.context() as patch:
        patch.setattr("paddlenlp_asp.workflows.recover.run.Recovery._learns_blocks", lambda _: False)
        interrupt_at_step_five(patch)
        recover(capsys, *words)
    (tmp_path / "other.txt").write_text("a model\n" * 50)
    assert_rejected(recover(capsys, *words, "--train_file", tmp_path / "other.txt"), "other training data")
    assert "After:" in recover(capsys, *words).out
    checks = checks_in(tmp_path / "out", "asp_block_error")
    assert checks[20] < checks[5]
    assert_same(saved(tmp_path / "out"), saved(tmp_path / "out/checkpoint-20"))


def test_a_pruned_weight_outside_the_blocks_trains_too(tmp_path, capsys):
    words, name = twins(tmp_path, "BertForSequenceClassification"), "bert.pooler.dense.weight"
    model = load_pretrained(tmp_path / "dense")[0]
    prune_model(model, include=["*pooler*", "*encoder*"])
    model.save_pretrained(str(tmp_path / "pruned"), safe_serialization=True)
    assert "After:" in recover(capsys, *words, "--max_steps", 20).out
    before, after = (saved(tmp_path / folder)[name] for folder in ("pruned", "out"))
    assert (after != 0).mean() == 0.5 and (before != after).any()


def test_a_worse_model_is_never_returned(tmp_path, capsys, log):
    result = recover(capsys, *twins(tmp_path), "--max_steps", 3, "--learning_rate", 30)
    assert "no better model" in result.out and "lower learning_rate" in result.out
    assert_same(saved(tmp_path / "out"), saved(tmp_path / "pruned"))


def test_a_diverged_run_ends_in_one_line(tmp_path, capsys):
    assert_rejected(recover(capsys, *twins(tmp_path), "--learning_rate", 1e30), "The loss is not finite")


@pytest.mark.parametrize("changed", [["--learning_rate", 0.001], ["--batch_tokens", 512]])
def test_other_settings_do_not_pass_for_the_same_run(changed, tmp_path, capsys):
    words = [*twins(tmp_path), "--max_steps", 8]
    recover(capsys, *words)
    first = saved(tmp_path / "out")
    assert_rejected(recover(capsys, *words, *changed), "another batch_tokens, learning_rate")
    assert "After:" in recover(capsys, *words, *changed, "--overwrite_output_dir").out
    assert all((saved(tmp_path / "out")[name] != first[name]).any() for name in linears(first))


def test_a_teacher_of_the_same_shape_is_told_from_the_original(tmp_path, capsys, log):
    words = [*twins(tmp_path), "--max_steps", 1, "--overwrite_output_dir"]
    save(build("BertModel").to(dtype="float16"), tmp_path / "rounded", pruned=False)
    assert recover(capsys, *words, "--teacher", tmp_path / "rounded").status == 0
    assert "not its original" not in log.text
    other = build("BertModel")
    other.pooler.dense.bias.set_value(other.pooler.dense.bias + 0.01)
    recover(capsys, *words, "--teacher", save(other, tmp_path / "other", pruned=False))
    assert "differ in pooler.dense.bias" in log.text and "not its original" in log.text


def test_a_teacher_with_another_tokenizer_is_rejected(tmp_path, capsys):
    words = twins(tmp_path)
    (tmp_path / "dense/vocab.txt").write_text("\n".join([*WORDS[:5], *reversed(WORDS[5:])]))
    assert_rejected(recover(capsys, *words), "another tokenizer")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["BertModel", "LlamaForCausalLM"])
def test_no_held_out_token_is_one_that_calibration_may_read(name, seed, tmp_path):
    """Whatever the two commands' options, and for rows whatever their order and their file's format."""
    random = np.random.default_rng(seed)
    folder = save(
        build(name, vocab_size=60000), tmp_path / "model", pruned=False, tokenizer=name == "BertModel"
    )
    ids = np.arange(5, random.integers(200, 4000 if name == "BertModel" else 60000))
    if name == "BertModel":
        (folder / "vocab.txt").write_text("\n".join([*WORDS[:5], *(f"w{index}" for index in ids)]))
        lines = [" ".join(f"w{index}" for index in row) for row in np.array_split(ids, len(ids) // 4)]
        (first := tmp_path / "a.csv").write_text("\n".join(["text", *lines]))
        (second := tmp_path / "b.txt").write_text("\n".join(random.permutation(lines)))
    else:
        np.save(first := (second := tmp_path / "corpus_ids.npy"), np.int32(ids))
    calibration = samples_of(first, folder, int(random.integers(8, 17))).split(int(random.integers(1, 9000)))[
        0
    ]
    held_out = samples_of(second, folder, 16).split(tokens=random.integers(1, 9000))[1]
    seen, scored = (
        set(np.concatenate([sample["input_ids"] for sample in part])) for part in (calibration, held_out)
    )
    assert len(scored) > 4 and seen & scored <= {2, 3}


def test_it_does_not_score_itself_on_the_rows_of_prune(tmp_path, capsys, monkeypatch):
    def noting(samples, *args):
        batches.append({tuple(sample["input_ids"]) for sample in samples})
        return in_batches(samples, *args)

    words, batches = twins(tmp_path), []
    monkeypatch.setattr("paddlenlp_asp.workflows.recover.run.in_batches", noting)
    assert recover(capsys, *words, "--max_steps", 1).status == 0
    calibration = samples_of(tmp_path / "text.txt", tmp_path / "dense").split(200)[0]
    assert len(batches[1]) >= 10 and not batches[1] & {tuple(sample["input_ids"]) for sample in calibration}


def test_the_stored_dtype_is_kept(tmp_path, capsys):
    assert "After:" in recover(capsys, *twins(tmp_path, dtype="float16"), "--max_steps", 10).out
    assert {read().dtype.name for read in open_weights(tmp_path / "out").tensors.values()} == {"float16"}
    assert_only_kept_weights_changed(tmp_path)


def interrupt_at_step_five(patch):
    step = ASPTrainer.training_step

    def interrupting(self, *args):
        if self.state.global_step == 5:
            raise KeyboardInterrupt
        return step(self, *args)

    patch.setattr(ASPTrainer, "training_step", interrupting)


def test_an_interrupted_run_resumes_exactly(tmp_path, capsys, monkeypatch):
    words = [*twins(tmp_path), "--max_steps", 10, "--save_steps", 5]
    recover(capsys, *words, "--output_dir", tmp_path / "straight")
    with monkeypatch.context() as patch:
        interrupt_at_step_five(patch)
        assert recover(capsys, *words).status == 130
    assert "checkpoint-5" in recover(capsys, *words).err
    assert_same(saved(tmp_path / "out"), saved(tmp_path / "straight"))
    (tmp_path / "text.txt").write_text("a model\n" * 50)
    assert_rejected(recover(capsys, *words), "other training data")


def test_a_resumed_run_returns_the_distances_of_the_whole_run(tmp_path, monkeypatch):
    def distances(name):
        fresh_names(0)
        options = {"teacher": tmp_path / "dense", "train_file": tmp_path / "text.txt", "batch_tokens": 128}
        options |= {"max_steps": 10, "save_steps": 5}
        return paddlenlp_asp.recover(tmp_path / "pruned", output_dir=name, **options).distances

    twins(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step_five(patch)
        distances(tmp_path / "out")
    straight = distances(tmp_path / "straight")
    assert distances(tmp_path / "out") == straight and straight[-1] < straight[0]


def checks_in(folder, name="asp_pruned_distance"):
    last = max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[name] for entry in history if name in entry}


def test_with_no_setting_it_goes_on_while_it_gains(tmp_path, capsys):
    words = twins(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join((tmp_path / "text.txt").read_text().splitlines()[:80]))
    result = recover(capsys, *words)
    assert re.search(r"up to \d+ steps, and at most about \d+ min", result.err)
    first, second, *later = checks_in(tmp_path / "out").values()
    assert min(later) < second < first
    assert_only_kept_weights_changed(tmp_path)


@pytest.mark.parametrize("length", [[], ["--max_steps", 2000]])
@pytest.mark.parametrize("rate", [1e-7, 30])
def test_a_run_that_does_not_help_ends_within_its_first_steps(rate, length, tmp_path, capsys):
    assert recover(capsys, *twins(tmp_path), "--learning_rate", rate, *length).status == 0
    assert list(checks_in(tmp_path / "out")) == [0, 16, 32, 48, 64, 80]


def test_a_rate_that_harms_is_cut_in_a_run_of_any_length(tmp_path, capsys):
    recover(capsys, *twins(tmp_path), "--learning_rate", 30, "--max_steps", 1000)
    rates = checks_in(tmp_path / "out", "learning_rate")
    # The warm-up ends at step 50, and would raise the rate by a quarter.
    assert rates[50] / rates[40] == pytest.approx(1.25 / 3, rel=0.01)


def test_it_stops_when_it_gains_no_more_and_stays_finished(tmp_path, capsys):
    words = [*twins(tmp_path), "--learning_rate", 2e-5]
    limit = re.search(r"up to (\d+) steps", recover(capsys, *words).err)[1]
    checks, first = checks_in(tmp_path / "out"), saved(tmp_path / "out")
    assert 80 < max(checks) < int(limit) / 2
    assert recover(capsys, *words).status == 0
    assert checks_in(tmp_path / "out") == checks
    assert_same(saved(tmp_path / "out"), first)


def test_a_given_length_keeps_its_schedule_whatever_is_saved(tmp_path, capsys):
    words = [*twins(tmp_path), "--learning_rate", 1e-4, "--max_steps", 40, "--save_steps", 1000]
    recover(capsys, *words)
    assert len(checks_in(tmp_path / "out")) > 2
    history = json.loads((tmp_path / "out/checkpoint-40/trainer_state.json").read_text())["log_history"]
    rates = [entry["learning_rate"] for entry in history if "loss" in entry]
    assert rates == pytest.approx(np.array([30, 20, 10, 0]) / 38e4, rel=1e-2)


def test_the_best_step_is_kept(tmp_path, capsys, monkeypatch):
    def spoiling(self, *args):
        if self.state.global_step == 19:
            for weight in (weight for weight in self.model.parameters() if not weight.stop_gradient):
                weight.set_value(-weight)
        return step(self, *args)

    step = ASPTrainer.training_step
    monkeypatch.setattr(ASPTrainer, "training_step", spoiling)
    assert "After:" in recover(capsys, *twins(tmp_path), "--max_steps", 20).out
    checks = checks_in(tmp_path / "out")
    assert checks[20] > checks[0]
    assert distance(capsys, tmp_path, "out") < 0.9 * distance(capsys, tmp_path, "pruned")


def test_mistakes(tmp_path, capsys):
    words = twins(tmp_path)
    other = save(build("BertForMaskedLM"), tmp_path / "other", pruned=False)
    (tmp_path / "one.txt").write_text("a model")
    for mistaken, message in [
        (["recover", tmp_path / "dense", *words[2:]], "Prune it first"),
        ([*words, "--teacher", other], "is a BertForMaskedLM"),
        ([*words, "--output_dir", other], "holds a model"),
        ([*words, "--output_dir", tmp_path / "pruned"], "Give another output_dir"),
        ([*words, "--train_file", tmp_path / "one.txt"], "one sample"),
        ([*words, "--learning_rate", "0"], "a number above 0"),
    ]:
        assert_rejected(recover(capsys, *mistaken), message)


@pytest.mark.parametrize("options", [[], ["--sharding", "stage2"]])
@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification"])
@pytest.mark.slow
@pytest.mark.exhaustive(cases="BertModel-options0")
def test_under_the_launcher(name, options, tmp_path):
    launch = f"-m paddle.distributed.launch --host 127.0.0.1 --ips 127.0.0.1 --start_port {free_ports(1)[0]}"
    script = os.path.join(os.path.dirname(sys.executable), "paddlenlp-asp")
    command = [sys.executable, *launch.split(), "--nproc_per_node", "2", script]
    command += [*map(str, twins(tmp_path, name)), "--max_steps", "20"]
    environment = os.environ | ENVIRONMENT | {"PADDLE_DISTRI_BACKEND": "gloo"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, *options], cwd=tmp_path, env=environment, **output) as launcher:
        try:
            printed = launcher.communicate(timeout=240)[0]
        finally:
            launcher.send_signal(signal.SIGTERM)
    assert "After:" in printed, printed[-3000:]
    assert_only_kept_weights_changed(tmp_path)


def test_the_gradient_passes_rightly_through_frozen_norms(tmp_path, capsys):
    words = twins(tmp_path)
    for name in ("dense", "pruned"):
        model = load_pretrained(tmp_path / name)[0]
        for key, weight in model.named_parameters():
            if "norm" in key and key.endswith("weight"):
                weight.set_value(-weight)
        model.save_pretrained(str(tmp_path / name), safe_serialization=True)
    assert "After:" in recover(capsys, *words, "--max_steps", 30).out
    assert distance(capsys, tmp_path, "out") < 0.9 * distance(capsys, tmp_path, "pruned")
