"""Labels keep their spelling and their rows, and published files of tagged words read right."""

import json
import time

import datasets
import numpy as np
import pytest
from paddlenlp.trainer import EvalPrediction
from paddlenlp.transformers import BertConfig
from scipy import stats
from sklearn import metrics

from paddlenlp_asp import ASPError
from paddlenlp_asp.data.labels import Example, read_labelled_files, read_tagged_files, read_unlabelled
from paddlenlp_asp.scripting.problems import PROBLEMS
from tests.data.test_formats import with_labels
from tests.scripting.test_labelled import read, read_texts


def written(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    return str(tmp_path / name)


def head(*names):
    return BertConfig(id2label=dict(enumerate(names)))


def names_of(data):
    return [data.labels[example.label] for example in data.train]


@pytest.mark.parametrize(
    "labels",
    [
        ["01", "1", "001"],
        ["12345678901234567", "12345678901234568"],
        ["1_12", "11_2"],
        ["2e1", "20"],
        ["0.0", "1.0"],
    ],
)
def test_labels_keep_their_spelling_and_stay_apart(labels, tmp_path):
    assert names_of(read(tmp_path, with_labels(labels * 2))) == labels * 2


def test_spellings_that_count_as_one_label_are_named_unless_the_head_has_both(tmp_path, capsys):
    data = read(tmp_path, with_labels(["a", "A", "b"]))
    assert names_of(data) == ["a", "a", "b"]
    assert "the label 'A' counts as 'a'" in capsys.readouterr().err
    assert names_of(data.for_head(head("A", "b", "a"))) == ["a", "A", "b"]


@pytest.mark.parametrize(("labels", "slip"), [(["good", "bad"], "good."), (["0", "1"], "01")])
def test_a_slip_beside_a_common_label_is_no_class(labels, slip, tmp_path):
    with pytest.raises(ASPError, match=f"Line 14 .* has the label '{slip}', and many have"):
        read(tmp_path, with_labels([*labels * 6, slip]))


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["POS", "NEG"], ["NEG", "POS"]),
        (["LABEL_0", "LABEL_1"], ["LABEL_0", "LABEL_1"]),
        (["negative", "positive"], ["negative", "positive"]),
    ],
)
def test_named_ids_go_by_name_and_else_by_id(names, wanted, tmp_path):
    table = datasets.Dataset.from_dict({"text": ["dull", "fine"], "label": [0, 1]})
    table.cast_column("label", datasets.ClassLabel(names=["neg", "pos"])).to_parquet(tmp_path / "a.parquet")
    data = read_labelled_files(*[str(tmp_path / "a.parquet")] * 2, None, None)
    assert names_of(data) == ["neg", "pos"]
    assert names_of(data.for_head(head(*names))) == wanted
    # One name shows that the order is another, so the ids would be wrong.
    with pytest.raises(ASPError, match=r"Row 2 .* has the label 'pos', and the model has good, neg"):
        data.for_head(head("good", "neg"))


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (["[0, 1]", "[1]", "[0]"], [(0, 1), (1,), (0,)]),
        (["[0, 1]", "[1, 1]", "[0, 0]"], [(1,), (0, 1), ()]),
        (["0 0 1", "1 0 1"], [(2,), (0, 2)]),
    ],
)
def test_flags_and_lists_of_ids(labels, wanted, tmp_path):
    file = written(tmp_path, "a.csv", with_labels(labels))
    assert [
        example.label for example in read_labelled_files(file, file, None, None, None, None).train
    ] == wanted


def test_a_row_without_its_flags_is_an_error(tmp_path):
    file = written(tmp_path, "a.csv", with_labels(["[0, 1, 0]", "[1, 1, 0]", "[1]"]))
    with pytest.raises(ASPError, match=r"Line 4 .* has 1 labels of 0 or 1, and there are 3 classes"):
        read_labelled_files(file, file, None, None, problem_type=None)


def test_scores_with_a_decimal_comma(tmp_path):
    content = "text;score\na;1\nb;2\nc;1,2\nd;2,1\ne;0,125\nf;−1,5\n"
    file = written(tmp_path, "a.csv", content)
    data = read_labelled_files(file, file, None, None, problem_type=None)
    assert [example.label for example in data.train] == [1, 2, 1.2, 2.1, 0.125, -1.5]
    written(tmp_path, "a.csv", content + "g;1,250\n")
    with pytest.raises(ASPError, match=r"Line 8 .* '1,250', which is not a number"):
        read_labelled_files(file, file, None, None, problem_type=None)


def test_the_time_to_read_lists_is_linear(tmp_path):
    random = np.random.default_rng(0)
    labels = [",".join(f"tag{at}" for at in random.choice(100, 3, replace=False)) for _ in range(8000)]
    file = written(tmp_path, "a.csv", with_labels(labels))
    began = time.process_time()
    assert len(read_labelled_files(file, file, None, None, problem_type=None).labels) == 100
    # Comparing each label with each other takes a minute.
    assert time.process_time() - began < 10


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "这部电影真的很好看\n剧情太差了\n", ["这部电影真的很好看", "剧情太差了"]),
        ("a.txt", "great\n\nbad\n", ["great", "bad"]),
        ("a.txt", "good, really\nbad, truly\n", ["good, really", "bad, truly"]),
        ("a.csv", 'text\nfine\n""\ntext\n\ndull\n', ["fine", "", "text", "dull"]),
        ("a.csv", "text,label\nfine,1\n,\ndull,0\n", ["fine", "", "dull"]),
        ("a.jsonl", '{"text": "fine"}\n{"text": null}\n{"text": "dull"}', ["fine", "", "dull"]),
    ],
)
def test_each_row_of_a_test_file_is_read(name, content, texts, tmp_path):
    assert read_unlabelled(written(tmp_path, name, content), None, (), None) == [(text,) for text in texts]


def test_a_table_in_a_text_file_keeps_its_own_header(tmp_path):
    file = written(tmp_path, "a.txt", "left\tright\nthis is a film\tthat is a book\n")
    assert read_unlabelled(file, None, (), None) == [("this is a film", "that is a book")]


def test_a_text_file_of_quoted_texts_and_labels_is_a_table(tmp_path):
    data = read(tmp_path, '"good, it really is",1\n"bad, it truly is",0\n', ".txt")
    assert [example.texts for example in data.train] == [("good, it really is",), ("bad, it truly is",)]


def test_a_first_line_that_may_be_a_text_is_not_dropped(tmp_path):
    file = written(tmp_path, "a.csv", "great\nbad\n")
    with pytest.raises(ASPError, match="'great', which may be a header or a text"):
        read_unlabelled(file, None, (), None)
    assert read_unlabelled(file, None, ["great"], None) == [("bad",)]


QUESTIONS = [{"question": f"what is {word}", "answers": []} for word in "ab"]
RECORDS = [{"text": "a film"}, {"text": "a book"}]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([{"data": [{"paragraphs": [{"context": "it is so", "qas": QUESTIONS}]}]}], [("it is so",)] * 2),
        ([RECORDS], [("a film",), ("a book",)]),
        (RECORDS, [("a film",), ("a book",)]),
        ([["a film", "a book"]], [("a film",), ("a book",)]),
    ],
    ids=["SQuAD", "a list", "objects", "strings"],
)
def test_json_reads_the_same_with_any_indent(values, texts, indent, tmp_path):
    file = written(tmp_path, "a.json", "\n".join(json.dumps(value, indent=indent) for value in values))
    assert [row[-1:] for row in read_texts(file)] == texts


SENTENCES = [
    [("#", "O"), ("José", "B-PER"), ("#1", "O")],
    [("#tag", "B-ORG"), ("2", "O")],
    [("a", "O"), ("b", "O")],
]
LAYOUTS = {
    "plain": ("", "{word} {tag}"),
    "CoNLL-2003": ("-DOCSTART- -X- -X- O\n\n", "{word} NN B-NP {tag}"),
    "comments": ("# sent_id = 1\n# text = O a b\n# newdoc\n", "{word}\t{tag}"),
    "MultiCoNER": ("# id 7f\tdomain=en\n", "{word} _ _ {tag}"),
    "Universal NER": ("# sent_id = 1\n", "{number}\t{word}\t{tag}\t-\tnote"),
    "GermEval": ("#\thttp://example.org\t[2009-10-17]\n", "{number}\t{word}\t{tag}\tO"),
    "MIT Movie": ("", "{tag}\t{word}"),
    "a header": ("Token\tLabel\n", "{word}\t{tag}"),
    "notes": ("", "{word}\t{tag}\t0.5"),
}


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv", "a.char"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tagged_files_as_they_are_published(layout, name, tmp_path):
    above, line = LAYOUTS[layout]
    blocks = [
        above + "\n".join(line.format(number=at, word=word, tag=tag) for at, (word, tag) in enumerate(one, 1))
        for one in SENTENCES
    ]
    file = written(tmp_path, name, "\n\n".join(blocks))
    data = read_tagged_files(file, file)
    assert data.labels == ["B-ORG", "B-PER", "O"]
    assert [example.label for example in data.train] == [(2, 1, 2), (0, 2), (2, 2)]
    assert (
        [example.texts for example in data.train]
        == read_texts(file)
        == [("# José #1",), ("#tag 2",), ("a b",)]
    )


def test_a_short_validation_file_lists_ids_as_the_training_file_does(tmp_path):
    def rows(*labels):
        return "\n".join(json.dumps({"text": "a film", "label": label}) for label in labels)

    files = written(tmp_path, "a.jsonl", rows([0, 2], [1], [2])), written(tmp_path, "b.jsonl", rows([0, 1]))
    data = read_labelled_files(*files, None, None, problem_type="multi_label_classification")
    assert data.validation[0].label == (0, 1)


def test_a_line_for_a_range_of_words_is_no_word(tmp_path):
    file = written(tmp_path, "a.conll", "1-2\tdel\t_\n1\tde\tO\n2\tel\tO\n3\tPerú\tB-LOC\n")
    data = read_tagged_files(file, file)
    assert (data.labels, data.train[0].texts) == (["B-LOC", "O"], ("de el Perú",))


def test_a_tagger_learns_from_a_table_too(tmp_path):
    files = [
        written(tmp_path, "a.jsonl", json.dumps({"tokens": ["in", "New York"], "ner_tags": ["O", "B-LOC"]})),
        written(tmp_path, "a.tsv", "text\ttags\nin NewYork\tO B-LOC\n"),
    ]
    data = read_tagged_files(*files)
    assert data.train == data.validation == [Example(("in NewYork",), (1, 0))]


def test_ids_that_look_like_tags_leave_a_table_a_table(tmp_path):
    file = written(
        tmp_path, "a.tsv", "".join(f"film number {at} here\tS-{at}\t{at % 2}\n" for at in range(8))
    )
    assert read_texts(file)[0] == ("film number 0 here",)


def test_tags_that_are_no_entities_and_words_that_are_spaces(tmp_path):
    file = written(tmp_path, "a.txt", "北 Ng\n\u3000 w\n京 ng\n")
    data = read_tagged_files(file, file)
    assert (data.labels, data.train[0].texts, data.train[0].label) == (
        ["Ng", "ng", "w"],
        ("北 _ 京",),
        (0, 2, 1),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no CoNLL file"),
        ("a O\nb\nc O\n", "Line 2 "),
        ("1\ta\ta\tDET\t_\n2\tb\tb\tNOUN\t_\n", "No column"),
    ],
)
def test_bad_tagged_files(content, message, tmp_path):
    file = written(tmp_path, "a.conll", content)
    with pytest.raises(ASPError, match=message):
        read_tagged_files(file, file)


def test_the_scripts_metrics_are_those_of_scikit_learn():
    random = np.random.default_rng(0)

    def measured(kind, labels, logits):
        problem = PROBLEMS[kind](["a"] * logits.shape[1])
        return pytest.approx(list(problem.metrics(EvalPrediction(logits, labels)).values()), abs=1e-6)

    for count, average in [(2, "binary"), (5, "macro")]:
        labels = random.integers(min(count, 4), size=50)
        logits = random.normal(size=(50, count))
        pair = labels, logits.argmax(1)
        wanted = [metrics.accuracy_score(*pair), metrics.f1_score(*pair, average=average)]
        assert [*wanted, metrics.matthews_corrcoef(*pair)] == measured(
            "single_label_classification", labels, logits
        )
    flags = random.integers(2, size=(50, 3)).astype("float32")
    logits = random.normal(size=(50, 3))
    wanted = [metrics.f1_score(flags, logits > 0, average="micro"), metrics.accuracy_score(flags, logits > 0)]
    assert wanted == measured("multi_label_classification", flags, logits)
    pair = random.normal(size=(2, 50))
    wanted = [stats.pearsonr(*pair)[0], stats.spearmanr(*pair)[0], metrics.mean_squared_error(*pair)]
    assert wanted == measured("regression", pair[0], pair[1][:, None])
