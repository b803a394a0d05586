"""Data in any usual form reads as its clean form does, or gets a message that names the cause."""

import bz2
import gzip
import json
import lzma
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from paddlenlp_asp import ASPError
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scripting import Example, read_labelled_files
from paddlenlp_asp.texts import Pairing
from tests.scripting.test_labelled import delimited, read, read_texts

TEXTS = ["a fine, warm film", "dull from start to end", "I loved every minute", "这部 电影 很差"]
RECORDS = [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS)]
EXPECTED = [Example((record["text"],), record["label"]) for record in RECORDS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
HEADERLESS = "".join("{text}\t{label}\n".format(**record) for record in RECORDS)
TABLE = delimited([["text", "label"], *(record.values() for record in RECORDS)]).encode()
FILES = {
    "train.jsonl.gz": gzip.compress(LINES),
    "train.json.bz2": bz2.compress(LINES),
    "train.csv.xz": lzma.compress(TABLE),
    "train": LINES,
    "train.txt": HEADERLESS.encode(),
    "train.tsv": HEADERLESS.encode(),
    "train.csv": TABLE,
    "table.txt": TABLE,
    "part-000.gz": gzip.compress(LINES),
    "train.parquet": None,
}


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)
    else:
        path.write_bytes(FILES[path.name])
    return str(path)


def documents(path):
    return [chunk.text for chunk in Text(str(path)).chunks() if chunk.text]


@pytest.mark.parametrize("name", FILES)
def test_each_format_as_a_corpus_and_as_a_table(name, tmp_path):
    (tmp_path / "README.md").write_text("# My data set")
    file = write(tmp_path / "data" / name)
    assert documents(file) == documents(tmp_path) == TEXTS
    assert read_labelled_files(file, file, None, None).train == EXPECTED
    assert read_texts(tmp_path / "data" / name) == [(text,) for text in TEXTS]


def test_linked_folders_are_read_once_and_other_files_are_named(tmp_path, caplog):
    write(tmp_path / "elsewhere/train.csv")
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "data").symlink_to(tmp_path / "elsewhere")
    (corpus / "loop").symlink_to(corpus)
    (corpus / "more.zst").touch()
    assert documents(corpus) == TEXTS
    assert "not read as part of the corpus: more.zst" in caplog.text
    (corpus / "gone").symlink_to(tmp_path / "gone")
    with pytest.raises(ASPError, match="gone, which does not exist"):
        documents(corpus)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.jsonl.zst", b"(\xb5/\xfd", "Cannot read .*zst. Unpack it"),
        ("train.jsonl.gz", FILES["train.jsonl.gz"][:-20], "cut short"),
        ("wiki.train.raw", b"Some text", "Cannot read .*raw. .* suffix"),
        ("train.jsonl.bz2", b"BZh9 damaged", "Cannot decompress"),
        ("train.parquet", b"PAR1", "as Parquet"),
        ("train.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_readme_never_stands_in_for_unreadable_data(name, content, message, tmp_path):
    (tmp_path / "README.md").write_text("# My data set")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ASPError, match=message):
        documents(tmp_path)


@pytest.mark.parametrize(
    ("header", "row", "chosen"),
    [
        ("qid,label,text_a", "{index},{label},{text}", "'text_a', and the label from 'label'"),
        ("序号,文本,标签", "{index},{text},{label}", "'文本', and the label from '标签'"),
        ("review,stars,label", "{text},{index},{label}", "'review', and the label from 'label'"),
        ("date,review,label", "2024-05-0{index},{text},{label}", "'review', and the label from 'label'"),
        (
            "content,label,label_text",
            "{text},{label},very good {index}",
            "'content', and the label from 'label'",
        ),
        ("", "{index}\t{label}\t{text}", "column 3, and the label from column 2"),
        ("", "{label}\t{text}", "column 2, and the label from column 1"),
    ],
)
def test_ids_and_numbers_are_no_text(header, row, chosen, tmp_path, capsys):
    separator = "," if header else "\t"
    cells = [
        [cell.format(index=at, **one) for cell in row.split(separator)] for at, one in enumerate(RECORDS)
    ]
    assert read(tmp_path, f"{header}\n{delimited(cells, separator)}").train == EXPECTED
    assert f"the text comes from {chosen}." in capsys.readouterr().err


def test_a_doubtful_column_is_asked_about(tmp_path):
    rows = [
        [user, *record.values()]
        for user, record in zip(["Al Wu", "Bo Li", "Cy Ho", "Di Ng"], RECORDS, strict=True)
    ]
    with pytest.raises(ASPError, match=r"no clear text among 'user', 'review', 'label'.* --text_columns"):
        read(tmp_path, delimited([["user", "review", "label"], *rows]))


def with_labels(labels):
    return delimited([["text", "label"], *([f"text {at}", label] for at, label in enumerate(labels))])


def test_labels_in_any_unicode_form_are_one_class(tmp_path):
    labels = ["café", unicodedata.normalize("NFD", "café"), "\u200bCAFÉ", "ｔｅａ", "tea"]
    assert [example.label for example in read(tmp_path, with_labels(labels)).train] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 0, 1, "unsure"], "Line 6 .* among labels that are numbers"),
        (["[0, 1]", "[1]"], "Line 2 .* a list"),
        (["sport", "news", "sport,news"], "Line 4 .* a list"),
        (["a,b", "c,d", "a,c"], "Line 2 .* a list"),
        ([0, 1, "0 1"], "Line 4 .* a list"),
        ([1, 3.8, 2.25], "Line 3 .* regression"),
        (range(100, 150), "regression"),
    ],
)
def test_what_is_no_class_is_rejected(labels, message, tmp_path):
    with pytest.raises(ASPError, match=message):
        read(tmp_path, with_labels(labels))


def test_a_headerless_table_from_a_spreadsheet(tmp_path):
    assert read(tmp_path, HEADERLESS.replace("\n", "\t\r\n"), ".tsv").train == EXPECTED
    with pytest.raises(ASPError, match=r"Line 5 .* totals"):
        read(tmp_path, f"{HEADERLESS}Total\t2\n", ".tsv")


@pytest.mark.parametrize("labels", [[*range(40), *range(30)], ["[POS]", "[NEG]"], [0, 1, 0, 1, "4+"]])
def test_unusual_classes_are_classes(labels, tmp_path):
    assert len(read(tmp_path, with_labels(labels)).labels) == len(set(labels))


@pytest.mark.parametrize(
    "labels", [["neutral", "good", "bad", "good"], ["other", "target", "target", "other"]]
)
def test_a_headerless_table_with_words_as_labels(labels, tmp_path):
    rows = [f"this is review number {at}\t{label}\n" for at, label in enumerate(labels)]
    data = read(tmp_path, "".join(rows), ".tsv", validation=f"so so\t{labels[0]}\nfine\t{labels[1]}\n")
    assert [data.labels[example.label] for example in data.train + data.validation] == labels + labels[:2]


def test_prose_stays_prose_beside_a_listing_or_with_speakers(tmp_path):
    (tmp_path / "play.txt").write_text(play := "Al:\tHello there\nBo:\tGood day\nAl:\tIs it?\n")
    (tmp_path / "metadata.csv").write_text("n,size\n1,20\n")
    assert documents(tmp_path) == [play]


def test_a_spreadsheet_is_named(tmp_path):
    with pytest.raises(ASPError, match=r"is a spreadsheet.*CSV"):
        read(tmp_path, "PK\3\4", ".xlsx")


QUERIES, PASSAGES = ["what is sparsity"] * 4, [f"a passage about it, number {word}" for word in "abcd"]


@pytest.mark.parametrize("pairing", [Pairing.PAIR, Pairing.EITHER])
@pytest.mark.parametrize("names", ["query,passage", "query,text", "Question,Context", "text_a,text_b"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_query_comes_with_its_passage_and_before_it(names, step, pairing, tmp_path):
    rows = [names.split(","), *zip(QUERIES, PASSAGES, strict=True)]
    (path := tmp_path / "pairs.csv").write_text(
        delimited([[at, *row[::step]] for at, row in zip(["id", *"1234"], rows, strict=True)])
    )
    assert read_texts(path, pairing=pairing) == rows[1:]


def test_a_reranker_loses_no_column_of_text_whatever_its_heading():
    rows = [
        {"text": passage, "user_query": query, "score": 1}
        for query, passage in zip(QUERIES, PASSAGES, strict=True)
    ]
    assert read_texts(rows, pairing=Pairing.PAIR) == list(zip(QUERIES, PASSAGES, strict=True))
    assert read_texts(rows, pairing=Pairing.EITHER) == [(passage,) for passage in PASSAGES]
    with pytest.raises(ASPError, match="--text_columns"):
        read_texts([row | {"note": "some words"} for row in rows], pairing=Pairing.PAIR)


def test_a_quote_far_into_a_tsv_file_is_read_as_the_file_means_it(tmp_path):
    start = "sentence\tlabel\n" + "a plain row\t1\n" * 1000
    for end, texts in [('"so he\t1\nsaid"\t0\n', ['"so he', 'said"']), ('"a ""b""\nc"\t1\n', ['a "b"\nc'])]:
        (path := tmp_path / "a.tsv").write_text(start + end)
        assert read_texts(path)[1000:] == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("header", "row", "options", "wanted"),
    [
        ("", "what is it\tpassage number {}", {"pairing": Pairing.PAIR}, ("what is it", "passage number 0")),
        (
            "query,doc,text",
            "what is it,{0},passage {0} here",
            {"pairing": Pairing.PAIR},
            ("what is it", "passage 0 here"),
        ),
        ("text,query", "a fine film {},NO_QUERY", {"pairing": Pairing.EITHER}, ("a fine film 0",)),
        ("review", "Well, film {}", {}, ("Well, film 0",)),
    ],
)
def test_the_cells_count_as_well_as_the_headings(header, row, options, wanted, tmp_path):
    (path := tmp_path / "a.tsv").write_text("\n".join([header, *map(row.format, range(20))]))
    assert read_texts(path, **options)[0] == wanted


def test_a_title_is_not_taken_for_the_passage_beside_other_text():
    with pytest.raises(ASPError, match="--text_columns"):
        read_texts(
            [{"query": "what is it", "title": "a title", "body": "a long passage"}], pairing=Pairing.PAIR
        )


@pytest.mark.parametrize("heading", ["Review Text", "What did you think?", "keyword"])
def test_any_heading_can_be_named(heading, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"{heading}\nred hat\ntarget\nshoes\n")
    assert list(Text(path, columns=heading).items()) == [("red hat",), ("target",), ("shoes",)]


def test_bytes_are_text():
    assert read_texts([{"text": "naïve".encode()}]) == [("naïve",)]
