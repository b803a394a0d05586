"""The same rows give the same samples in any form, and no more of them is held or tokenized than is used."""

import json
import tracemalloc

import datasets
import numpy as np
import pandas
import pytest
from paddlenlp.transformers import BertTokenizer

from paddlenlp_asp import ASPError, compare, evaluate, load_pretrained, prune, recover
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.split import hold_out
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.tasks import task_of
from tests.scripting.test_labelled import delimited
from tests.support import is_2_4, linears, weights
from tests.workflows.support import WORDS, build, samples_of, save

PIECES = [*WORDS[5:], ",", ";", '"', "'", "\n", "\r\n", "\t", " ", "NA", "1", "稀疏"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    configs = {"BertForSequenceClassification": {}, "BertModel": {}, "LlamaForCausalLM": {"vocab_size": 320}}
    return {
        name: save(build(name, **config), folder / name, pruned=False, tokenizer=True)
        for name, config in configs.items()
    }


def random_rows(seed):
    random = np.random.default_rng(seed)
    names = [["text"], ["query", "passage"]][seed % 2]

    def text():
        return "a " + " ".join(random.choice(PIECES, random.integers(0, 12)))

    count = int(random.integers(30, 90))
    return names, [{name: text() for name in names} | {"label": 2 * at // count} for at in range(count)]


def forms_of(names, rows, folder):
    for suffix, delimiter in ((".csv", ","), (".tsv", "\t")):
        (folder / f"rows{suffix}").write_bytes(
            delimited([rows[0], *(row.values() for row in rows)], delimiter).encode()
        )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "rows.json").write_text(json.dumps(rows, indent=1))
    pandas.DataFrame(rows).to_parquet(folder / "rows.parquet")
    texts = [row["text"] if names == ["text"] else tuple(row[name] for name in names) for row in rows]
    return [*sorted(folder.glob("rows.*")), rows, texts, datasets.Dataset.from_list(rows)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertModel", "LlamaForCausalLM"])
def test_the_same_rows_give_the_same_samples(name, seed, models, tmp_path):
    model, tokenizer = load_pretrained(models[name])
    found = []
    for form in forms_of(*random_rows(seed), tmp_path):
        samples = Samples(Text(form), task_of(model, tokenizer), None)
        parts = samples.take(9), *samples.split(9), samples.windows()
        found.append([[sample["input_ids"].tolist() for sample in part] for part in parts])
    assert all(found[0]) and all(other == found[0] for other in found)


@pytest.mark.parametrize(("name", "seed"), [("BertForSequenceClassification", 1), ("LlamaForCausalLM", 0)])
def test_the_same_rows_give_the_same_weights_and_scores(name, seed, models, tmp_path):
    dense, results = models[name], []
    for at, form in enumerate(forms_of(*random_rows(seed), tmp_path)):
        pruned, recovered = tmp_path / f"pruned{at}", tmp_path / f"recovered{at}"
        prune(dense, method="wanda", calibration_file=form, num_samples=8, output_dir=pruned)
        after = recover(pruned, teacher=dense, train_file=form, max_steps=1, output_dir=recovered)
        scores = (
            evaluate(pruned, text_file=form) if "Llama" in name else compare(dense, pruned, text_file=form)
        )
        results.append(
            (
                [(folder / "model.safetensors").read_bytes() for folder in (pruned, recovered)],
                after.kl,
                scores,
            )
        )
    assert all(result == results[0] for result in results)
    assert all(map(is_2_4, linears(weights(load_pretrained(pruned)[0])).values()))


@pytest.mark.parametrize("count", [8, 13, 64, 4200])
@pytest.mark.parametrize("period", [2, 10, 5000])
def test_sorted_or_alternating_labels_are_sampled_evenly(period, count, models):
    rows = ["a model" if at % period < period / 2 else "two of every four" for at in range(5000)]
    lengths = [len(sample["input_ids"]) for sample in samples_of(rows, models["BertModel"]).take(count)]
    assert len(lengths) == count and abs(lengths.count(4) - count / 2) <= (
        2 if period == 5000 else count**0.5
    )


@pytest.mark.parametrize(("kinds", "copies", "wanted"), [(40, 1, 10), (40, 3, 30), (3, 4, 4), (1, 8, 0)])
def test_a_held_out_sample_takes_its_copies_along_in_any_order(kinds, copies, wanted):
    samples = [{"input_ids": np.array([7, at % kinds])} for at in range(kinds * copies)]
    found = []
    for order in (samples, samples[::-1]):
        parts = hold_out(order, len(samples) // 4)
        assert list(map(len, parts)) == [len(samples) - wanted, wanted]
        found.append([{int(sample["input_ids"][1]) for sample in part} for part in parts])
    assert found[0] == found[1] and not set.intersection(*found[0])


def test_a_language_model_gets_all_of_a_long_row(models):
    folder, text = models["LlamaForCausalLM"], "A sparse model keeps two weights. " * 20
    pieces = [sample["input_ids"][1:] for sample in samples_of([text], folder).take(None)]
    assert load_pretrained(folder)[1].decode(np.concatenate(pieces).tolist()) == text.strip()


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".txt"])
def test_sampling_does_not_hold_the_file(suffix, models, tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.data.samples._ROWS_AT_FIRST", 64)
    row, peaks = "a sparse model keeps two weights " * 30, []
    model, tokenizer = load_pretrained(models["BertModel"])
    for count in (1500, 6000):
        lines = [json.dumps({"text": row})] * count if suffix == ".jsonl" else ["text", *[row] * count]
        (path := tmp_path / f"rows{suffix}").write_text("\n".join(lines))
        tracemalloc.start()
        assert len(Samples(Text(path), task_of(model, tokenizer), None).take(4)) == 4
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_short_recover_tokenizes_only_what_it_uses_and_can_be_extended(models, tmp_path, monkeypatch):
    def counting(self, text, *args, **kwargs):
        seen.add(text)
        return tokenize(self, text, *args, **kwargs)

    dense, seen, tokenize = models["BertModel"], set(), BertTokenizer.tokenize
    rows = [f"a sparse model keeps two weights of every four . {at}" for at in range(20_000)]
    prune(dense, method="magnitude", output_dir=tmp_path / "pruned")
    monkeypatch.setattr(BertTokenizer, "tokenize", counting)
    for steps in (2, 4):
        recover(
            tmp_path / "pruned", teacher=dense, train_file=rows, max_steps=steps, output_dir=tmp_path / "out"
        )
        assert (tmp_path / f"out/checkpoint-{steps}").is_dir()
    # The verdict reads up to 2,000 held-out rows.
    assert 300 < len(seen) < 3000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ([], "no examples"),
        (["a", 5], "Item 2 .* not a string"),
        ([("a", "b", "c")], "Item 1 .* not a string"),
        ([{"text": ["a", "b"]}], "a list or an object"),
        (["a"] * 300 + [("a", "b")], "pairs, and some are not"),
        ([__file__], "names of files"),
        ({"train": ["a"]}, "not a dict"),
        (pandas.DataFrame({"text": ["a"]}), "not a DataFrame"),
    ],
)
def test_what_is_no_text_is_rejected(text, message, models):
    with pytest.raises(ASPError, match=message):
        samples_of(text, models["BertModel"]).take(4)
