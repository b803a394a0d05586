import csv
import io
import json

import pytest

from paddlenlp_asp import ASPError
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scripting import Example, read_labelled_dataset, read_labelled_files

ROWS = [
    ["good, really; yes", "Positive"],
    ["NA", "negative"],
    ['a "quoted"\nbreak', "positive "],
    ["很好 null", "negative"],
]
EXPECTED = [Example((text,), int("osit" in label)) for text, label in ROWS]


def delimited(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def read_texts(path, **options):
    return list(Text(path).items(**options))


def read(tmp_path, text, suffix=".csv", encoding="utf-8", validation=None, columns=(None, None)):
    paths = [tmp_path / f"{name}{suffix}" for name in ("train", "dev")]
    for path, content in zip(paths, (text, validation or text), strict=True):
        path.write_bytes(content.encode(encoding))
    return read_labelled_files(*map(str, paths), *columns)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("above", [[], [["Reviews", ""], []], [["Reviews, 2024"]], [["Saved", "May"]]])
def test_tables_as_excel_saves_them(above, delimiter, encoding, tmp_path):
    rows = [*above, [" Text", "LABEL "], *ROWS[:2], ["", ""], *ROWS[2:], []]
    data = read(tmp_path, delimited(rows, delimiter), encoding=encoding)
    assert (data.labels, data.train, data.validation) == (["negative", "Positive"], EXPECTED, EXPECTED)


def test_commas_and_apostrophes_in_prose_do_not_choose_the_separator(tmp_path):
    texts = ["it's good, isn't it, 'yes', ok", "no, 'never', it's bad"]
    data = read(tmp_path, f"text;label\n{texts[0]};1\n{texts[1]};0\n")
    assert data.train == [Example((texts[0],), 1), Example((texts[1],), 0)]


def test_json_lines_pairs_and_numbers(tmp_path):
    rows = [{"premise": "a", "hypothesis": "b", "id": 5, "label": label} for label in (10, "2", 2.0)]
    data = read(tmp_path, "\n".join(map(json.dumps, rows)), ".jsonl")
    assert data.labels == ["2", "10"]
    assert data.train == [Example(("a", "b"), label) for label in (1, 0, 0)]


def test_glue_style_tsv_with_stray_quotes(tmp_path):
    data = read(tmp_path, 'sentence\tlabel\n"so he said\t1\nshe said, "no"\t0\n', ".tsv")
    assert [example.texts for example in data.train] == [('"so he said',), ('she said, "no"',)]


def test_stray_quotes_that_pair_up_join_no_rows(tmp_path):
    data = read(tmp_path, 'sentence\tlabel\n"so he said\t1\nno"\t0\n', ".tsv")
    assert data.train == [Example(('"so he said',), 1), Example(('no"',), 0)]


@pytest.mark.parametrize("header", ["text", "Review", "A title\n\n Text "])
@pytest.mark.parametrize("first", ['"good, really"', "good, really"])
def test_one_column_of_texts(header, first, tmp_path):
    (tmp_path / "a.csv").write_text(f'{header}\n{first}\nNA\n\ndull; skip it\n"two\nlines"\n')
    assert read_texts(tmp_path / "a.csv") == [("good, really",), ("NA",), ("dull; skip it",), ("two\nlines",)]


def test_named_columns(tmp_path):
    data = read(tmp_path, "a,b,c,stars\n1,2,3,5\n4,5,6,1\n", columns=(["c", "a"], "stars"))
    assert data.train == [Example(("3", "1"), 1), Example(("6", "4"), 0)]


def test_a_datasets_name(tmp_path):
    for split in ("train", "validation"):
        lines = (json.dumps({"sentence": text, "label": label}) for text, label in ROWS)
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    assert read_labelled_dataset(str(tmp_path), None, None, None).validation == EXPECTED


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("text,label\n", {}, "no examples"),
        ("text\na\n", {}, "no label column among 'text'"),
        ('text,label\n"a",1\n"b" c,0\n', {}, "Line 3 .* quote"),
        ("text,label\na,1\nb,0\nc,#N/A\n", {}, "Line 4 .* no label. It has '#N/A'"),
        ("text,label\na,1\nb,0\nc,1\n,2\n", {}, "Line 5 .* no text"),
        ("text,label\na,1\nb,\n", {}, "Line 3 .* no label"),
        ("text,label\na,1\nb, c,0\n", {}, "Line 3 .* 3 cells"),
        ("text,label\na,1\nb,1.0\n", {}, "only the label"),
        ("a,b,c,label\n1,2,3,4\n", {}, "--text_columns"),
        ("text,text,label\na,b,1\n", {}, "two columns named"),
        ("text,label\na,1\nb,0\n", {"columns": (["txt"], None)}, "Did you mean 'text'"),
        (
            "text,label\na,1\nb,0\n",
            {"validation": "text,label\nc,2\n"},
            "Line 2 of .*dev.csv has the label '2'",
        ),
    ],
)
def test_bad_tables(text, options, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        read(tmp_path, text, **options)


@pytest.mark.parametrize("missing", ["NaN", "nan", "#N/A", "N/A", "NA", "<NA>", "NULL", "#DIV/0!", " "])
def test_a_missing_label_is_never_a_class(missing, tmp_path):
    with pytest.raises(ASPError, match=r"Line 4 of .*train.csv has no label"):
        read(tmp_path, f"text,label\na,good\nb,bad\nc,{missing}\n")


@pytest.mark.parametrize("missing", [', "label": NaN', ', "label": null', ""])
def test_a_missing_label_in_json(missing, tmp_path):
    with pytest.raises(ASPError, match=r"Line 3 of .* has no label"):
        read(
            tmp_path,
            '{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}\n{"text": "c"' + missing + "}",
            ".jsonl",
        )


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_first_row_whose_label_occurs_once_is_an_example(delimiter, tmp_path):
    rows = [
        ["not sure about this one", "mixed"],
        *([f"this is review {at}", "ab"[at % 2]] for at in range(8)),
    ]
    data = read(
        tmp_path,
        delimited(rows, delimiter),
        validation=delimited([["so so", "mixed"], ["fine", "a"]], delimiter),
    )
    assert (data.labels, len(data.train), len(data.validation)) == (["a", "b", "mixed"], 9, 2)


def test_a_header_and_a_title_are_announced(tmp_path, capsys):
    read(tmp_path, "May's reviews\n\ntext,label\na,1\nb,0\n")
    assert (
        """Line 3 is the header. The title above it is skipped: "May's reviews".""" in capsys.readouterr().err
    )


ONE, TWO = '"Well, he said.', 'She said "no" , "twice"'
GLUE = {
    "CoLA": (None, "gj0{at}\t{label}\t{mark}\t{one}", ["0", "1"]),
    "SST-2": ("sentence\tlabel", "{one} \t{label}", ["0", "1"]),
    "MRPC": (
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String",
        "{label}\t70{at}\t80{at}\t{one}\t{two}",
        ["0", "1"],
    ),
    "QQP": (
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate",
        "{at}\t1\t2\t{one}\t{two}\t{label}",
        ["0", "1"],
    ),
    "QNLI": (
        "index\tquestion\tsentence\tlabel",
        "{at}\t{one}\t{two}\t{label}",
        ["entailment", "not_entailment"],
    ),
    "STS-B": (
        "index\tgenre\tfilename\tyear\told_index\tsource1\tsource2\tsentence1\tsentence2\tscore",
        "{at}\tmain-captions\tMSRvid\t2012test\t000{at}\tnone\tnone\t{one}\t{two}\t{label}",
        ["5.000", "3.800"],
    ),
    "MNLI": (
        "index\tpromptID\tpairID\tgenre\tsentence1_parse\tsentence2_parse\tsentence1\tsentence2\tlabel1\tgold_label",
        "{at}\t31\t31n\tslate\t(ROOT (S a))\t(ROOT (S b))\t{one}\t{two}\tneutral\t{label}",
        ["contradiction", "entailment"],
    ),
}


@pytest.mark.parametrize("task", GLUE)
def test_the_files_of_glue(task, tmp_path):
    header, row, labels = GLUE[task]
    rows = [
        row.format(at=at % 3, label=labels[at % 2], mark="*" * (1 - at % 2), one=ONE, two=TWO)
        for at in range(6)
    ]
    (path := tmp_path / "train.tsv").write_text("\n".join(filter(None, [header, *rows])) + "\n")
    data = read_labelled_files(str(path), str(path), None, None, problem_type=None)
    texts, wanted = (ONE, TWO) if "{two}" in row else (ONE,), [5, 3.8] if task == "STS-B" else [0, 1]
    assert data.validation == [Example(texts, label) for label in wanted * 3]


def test_one_odd_label_does_not_turn_classes_into_scores(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\n" + "a,0\nb,1\n" * 9 + "c,0.5")
    with pytest.raises(ASPError, match=r"Line 20 .* --problem_type regression"):
        read_labelled_files(str(path), str(path), None, None, problem_type=None)


@pytest.mark.parametrize("last", ["Total,4", ",4"])
def test_a_row_of_totals_is_no_score(last, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"text,score\na,1.5\nb,2.5\n{last}")
    with pytest.raises(ASPError, match=r"Line 4 .* row of totals"):
        read_labelled_files(str(path), str(path), None, None, problem_type=None)
