import pytest

from paddlenlp_asp import compare, load_pretrained, prune, prune_model, recover, verify
from paddlenlp_asp.runtime.patching import wrapped
from paddlenlp_asp.training.distillation import Teacher
from tests.support import assert_same, assert_trained_sparse, weights
from tests.workflows.support import assert_rejected, build, classifier, run, samples_of, save, succeed

NARROW = ["two weights " * 8 + "of " * (count % 5) + "four " * (count // 5) for count in range(40)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = build("LlamaForCausalLM", vocab_size=320, max_position_embeddings=32, use_cache=False)
    return save(model, tmp_path_factory.mktemp("own") / "dense", pruned=False, tokenizer=True)


def distance_on_other_text(dense, model):
    return compare(dense, model, text_file="builtin:pydoc", num_samples=64).kl


def test_a_narrow_text_no_longer_decides_what_the_model_keeps(dense, tmp_path):
    model, tokenizer = load_pretrained(dense)
    prune_model(model, method="sparsegpt", calibration=samples_of(NARROW, dense).take(None))
    model.save_pretrained(str(tmp_path / "narrow"))
    tokenizer.save_pretrained(str(tmp_path / "narrow"))
    prune(dense, calibration_file=NARROW, method="sparsegpt", num_samples=36, output_dir=tmp_path / "pruned")
    recover(
        tmp_path / "pruned", teacher=dense, train_file=NARROW, max_steps=30, output_dir=tmp_path / "recovered"
    )
    narrow, pruned, recovered = (
        distance_on_other_text(dense, tmp_path / name) for name in ("narrow", "pruned", "recovered")
    )
    assert recovered < 0.95 * pruned and pruned < 0.95 * narrow


def test_prune_and_recover_need_no_text(dense, tmp_path, capsys):
    pruned = tmp_path / "pruned"
    printed = succeed(capsys, "prune", dense, "--output_dir", pruned).out
    assert "Pruned by reconstruct" in printed and "--train_file" not in printed
    assert [path.name for path in tmp_path.iterdir()] == ["pruned"]
    result = recover(pruned, teacher=dense, max_steps=20, output_dir=tmp_path / "recovered")
    assert result.improved
    assert_trained_sparse(
        weights(load_pretrained(tmp_path / "recovered")[0]), weights(load_pretrained(pruned)[0]), moved=0.9
    )


def test_compress_needs_no_text_and_does_not_write_it_for_a_finished_run(dense, tmp_path, capsys):
    words = ["compress", dense, "--max_steps", 4, "--output_dir", tmp_path / "out"]
    first = succeed(capsys, *words)
    assert "own text" in first.err and verify(tmp_path / "out").ok and not (tmp_path / "out/work").exists()
    again = succeed(capsys, *words)
    assert again.out == first.out and "own text" not in again.err


@pytest.mark.parametrize(
    ("command", "option"), [("prune", "--calibration_file"), ("compress", "--text_file")]
)
def test_an_encoder_still_needs_text(command, option, tmp_path, capsys):
    model = classifier(tmp_path / "model")
    assert_rejected(run(capsys, command, model, "--output_dir", tmp_path / "out"), f"Give {option}")
    assert not (tmp_path / "out").exists()


def test_a_teacher_runs_once_on_a_batch_that_repeats(dense, tmp_path, monkeypatch):
    def recovered(name):
        runs = []
        with wrapped(Teacher, "running", lambda running, teacher: runs.append(1) or running(teacher)):
            options = {"train_file": NARROW, "max_steps": 30, "batch_tokens": 256}
            recover(tmp_path / "pruned", teacher=dense, output_dir=tmp_path / name, **options)
        return weights(load_pretrained(tmp_path / name)[0]), len(runs)

    prune(dense, method="magnitude", output_dir=tmp_path / "pruned")
    remembering, few = recovered("remembering")
    monkeypatch.setattr("paddlenlp_asp.workflows.recover.run._REMEMBERED_VALUES", 0)
    forgetting, many = recovered("forgetting")
    assert few < many == 30
    assert_same(remembering, forgetting)
    assert_trained_sparse(remembering, weights(load_pretrained(dense)[0]), moved=0.9)
