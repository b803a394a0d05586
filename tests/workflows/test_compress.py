import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import paddle
import pytest
from tqdm import tqdm

from paddlenlp_asp import compare, compress, load_pretrained, prune_model, recover, verify
from paddlenlp_asp.data.samples import Samples
from paddlenlp_asp.data.text import Part, Text
from paddlenlp_asp.formats.timing import CPU, CUDA, TENSORRT
from paddlenlp_asp.workflows.compress.budget import next_dense_layers
from paddlenlp_asp.workflows.compress.job import Data, Goal, Job
from paddlenlp_asp.workflows.compress.report import speed_in_words
from tests.support import ROOT
from tests.workflows.support import WORDS, assert_rejected, build, contents, run, samples_of, save, succeed

MARKUP = "<script>alert('{{ 7 * 7 }}')</script>"


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[5:10] + WORDS[12:], random.integers(5, 11))) for _ in range(count)]


def quarters_of(text, model, start, stop):
    source = samples_of(text, model)
    return [row[0] for row in Samples(source.text.only(Part(range(start, stop))), source.task, None).rows()]


def classifier(folder, change=lambda model: None):
    """Its two classes are about equally likely, and it is sure of most texts."""
    model = build("BertForSequenceClassification", num_hidden_layers=1, initializer_range=0.4)
    change(model)
    tokenizer = load_pretrained(save(model, folder, pruned=False, tokenizer=True))[1]
    logits = np.concatenate(
        [model(paddle.to_tensor([tokenizer(text)["input_ids"]])) for text in sentences(60, 9)]
    )
    scale = 8 / np.diff(logits).std()
    model.classifier.weight.set_value(model.classifier.weight * scale)
    model.classifier.bias.set_value(
        (model.classifier.bias.numpy() - np.median(logits, 0)) * np.float32(scale)
    )
    return save(model, folder, pruned=False, tokenizer=True)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("compress") / "dense")


@pytest.fixture(scope="module")
def finished(dense):
    text = [f"{sentence} {MARKUP}" for sentence in sentences(200)]
    options = {"text_file": text, "max_loss": 0.6, "num_samples": 16, "max_steps": 3}
    return compress(dense, output_dir=dense.with_name("out"), **options), dense.with_name("out"), options


def test_it_ships_a_sparse_int8_file_with_its_report(dense, finished):
    result, out, _ = finished
    report = json.loads((out / "report.json").read_text())
    assert report == vars(result) and (result.ok, result.metric, result.sparse_share) == (
        True,
        "estimated_score",
        1,
    )
    assert 0 < result.loss == pytest.approx(1 - result.compressed / result.dense)
    assert verify(out).ok and "int8" in {weight["dtype"] for weight in verify(out).weights}
    assert result.models["compressed"]["bytes"] == (out / "model.onnx").stat().st_size
    assert list(result.models) == ["dense", "dense_int8", "compressed"] and len(result.layers) == 6
    assert [
        path.name for path in out.iterdir() if path.is_dir() or path.is_symlink() or path.name[0] == "."
    ] == ["sparse_model"]
    assert verify(out / "sparse_model").ok
    assert result.timed.endswith("CPUExecutionProvider") and "2:4 pays only on a GPU" in result.speed
    assert "script" not in json.dumps(report) and str(dense.parent) not in json.dumps(report)


def test_the_reported_loss_is_the_files_on_text_that_nothing_learned_from(dense, finished):
    result, out, options = finished
    parts = [quarters_of(options["text_file"], dense, *bounds) for bounds in ((0, 1), (1, 2), (2, 4))]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 200 and result.examples == len(parts[1])
    assert compare(dense, out / "model.onnx", text_file=parts[1]).loss == pytest.approx(result.loss)


def test_the_folder_holds_none_of_the_text(finished):
    assert not [name for name, content in contents(finished[1]).items() if content and b"alert(" in content]


def test_the_page_is_self_contained_and_shows_text_as_text(finished):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            words.append(data)

    tags, links, words = set(), [], []
    (page,) = finished[1].parent.glob("out-changes-*.html")
    Page().feed(page.read_text())
    assert "script" not in tags and MARKUP in "".join(words) and finished[0].verdict in words
    assert [link[:22] for link in links] == ["data:image/png;base64,"]


@pytest.mark.parametrize(("runtime", "credited"), [(CPU, False), (CUDA, False), (TENSORRT, True)])
def test_only_sparse_kernels_get_the_credit_for_a_gain_in_speed(runtime, credited):
    words = speed_in_words({"dense": 30, "dense_int8": 12, "compressed": 10}, runtime, "tensorrt")
    assert "1.2 times the speed of dense INT8" in words and ("no sparse kernel" not in words) == credited


def test_a_finished_run_is_never_replaced(dense, finished):
    result, out, options = finished
    before = contents(out)
    assert vars(compress(dense, output_dir=out, **options)) == vars(result)
    with pytest.raises(ValueError, match="another run"):
        compress(dense, output_dir=out, **options | {"max_loss": 0.5})
    assert contents(out) == before


@pytest.mark.parametrize(
    "changed", ["dense/config.json", "dense/sentence_bert_config.json", "out/model.onnx"]
)
def test_a_finished_run_is_reused_only_if_nothing_has_changed(changed, dense, finished, tmp_path):
    model, out = shutil.copytree(dense, tmp_path / "dense"), shutil.copytree(finished[1], tmp_path / "out")
    assert compress(model, output_dir=out, **finished[2]).ok
    file = tmp_path / changed
    file.write_bytes(file.read_bytes() + b" " if file.exists() else b"{}")
    with pytest.raises(ValueError, match=r"had another config|no longer has the model\.onnx"):
        compress(model, output_dir=out, **finished[2])


def test_a_report_of_format_1_still_opens(dense, finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "out")
    report = json.loads((ROOT / "tests/released/data/d7ac3d3/report.json").read_text())
    report["inputs"] |= {name: finished[0].inputs[name] for name in ("model", "text_file")}
    (out / "report.json").write_text(json.dumps(report))
    result = compress(dense, output_dir=out, **finished[2])
    assert vars(result) == report and str(result).endswith(report["verdict"])


def labelled(dense, flip=lambda at: False):
    """Rows whose labels are the model's own answers, but for those that `flip` chooses."""
    model, tokenizer = load_pretrained(dense)
    classes = [model(**tokenizer(text, return_tensors="pd")).argmax().item() for text in sentences(120, 5)]
    return [{"text": text, "label": classes[at] ^ flip(at)} for at, text in enumerate(sentences(120, 5))]


def test_labels_must_fit_and_corrected_ones_are_not_ignored(dense, tmp_path):
    options = {"text_file": sentences(60), "max_loss": 0.6, "max_steps": 1, "format": "hf", "num_samples": 8}
    with pytest.raises(ValueError, match="not clearly better than chance"):
        compress(dense, eval_file=labelled(dense, lambda at: True), output_dir=tmp_path / "wrong", **options)
    options["output_dir"] = tmp_path / "out"
    assert compress(dense, eval_file=labelled(dense, lambda at: at % 10 == 0), **options).dense < 1
    with pytest.raises(ValueError, match="had other labels"):
        compress(dense, eval_file=labelled(dense), **options)


def test_the_users_own_files_are_neither_replaced_nor_deleted(dense, tmp_path):
    options = {"text_file": sentences(60), "max_steps": 1, "format": "hf", "num_samples": 8}
    failed = compress(dense, output_dir=tmp_path / "out", **options)
    assert not failed.ok and "too little to tell" in failed.verdict
    own = [
        tmp_path / "out" / name
        for name in ("config.json", "work/notes.txt", f"{failed.best_attempt}/notes.txt")
    ]
    for file in own:
        file.write_text("{}")
    with pytest.raises(ValueError, match="has changed since it was written"):
        compress(dense, output_dir=tmp_path / "out", **options)
    with pytest.raises(ValueError, match=r"config\.json, which no run has written"):
        compress(dense, output_dir=tmp_path / "out", max_loss=0.9, **options)
    assert own.pop(0).rename(tmp_path / "moved").read_text() == "{}"
    assert compress(dense, output_dir=tmp_path / "out", max_loss=0.9, **options).ok
    assert sorted(filter(Path.is_file, (tmp_path / "out/work").rglob("*"))) == sorted(own)


def test_a_model_that_came_pruned_is_not_called_dense_and_gets_all_the_text_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.job._ROWS", 40)
    source = classifier(tmp_path / "sparse", prune_model)
    result = compress(source, text_file=sentences(2000), format="hf", output_dir=tmp_path / "out")
    assert result.ok and result.compared_with == "given" and "pruned already" in result.verdict
    # A budget of 1% needs 150 examples.
    assert result.examples == 160 and "Dense" not in str(result) + (tmp_path / "out/report.html").read_text()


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


@pytest.mark.slow
def test_a_run_that_is_stopped_in_each_stage_ships_the_same_file(dense, finished, tmp_path, monkeypatch):
    stops, begin, begun = ["Pruning", "Calibrating", "Measuring layers"], tqdm.__init__, []

    def stopping(bar, *args, desc="", **options):
        begin(bar, *args, desc=desc, **options)
        begun.append(desc or "")
        if stops and begun[-1].startswith(stops[0]):
            raise KeyboardInterrupt(stops.pop(0))

    monkeypatch.setattr(tqdm, "__init__", stopping)
    for _ in list(stops):
        with pytest.raises(KeyboardInterrupt):
            compress(dense, output_dir=tmp_path, **finished[2])
        assert not (tmp_path / "model.onnx").exists()
    with pytest.raises(ValueError, match="another text_file"):
        compress(dense, output_dir=tmp_path, **finished[2] | {"text_file": sentences(200, 1)})
    assert compress(dense, output_dir=tmp_path, **finished[2]).loss == finished[0].loss
    assert sum(desc.startswith("Pruning") for desc in begun) == 2
    assert (tmp_path / "model.onnx").read_bytes() == (finished[1] / "model.onnx").read_bytes()


@pytest.mark.slow
def test_so_does_one_that_is_stopped_just_as_a_recovery_ends(dense, finished, tmp_path, monkeypatch):
    def stopping(*args, **options):
        recover(*args, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("paddlenlp_asp.workflows.compress.search.recover", stopping)
        compress(dense, output_dir=tmp_path, **finished[2])
    assert compress(dense, output_dir=tmp_path, **finished[2]).ok
    assert (tmp_path / "model.onnx").read_bytes() == (finished[1] / "model.onnx").read_bytes()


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
    assert capsys.readouterr().err.count("fails on the text for the report") == choosing_is_easy
    assert result.ok and result.dense_layers == ["bert.encoder.layers.0.linear2.weight"]
    assert [attempt["sparse_share"] for attempt in result.attempts] == [
        1,
        0.75,
    ] and result.sparse_share == 0.75
    assert verify(tmp_path / "out").checked == 5


@pytest.mark.slow
@pytest.mark.parametrize(("first", "steps"), [(1, [1]), (100, [100, 201])])
def test_only_a_model_that_learns_recovers_for_longer(tmp_path, monkeypatch, capsys, first, steps):
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.search._FIRST_STEPS", first)
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.search._MOST_GAIN", np.inf)
    options = {"num_samples": 16, "max_steps": first + 1, "max_loss": 0.02, "format": "hf"}
    source = classifier(tmp_path / "dense", sparse_but_for_one)
    result = compress(source, text_file=sentences(600), output_dir=tmp_path / "out", **options)
    assert [attempt["steps"] for attempt in result.attempts if attempt["sparse_share"] == 1] == steps
    assert ("skipped, because the first has hardly helped" in capsys.readouterr().err) == (first == 1)


def with_an_outlier(model):
    layer = model.bert.encoder.layers[0]
    bias, weight = layer.linear1.bias.numpy(), layer.linear2.weight.numpy()
    bias[0], weight[0] = 1e4, 0
    layer.linear1.bias.set_value(bias)
    layer.linear2.weight.set_value(weight)
    prune_model(model)


@pytest.mark.slow
def test_an_attempt_that_fails_tells_the_loss_of_pruning_from_that_of_int8(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("paddlenlp_asp.formats.quantization._GOOD", np.inf)
    source = classifier(tmp_path / "sparse", with_an_outlier)
    result = compress(source, text_file=sentences(400), max_loss=0.001, output_dir=tmp_path / "out")
    assert not result.ok and result.attempts[0]["loss"] > 0.03
    assert "The loss is 0.00% before INT8." in capsys.readouterr().err


@pytest.mark.slow
def test_a_pruned_model_keeps_in_float_what_int8_would_spoil(tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.formats.quantization._GOOD", np.inf)
    source = classifier(tmp_path / "sparse", with_an_outlier)
    result = compress(source, text_file=sentences(400), max_loss=0.03, output_dir=tmp_path / "out")
    assert result.ok and result.float_layers == ["bert.encoder.layers.0.linear2.weight"]
    assert result.models["dense_int8"]["scores"][0]["loss"] > 0.03 and result.attempts[0]["steps"] == 0


def with_two_outliers(model):
    """It is dense, but loses nothing to pruning. For INT8, one activation in float is not enough."""
    attention = model.bert.encoder.layers[0].self_attn
    bias, weight = attention.v_proj.bias.numpy(), attention.out_proj.weight.numpy()
    bias[0], weight[0] = 1e4, 0
    attention.v_proj.bias.set_value(bias)
    attention.out_proj.weight.set_value(weight)
    with_an_outlier(model)
    del model.config.asp
    attention.q_proj.weight.set_value(attention.q_proj.weight + 1e-6)


@pytest.mark.slow
def test_without_a_longer_recovery_any_activation_may_stay_in_float(tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.formats.quantization._GOOD", np.inf)
    monkeypatch.setattr("paddlenlp_asp.workflows.compress.search._FIRST_STEPS", 1)
    options = {"num_samples": 16, "max_steps": 2, "max_loss": 0.03}
    source = classifier(tmp_path / "dense", with_two_outliers)
    result = compress(source, text_file=sentences(400), output_dir=tmp_path / "out", **options)
    assert result.ok and [(one["steps"], one["sparse_share"]) for one in result.attempts] == [(1, 1)]
    assert {name.split(".")[-2] for name in result.float_layers} >= {"out_proj", "linear2"}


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


@pytest.mark.parametrize("seed", range(20))
def test_dense_layers_come_in_pairs_by_cost_and_never_take_all(seed):
    random = np.random.default_rng(seed)
    units = [[f"v{at}", f"o{at}"] if at % 3 == 0 else [f"w{at}"] for at in range(random.integers(2, 30))]
    sizes = {name: int(random.choice([1, 4])) for unit in units for name in unit}
    costs = random.lognormal(0, 2, len(units))
    layers = [
        {"name": name, "unit": unit, "cost": cost}
        for unit, cost in zip(units, costs, strict=True)
        for name in unit
    ]
    in_order = sorted(layers, key=lambda layer: -layer["cost"] / sum(map(sizes.get, layer["unit"])))
    dense, rounds = [], 0
    while more := next_dense_layers(layers, sizes, dense, 1.01):
        dense, rounds = dense + more, rounds + 1
        assert dense == [layer["name"] for layer in in_order[: len(dense)]]
        assert all(set(unit) <= set(dense) or set(unit).isdisjoint(dense) for unit in units)
    assert sum(map(sizes.get, dense)) <= 7 / 8 * sum(sizes.values()) and rounds <= 7
    assert len(next_dense_layers(layers, sizes, [], 2.5)) >= len(next_dense_layers(layers, sizes, [], 1.5))


@pytest.mark.parametrize(("excess", "added"), [(1.01, 1), (2, 0)])
def test_the_last_few_weights_are_left_dense_only_if_that_is_expected_to_be_enough(excess, added):
    sizes = dict.fromkeys(map(str, range(64)), 1)
    layers = [{"name": name, "unit": [name], "cost": 1} for name in sizes]
    assert len(next_dense_layers(layers, sizes, list(sizes)[:55], excess)) == added


def test_bad_input_is_rejected_before_anything_is_written(dense, tmp_path, capsys):
    (text := tmp_path / "text.csv").write_text("\n".join(["text", *sentences(40)]))
    words = ["compress", dense, "--text_file", text, "--output_dir", tmp_path / "out"]
    assert_rejected(run(capsys, *words, "--max_loss", 1), "a share below 1")
    assert_rejected(run(capsys, *words, "--eval_file", text), "has no labels")
    assert_rejected(run(capsys, *words, "--text_file", "builtin:docs"), "built-in text is builtin:pydoc")
    assert_rejected(run(capsys, *words[:-1], dense), "not an empty folder")
    text.write_text("text\na sparse model\ntwo weights")
    result = run(capsys, *words)
    assert result.status == 1 and "too little text" in result.err and list(tmp_path.iterdir()) == [text]


@pytest.mark.parametrize("scored", [60, 200], ids=["some passages", "all passages"])
def test_an_embedder_does_not_learn_from_the_passages_that_score_it(scored, tmp_path):
    model = save(build("BertModel"), tmp_path / "model", pruned=False, tokenizer=True)
    passages = list(dict.fromkeys(sentences(200)))
    pairs = list(zip(sentences(scored, 1), passages, strict=False))
    job = Job(model, Data(Text(passages), Text(pairs)), Goal(format="hf"), tmp_path / "out")
    learned = {row[0] for row in job.samples_of(job.training_text).rows()}
    searched = {one.texts[1] for part in (job.choosing, job.reporting) for one in part.examples(1)}
    assert learned.isdisjoint(searched) and learned | searched == set(passages)
