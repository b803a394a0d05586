import json
import shutil

import datasets
import numpy as np
import pytest
from paddlenlp.transformers import AutoModelForSequenceClassification, BertTokenizer

from paddlenlp_asp import ASPError, load_pretrained, scripting
from paddlenlp_asp.cli import main as run_command
from tests.support import bert, is_2_4, linears, run_example, weights
from tests.workflows.support import build

WORDS = ["good", "bad", "film", "book", "a", "the"]


@pytest.fixture
def settings(tmp_path):
    folder = tmp_path / "model"
    bert(initializer_range=0.05).bert.save_pretrained(str(folder))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    BertTokenizer(str(folder / "vocab.txt")).save_pretrained(str(folder))
    return {
        "model_name_or_path": folder,
        "train_file": tmp_path / "data.tsv",
        "validation_file": tmp_path / "data.tsv",
        "output_dir": tmp_path / "out",
        "max_steps": 80,
        "learning_rate": 0.005,
    }


def write_data(path, pairs):
    rng, lines = np.random.default_rng(0), ["sentence1\tsentence2\tlabel" if pairs else "text\tlabel"]
    for index in range(64):
        filler = " ".join(rng.choice(WORDS[2:], rng.integers(1, 30 if index == 5 and pairs else 5)))
        lines.append(filler + ("\t" if pairs else " ") + ("good\tyes" if index % 2 else "bad\tno"))
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("pairs", [False, True])
def test_learns_and_reports_around_pruning(pairs, settings, capsys):
    write_data(settings["train_file"], pairs)
    results = run_example("finetune_bert", asp=True, asp_retrain_length=0.25, **settings)
    assert results["eval_accuracy"] == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == results["asp_verdict"] and "is not clearly worse than the dense one" in lines[-1]
    assert results["asp_dense_accuracy"] == results["asp_final_accuracy"] == 1
    assert lines[:4] == [
        f"Accuracy just before pruning: {results['eval_accuracy_before_pruning']:.4f}",
        f"Accuracy just after pruning: {results['eval_accuracy_after_pruning']:.4f}",
        "Accuracy at the end: 1.0000 sparse, 1.0000 dense",
        "Sparsity check passed: all 12 pruned weights are 2:4. Loss: {asp_dense_loss:.4f} before pruning, "
        "{asp_pruned_loss:.4f} after it, {asp_final_loss:.4f} at the end.".format(**results),
    ]
    model = AutoModelForSequenceClassification.from_pretrained(str(settings["output_dir"]))
    assert model.config.id2label == {0: "no", 1: "yes"}
    assert all(map(is_2_4, linears(weights(model)).values()))


def test_the_same_folder_again(settings):
    data = settings["train_file"]
    write_data(data, pairs=False)
    run_example("finetune_bert", save_steps=80, **settings)
    assert run_example("finetune_bert", do_train=False, **settings)["eval_accuracy"] == 1
    data.write_text(data.read_text().replace("yes", "sport"))
    with pytest.raises(ASPError, match="has id2label"):
        run_example("finetune_bert", **settings)


def test_the_dense_score_is_that_of_the_dense_run_also_after_a_resume(settings, tmp_path, capsys):
    write_data(settings["train_file"], pairs=False)
    settings |= {"max_steps": 4, "save_steps": 4}
    dense = run_example("finetune_bert", **settings | {"output_dir": tmp_path / "dense"})
    first = run_example("finetune_bert", asp=True, **settings)
    shutil.rmtree(settings["output_dir"] / "checkpoint-12")
    capsys.readouterr()
    assert run_example("finetune_bert", asp=True, **settings)["eval_loss"] == first["eval_loss"]
    assert (
        f"{first['eval_accuracy']:.4f} sparse, {dense['eval_accuracy']:.4f} dense" in capsys.readouterr().out
    )


def test_a_start_step_keeps_one_schedule(settings):
    write_data(settings["train_file"], pairs=False)
    settings |= {"asp": True, "asp_distill": True, "max_steps": 4, "save_steps": 4}
    with pytest.raises(ASPError, match="random head"):
        run_example("finetune_bert", asp_start_step=0, **settings)
    run_example("finetune_bert", asp_start_step=0.5, **settings)
    teachers = settings["output_dir"].glob("checkpoint-*/asp_teacher.safetensors")
    assert [path.parent.name for path in teachers] == ["checkpoint-4"]


def test_missing_data(settings):
    with pytest.raises(ASPError, match="No such file"):
        run_example("finetune_bert", **settings)
    with pytest.raises(ASPError, match="Give either"):
        run_example("finetune_bert", dataset_name="glue", **settings)


def test_another_table_is_rejected(settings):
    write_data(data := settings["train_file"], pairs=False)
    run_example("finetune_bert", **settings | {"max_steps": 2, "save_steps": 2})
    data.write_text(data.read_text().replace("film", "book"))
    with pytest.raises(ASPError, match="other training data"):
        run_example("finetune_bert", **settings | {"max_steps": 2})


def test_another_vocabulary_is_rejected(settings):
    write_data(settings["train_file"], pairs=False)
    run_example("finetune_bert", **settings | {"max_steps": 2, "save_steps": 2})
    (path := settings["model_name_or_path"] / "vocab.txt").write_text(
        path.read_text().replace("film", "play")
    )
    with pytest.raises(ASPError, match="another base model"):
        run_example("finetune_bert", **settings | {"max_steps": 2})


def test_overwriting_the_base_models_own_folder(settings):
    write_data(settings["train_file"], pairs=False)
    folder = settings["output_dir"] = settings["model_name_or_path"]
    settings |= {"max_steps": 2, "save_steps": 2, "overwrite_output_dir": True, "asp": True}
    assert run_example("finetune_bert", **settings)["asp_pruned_weights"] == 12
    with pytest.raises(ASPError, match=r"would move .*checkpoint-2 away"):
        run_example("finetune_bert", **settings | {"model_name_or_path": folder / "checkpoint-2"})


@pytest.fixture(params=["with architectures", "without"])
def with_head(request):
    def save(settings, **config):
        (model := bert(**config)).save_pretrained(str(folder := settings["model_name_or_path"]))
        if request.param == "without":
            saved = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(saved | {"architectures": None}))
        return model.classifier.weight.numpy()

    return save


def one_still_step(settings, **flags):
    run_example("finetune_bert", **settings | {"max_steps": 1, "learning_rate": 0} | flags)
    return AutoModelForSequenceClassification.from_pretrained(str(settings["output_dir"]))


@pytest.mark.parametrize("labels", [("POSITIVE", "NEGATIVE"), ("positive", "negative"), ("0", "1")])
def test_a_trained_head_keeps_its_weights_and_its_order(labels, settings, with_head):
    head = with_head(settings, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    settings["train_file"].write_text("text\tlabel\ngood\t{}\nbad\t{}\n".format(*labels))
    model = one_still_step(settings)
    assert model.config.id2label == {0: "POSITIVE", 1: "NEGATIVE"}
    np.testing.assert_array_equal(model.classifier.weight.numpy(), head)
    table = scripting.read_labelled_files(*[str(settings["train_file"])] * 2, None, None)
    data = scripting.load_classifier(str(settings["model_name_or_path"]), table)[2]
    assert [example.label for example in data.train] == [0, 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_labels": 1}, "with num_labels 1"),
        ({"id2label": {0: "cat", 1: "dog"}}, "the model has cat, dog"),
    ],
)
def test_a_head_that_does_not_fit_is_replaced_only_on_request(config, message, settings, with_head):
    head = with_head(settings, **config)
    write_data(settings["train_file"], pairs=False)
    with pytest.raises(ASPError, match=f"{message}.*--new_head"):
        one_still_step(settings)
    model = one_still_step(settings, new_head=True)
    assert model.config.id2label == {0: "no", 1: "yes"}
    assert (model.classifier.weight.numpy() != head).all()


@pytest.mark.parametrize("name", ["DistilBertModel", "MPNetModel", "RobertaModel"])
@pytest.mark.slow
@pytest.mark.exhaustive(cases="RobertaModel")
def test_other_families_of_encoders_learn_too(name, settings):
    build(name, initializer_range=0.05, max_position_embeddings=20).save_pretrained(
        str(settings["model_name_or_path"])
    )
    write_data(settings["train_file"], pairs=True)
    assert run_example("finetune_bert", asp=True, asp_retrain_length=0.25, **settings)["eval_accuracy"] == 1
    assert run_command(["verify", str(settings["output_dir"])]) == 0


def predictions(settings):
    header, *lines = (settings["output_dir"] / "predict_results.txt").read_text().splitlines()
    assert header == "index\tprediction" and [line.split("\t")[0] for line in lines] == list(
        map(str, range(len(lines)))
    )
    return [line.split("\t")[1] for line in lines]


def test_a_sparse_regression_from_sts_b_predicts_each_row(settings, tmp_path):
    rows = [
        f'{at}\tnews\t"the film\t{"good " * (at % 3)}{"bad " * (2 - at % 3)}\t{0.5 + 2 * (at % 3)}'
        for at in range(48)
    ]
    settings["train_file"].write_text("\n".join(["index\tgenre\tsentence1\tsentence2\tscore", *rows]))
    (test := tmp_path / "test.tsv").write_text(
        "index\tsentence1\tsentence2\n0\tthe film\tgood good\n1\t\t\n2\tthe film\tbad bad"
    )
    asking = {"do_predict": True, "test_file": test}
    results = run_example(
        "finetune_bert",
        asp=True,
        asp_retrain_length=0.5,
        metric_for_best_model="spearmanr",
        eval_steps=40,
        **settings | asking,
    )
    assert (
        results["eval_pearson"] > 0.9
        and results["eval_spearman_before_pruning"] > 0.9
        and results["asp_pruned_weights"] == 12
    )
    high, _, low = first = list(map(float, predictions(settings)))
    assert high > low
    run_example(
        "finetune_bert",
        model_name_or_path=settings["output_dir"],
        output_dir=settings["output_dir"],
        do_train=False,
        **asking,
    )
    assert list(map(float, predictions(settings))) == first


def test_several_labels_for_a_text(settings, tmp_path):
    kinds = [("good film", "praise;movie"), ("good book", "praise"), ("bad film", "movie"), ("bad book", "")]
    settings["train_file"].write_text("\n".join(["text\tlabels", *map("\t".join, kinds * 12)]))
    results = run_example(
        "finetune_bert", do_predict=True, test_file=settings["train_file"], **settings | {"max_steps": 120}
    )
    assert results["eval_f1"] == 1
    assert list(map(json.loads, predictions(settings)[:4])) == [
        ["movie", "praise"],
        ["praise"],
        ["movie"],
        [],
    ]


def test_early_stopping_by_a_metric_keeps_the_best_model(settings):
    write_data(settings["train_file"], pairs=False)
    stopping = {
        "metric_for_best_model": "matthews_correlation",
        "early_stopping_patience": 8,
        "max_steps": 400,
    }
    results = run_example(
        "finetune_bert",
        do_predict=True,
        test_file=settings["train_file"],
        eval_steps=10,
        **settings | stopping,
    )
    assert (
        results["eval_matthews_correlation"] == results["eval_f1"] == 1
        and predictions(settings) == ["no", "yes"] * 32
    )
    assert not (settings["output_dir"] / "checkpoint-400").exists()
    with pytest.raises(ASPError, match="choose from loss, accuracy, f1"):
        run_example("finetune_bert", metric_for_best_model="pearson", **settings)


def test_a_tagger_with_the_callback_alone(settings):
    random = np.random.default_rng(0)
    tags = {"film": "B-WORK", "book": "B-WORK", "good": "B-VIEW"}
    sentences = [
        "".join(f"{word} X {tags.get(word, 'O')}\n" for word in random.choice(WORDS, 2 + at % 5))
        for at in range(32)
    ]
    settings["train_file"].write_text("-DOCSTART- X O\n\n" + "\n".join(sentences))
    assert run_example("finetune_tagger", report_to="none", **settings | {"max_steps": 30})["eval_f1"] == 1
    assert run_command(["verify", str(settings["output_dir"])]) == 0


def test_a_tagger_reads_a_published_file_and_does_not_resume_on_another(settings):
    sentence = "# sent_id = 1\n1\tthe\tO\t-\n2\tfilm\tB-WORK\tJosé\n3\tgood\tO\t-\n\n"
    settings["train_file"].write_text(sentence * 8, "latin-1")
    settings |= {"report_to": "none", "encoding": "latin-1", "max_steps": 1, "save_steps": 1}
    run_example("finetune_tagger", **settings)
    assert scripting.load_config(settings["output_dir"]).id2label == {0: "B-WORK", 1: "O"}
    for old, new, message in [("WORK", "DRUG", "has id2label"), ("good", "bad", "other training data")]:
        settings["train_file"].write_text(sentence.replace(old, new) * 8, "latin-1")
        with pytest.raises(ASPError, match=message):
            run_example("finetune_tagger", **settings)
    run_example("finetune_tagger", overwrite_output_dir=True, **settings)
    aside = {path.name for path in (settings["output_dir"] / "overwritten").iterdir()}
    assert {"config.json", "checkpoint-3", "asp_results.json"} <= aside


def test_a_taggers_head_is_kept_only_for_its_own_tags(settings, tmp_path):
    def load(name, *tags):
        settings["train_file"].with_suffix(".conll").write_text("".join(f"film {tag}\n" for tag in tags))
        file = str(settings["train_file"].with_suffix(".conll"))
        return scripting.load_tagger(str(name), scripting.read_tagged_files(file, file))

    first, _, _ = load(settings["model_name_or_path"], "B-LOC", "B-PER", "O")
    first.save_pretrained(tmp_path / "tagger")
    head = first.classifier.weight.numpy()
    for tags, ids in [(("O", "B-PER"), (2, 1)), (("2", "0"), (2, 0))]:
        model, _, data = load(tmp_path / "tagger", *tags)
        assert (model.classifier.weight.numpy() == head).all() and data.train[0].label == ids
    assert (load(tmp_path / "tagger", "B-PER", "B-WORK", "O")[0].classifier.weight.numpy() != head).all()
    with pytest.raises(ASPError, match="tags are numbers"):
        load(settings["model_name_or_path"], "0", "1")


@pytest.mark.parametrize("script", ["finetune_bert", "finetune_tagger"])
def test_a_length_that_holds_no_word_is_refused(script, settings):
    with pytest.raises(ASPError, match="max_seq_length must be"):
        run_example(script, **settings | {"max_seq_length": 0})


def test_predictions_spell_each_label_as_the_data_does(settings):
    labels = ["01", "1", "12345678901234567", "12345678901234568", "می\u200cخواهم", "体育\u3000新闻"]
    rows = [f"{word}\t{label}" for word, label in zip(WORDS, labels, strict=True)]
    settings["train_file"].write_text("\n".join(["text\tlabel", *rows * 8]), "utf-8")
    run_example("finetune_bert", do_predict=True, test_file=settings["train_file"], **settings)
    assert predictions(settings) == labels * 8


def test_a_data_set_that_names_its_ids_is_matched_to_a_trained_head_by_name(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    model = bert(id2label=dict(enumerate(["CONTRADICTION", "NEUTRAL", "ENTAILMENT"])))
    model.classifier.bias.set_value(np.float32([0, 0, 50]))
    model.save_pretrained(str(settings["model_name_or_path"]))
    data = datasets.Dataset.from_dict({"text": ["a film"] * 10, "label": [0] * 9 + [2]})
    data = data.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"]))
    for split in ("train", "validation"):
        data.to_parquet(tmp_path / f"nli/{split}.parquet")
    del settings["train_file"], settings["validation_file"]
    settings |= {"dataset_name": tmp_path / "nli", "max_steps": 1, "learning_rate": 0}
    assert run_example("finetune_bert", **settings)["eval_accuracy"] == 0.9


@pytest.mark.parametrize("script", ["finetune_bert", "finetune_tagger"])
def test_a_long_row_is_cut_before_it_is_tokenized(script, settings, monkeypatch):
    rows = {
        "finetune_bert": "text\tlabel\n" + "good film " * 20_000 + "\tyes\nbad\tno\n",
        "finetune_tagger": "good," * 40_000 + " O\n" + "film B-WORK\n" * 20_000,
    }
    settings["train_file"].write_text(rows[script])
    lengths = []
    encode = BertTokenizer.encode

    def measured(tokenizer, text, *args, **kwargs):
        lengths.append(len(text))
        return encode(tokenizer, text, *args, **kwargs)

    monkeypatch.setattr(BertTokenizer, "encode", measured)
    run_example(script, report_to="none", **settings | {"max_steps": 1})
    assert 1000 < max(lengths) < 50_000 and len(lengths) < 1000


def test_a_sparse_model_stays_sparse_unless_asp_is_turned_off(settings, tmp_path):
    write_data(settings["train_file"], False)
    settings |= {"max_steps": 4}
    run_example("finetune_bert", asp=True, asp_pattern="1:4", asp_method="magnitude", **settings)
    before = linears(weights(load_pretrained(settings["output_dir"])[0]))
    for name, flags in {"default": {}, "off": {"asp": False}}.items():
        again = {"model_name_or_path": settings["output_dir"], "output_dir": tmp_path / name}
        run_example("finetune_bert", **settings | again | flags)
        for key, after in linears(weights(load_pretrained(tmp_path / name)[0])).items():
            assert (after != before[key]).any()
            assert np.array_equal(after != 0, before[key] != 0) == (name == "default")


def test_a_reranker_learns_labels_of_0_and_1_by_cross_entropy(settings, capsys):
    model = bert(initializer_range=0.05, num_labels=1, architectures=["BertForSequenceClassification"])
    model.save_pretrained(str(settings["model_name_or_path"]))
    queries = [f"{first} {second}" for first in WORDS[2:] for second in WORDS[2:]]
    rows = [f"{query}\t{word}\t{int(word == 'good')}" for query in queries for word in WORDS[:3]]
    settings["train_file"].write_text("\n".join(["query\tpassage\tlabel", *rows]))
    results = run_example("finetune_bert", asp=True, asp_retrain_length=0.25, **settings)
    assert results["eval_auc"] == results["asp_final_ndcg_at_10"] == 1
    model, tokenizer = load_pretrained(settings["output_dir"])
    # A regression would have pulled these to 1 and 0.
    good, bad = (model(**tokenizer("a the", word, return_tensors="pd")).item() for word in ("good", "bad"))
    assert bad < -1 < 1 < good and model.config.problem_type is None
