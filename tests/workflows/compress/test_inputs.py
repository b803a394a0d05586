"""The text that `compress` learns from, and the input that it rejects."""

import numpy as np
import pytest

from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Part, Text
from paddlenlp_asp.workflows.compress.job import Data, Goal, Job
from tests.workflows.support import assert_rejected, build, run, samples_of, save, sentences


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["BertModel", "LlamaForCausalLM"])
def test_the_text_to_learn_from_is_the_same_without_the_lines_to_score_on(kind, seed, tmp_path):
    model = save(build(kind, vocab_size=320), tmp_path / "model", pruned=False, tokenizer=True)
    lines = list(dict.fromkeys(sentences(900, seed)))
    scored = set(np.random.default_rng(seed).choice(lines, 200))
    (tmp_path / "data").mkdir()
    files = {
        "data/all.txt": lines,
        "data/test.txt": scored,
        "rest.txt": [one for one in lines if one not in scored],
    }
    for name, content in files.items():
        (tmp_path / name).write_text("".join(f"{line}\n" for line in content))
    whole, test, rest = (samples_of(tmp_path / name, model) for name in ("data", "data/test.txt", "rest.txt"))
    left = Samples(whole.text.only(Part(without=test.keys())), whole.task, None)
    assert [one["input_ids"].tolist() for one in left.first(None)] == [
        one["input_ids"].tolist() for one in rest.first(None)
    ]


@pytest.mark.parametrize("scored", [60, 200], ids=["some passages", "all passages"])
def test_an_embedder_does_not_learn_from_the_passages_that_score_it(scored, tmp_path):
    model = save(build("BertModel"), tmp_path / "model", pruned=False, tokenizer=True)
    passages = list(dict.fromkeys(sentences(200)))
    pairs = list(zip(sentences(scored, 1), passages, strict=False))
    job = Job(model, Data(Text(passages), Text(pairs)), Goal(format="hf"), tmp_path / "out")
    learned = {row[0] for row in job.samples_of(job.training_text).rows()}
    searched = {one.texts[1] for part in (job.choosing, job.reporting) for one in part.examples(1)}
    assert learned.isdisjoint(searched) and learned | searched == set(passages)


def test_bad_input_is_rejected_before_anything_is_written(dense, tmp_path, capsys):
    (text := tmp_path / "text.csv").write_text("\n".join(["text", *sentences(40)]))
    words = ["compress", dense, "--text_file", text, "--output_dir", tmp_path / "out"]
    assert_rejected(run(capsys, *words, "--max_loss", 1), "a share below 1")
    assert_rejected(run(capsys, *words, "--eval_file", text), "has no label column")
    assert_rejected(run(capsys, *words, "--text_file", "builtin:docs"), "built-in text is builtin:pydoc")
    assert_rejected(run(capsys, *words[:-1], dense), "not an empty folder")
    text.write_text("text\na sparse model\ntwo weights")
    result = run(capsys, *words)
    assert result.status == 1 and "too little text" in result.err and list(tmp_path.iterdir()) == [text]
