from itertools import count

import numpy as np
import paddle
import pytest
from tqdm import tqdm

from paddlenlp_asp import load_pretrained, prune_model
from paddlenlp_asp.patches.slow_kernels import avoiding_slow_kernels
from paddlenlp_asp.tasks import task_of
from paddlenlp_asp.tasks.own_text import OwnText
from tests.support import assert_same, is_2_4, linears, weights
from tests.workflows.support import TEXT, assert_rejected, build, contents, run, samples_of, save, succeed


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama") / "dense"
    return save(build("LlamaForCausalLM", vocab_size=320), folder, pruned=False, tokenizer=True)


@pytest.fixture
def text(llama):
    return llama.parent / "corpus.txt"


def windows(folder, count):
    ids = load_pretrained(folder)[1](TEXT, add_special_tokens=False)["input_ids"]
    return np.reshape(ids[: 16 * count], (count, 16))


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "reconstruct"])
def test_prune_is_prune_model_on_the_first_windows_and_as_much_own_text(
    method, llama, text, tmp_path, tmp_path_factory, capsys, monkeypatch
):
    before, out = contents(llama), tmp_path / "new" / "out"
    result = run(
        capsys,
        "prune",
        llama,
        "--output-dir",
        out,
        "--method",
        method,
        "--calibration_file",
        text,
        "--num_samples",
        5,
    )
    assert (
        result.status == 0
        and "14 weights pruned" in result.out
        and f"Pruning by {method}: 100%" in result.err
    )
    expected, tokenizer = load_pretrained(llama)
    own = OwnText(expected, task_of(expected, tokenizer), tmp_path_factory.mktemp("own")).samples(5 * 16)
    monkeypatch.setattr("paddlenlp_asp.pruning.methods.reconstruct.varied_copies", lambda batches: [])
    given = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in windows(llama, 5)]
    # The command's kernels round the last bit in another way.
    with avoiding_slow_kernels():
        prune_model(expected, method=method, calibration=given + own)
    model, tokenizer = load_pretrained(out)
    assert_same(weights(model), weights(expected))
    assert tokenizer is not None and contents(llama) == before and list(out.parent.iterdir()) == [out]
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {out.stat().st_mode & 0o666}
    assert run(capsys, "verify", out).status == 0


def test_eval_is_the_mean_loss_of_shifted_tokens(llama, text, capsys):
    ids = paddle.to_tensor(windows(llama, 3))
    loss = float(load_pretrained(llama)[0](ids[:, :-1], labels=ids[:, 1:])[0])
    result = run(capsys, "eval", llama, "--text_file", text, "--num_samples", 3, "--json")
    assert result.json() == pytest.approx(
        {"perplexity": np.exp(loss), "loss": loss, "tokens": 45, "windows": 3}, rel=1e-5
    )
    assert "Evaluating: 100%" in result.err


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("gb18030", "\n")]
)
def test_a_text_reads_alike_however_it_was_saved(encoding, newline, llama, text, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    clean, other = (
        run(capsys, "eval", llama, "--text_file", path, "--json").json() for path in (text, tmp_path)
    )
    assert clean == other and clean["windows"] > 20


def test_a_short_text_gives_what_it_has(llama, tmp_path, capsys, log):
    (path := tmp_path / "short.txt").write_text("A sparse model")
    assert (
        run(capsys, "eval", llama, "--text_file", path, "--num_samples", 9, "--json").json()["windows"] == 1
    )
    assert "only 1 of the 9 windows" in log.text


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("rows.csv", "Text;Label\ntwo models;0\na sparse model keeps;1\n", [2, 9, 7, 11, 3]),
        ("lines.txt", "two models\na sparse model keeps\n", [2, 9, 7, 11, 3]),
    ],
)
def test_bert_calibrates_on_rows_or_text(name, content, first, tmp_path, capsys):
    folder = save(build("BertForSequenceClassification"), tmp_path / "bert", pruned=False, tokenizer=True)
    (path := tmp_path / name).write_text(content)
    assert samples_of(path, folder).take(8)[0]["input_ids"].tolist() == first
    assert (
        "by reconstruct"
        in run(capsys, "prune", folder, "--output_dir", tmp_path / "out", "--calibration_file", path).out
    )
    assert all(map(is_2_4, linears(weights(load_pretrained(tmp_path / "out")[0])).values()))
    assert_rejected(run(capsys, "eval", folder, "--text_file", path), "only a causal language model")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--method", "sparse"], "Did you mean 'sparsegpt'"),
        (["--calibration_file", "missing.txt"], "No such file"),
        (["--calibration_file", "empty.txt"], "has no text"),
        (["--calibration_file", "builtin:pydoc", "--max_seq_length", 99], "from 2 to the model's 16"),
        (["--calibration", "x"], "Did you mean '--calibration_file'"),
        (["--num_samples", 0], "an integer above 0"),
        (["--method", "magnitude", "--pattern", "4:2"], "Unknown pattern"),
        (["--method", "magnitude", "--exclude", "mlp"], "matches no weight"),
        (["--method", "magnitude", "--device", "abacus"], "Cannot use the device"),
    ],
)
def test_a_mistake_prints_one_line_and_leaves_nothing(words, message, llama, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text(" \n")
    assert_rejected(run(capsys, "prune", llama, "--output_dir", "new/out", *words), message)
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_a_latent_checkpoint_is_pruned_as_its_run_would_have(tmp_path, capsys):
    model, record = (
        build("LlamaForCausalLM"),
        {
            "format_version": 1,
            "pattern": "1:4",
            "mask_algo": "mask_1d",
            "include": [],
            "exclude": ["*q_proj*"],
        },
    )
    model.config.asp = record | {"latent": True}
    assert "unfinished sr_ste" in run(capsys, "verify", save(model, tmp_path / "latent", pruned=False)).out
    assert (
        run(
            capsys, "prune", tmp_path / "latent", "--method=magnitude", "--output_dir", tmp_path / "out"
        ).status
        == 0
    )
    prune_model(model, pattern="1:4", exclude="*q_proj*")
    assert_same(weights(loaded := load_pretrained(tmp_path / "out")[0]), weights(model))
    assert loaded.config.asp == record | {"weights": model.config.asp["weights"]}


def test_nothing_is_overwritten(llama, tmp_path, capsys):
    before = contents(llama.parent)
    (tmp_path / "link").symlink_to(llama)
    for output, message in [
        (llama, "model's own folder"),
        (tmp_path / "link", "model's own folder"),
        (llama.parent, "not an empty folder"),
    ]:
        assert_rejected(run(capsys, "prune", llama, "--method=magnitude", "--output_dir", output), message)
    assert contents(llama.parent) == before
    (tmp_path / "empty").mkdir()
    assert run(capsys, "prune", llama, "--method=magnitude", "--output_dir", tmp_path / "empty").status == 0


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_failure_while_saving_leaves_no_folder(failure, status, llama, tmp_path, capsys, monkeypatch):
    def fail(*_):
        assert not (tmp_path / "out").exists() and list(tmp_path.glob(".*/*/model.safetensors"))
        raise failure

    monkeypatch.setattr("paddlenlp.transformers.LlamaTokenizer.save_pretrained", fail)
    assert (
        run(capsys, "prune", llama, "--method=magnitude", "--output_dir", tmp_path / "out").status == status
    )
    assert not list(tmp_path.iterdir())


def test_the_encoding_option_reads_what_cannot_be_detected(llama, text, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(TEXT, "utf-7")
    clean = run(capsys, "eval", llama, "--text_file", text, "--json").json()
    assert run(capsys, "eval", llama, "--text_file", tmp_path, "--json").json() != clean
    assert (
        run(capsys, "eval", llama, "--text_file", tmp_path, "--json", "--encoding", "utf-7").json() == clean
    )


def test_prune_calibrates_on_token_ids_as_on_their_text(llama, text, tmp_path, capsys):
    np.save(tmp_path / "corpus_ids.npy", np.int32(windows(llama, 6).ravel()))
    for name, data in ("ids", tmp_path / "corpus_ids.npy"), ("text", text):
        options = ["--method", "wanda", "--calibration_file", data, "--num_samples", 5]
        assert run(capsys, "prune", llama, "--output_dir", tmp_path / name, *options).status == 0
    assert_same(*(weights(load_pretrained(tmp_path / name)[0]) for name in ("ids", "text")))


def stopped_after(blocks, monkeypatch):
    """Press Ctrl-C when the progress bar is told of this many blocks."""
    update, seen = tqdm.update, count(1)

    def updated(bar, weights=1):
        if bar.desc.startswith("Pruning") and next(seen) == blocks:
            raise KeyboardInterrupt
        return update(bar, weights)

    monkeypatch.setattr(tqdm, "update", updated)


@pytest.mark.parametrize(
    ("method", "dtype", "blocks"),
    [("reconstruct", "bfloat16", 1), ("reconstruct", "float32", 2), ("sparsegpt", "float32", 1)],
)
def test_a_stopped_prune_goes_on_with_the_same_result(
    method, dtype, blocks, llama, text, tmp_path, capsys, monkeypatch
):
    words = [
        "prune",
        llama,
        "--method",
        method,
        "--dtype",
        dtype,
        "--calibration_file",
        text,
        "--num_samples",
    ]
    succeed(capsys, *words, 5, "--output_dir", tmp_path / "whole")
    for samples in (5, 4):
        with monkeypatch.context() as patch:
            stopped_after(blocks, patch)
            stopped = run(capsys, *words, samples, "--output_dir", tmp_path / "out")
        assert stopped.status == 130 and "Reusing" not in stopped.err and not (tmp_path / "out").exists()
    assert "Reusing" in succeed(capsys, *words, 5, "--output_dir", tmp_path / "out").err
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_a_new_prune_that_skips_two_blocks_does_not_claim_to_resume(tmp_path, capsys):
    model = build("LlamaForCausalLM", vocab_size=320, num_hidden_layers=3)
    folder = save(model, tmp_path / "dense", pruned=False, tokenizer=True)
    options = ["--method", "wanda", "--calibration_file", tmp_path / "corpus.txt", "--exclude", "*.[01].*"]
    result = succeed(capsys, "prune", folder, "--output_dir", tmp_path / "out", *options)
    assert "7 weights pruned" in result.out and "Reusing" not in result.err


def test_a_saved_block_that_has_changed_is_not_used(llama, text, tmp_path, capsys, monkeypatch):
    words = [
        "prune",
        llama,
        "--method",
        "wanda",
        "--calibration_file",
        text,
        "--output_dir",
        tmp_path / "out",
    ]
    with monkeypatch.context() as patch:
        stopped_after(1, patch)
        assert run(capsys, *words).status == 130
    (file,) = tmp_path.glob(".out.blocks/*/weights.safetensors")
    file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
    assert_rejected(run(capsys, *words), "has changed since it was written")
