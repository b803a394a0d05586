import json
import tracemalloc

import numpy as np
import pytest
from paddlenlp.data import indexed_dataset

from paddlenlp_asp import ASPError
from paddlenlp_asp.data.text import Text
from paddlenlp_asp.scripting import Corpus

TEXT = "".join(f"Line {i}: 稀疏训练 keeps  two of four.\n\n    x = {i} ** 2\n" for i in range(400))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "a.txt").write_text(TEXT, encoding="utf-8")
    return Corpus(str(folder / "a.txt")).build_tokenizer(400, folder)


def ids_of(path, tokenizer):
    windows = Corpus(str(path)).split("1", 1, tokenizer, 400, path.parent / ".cache")[0]
    return [*inputs(windows), int(windows[len(windows) - 1]["labels"][0])]


def inputs(windows):
    return [int(token) for index in range(len(windows)) for token in windows[index]["input_ids"]]


def npy(prefix, ids):
    np.save(f"{prefix}_ids.npy", np.array(ids, np.uint16))
    np.savez(f"{prefix}_idx.npz", lens=[len(ids)], docs=[0, 1])
    return str(prefix)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_text_is_tokenized_completely_however_it_was_saved(encoding, tokenizer, tmp_path):
    path = tmp_path / "my corpus.txt"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    ids = ids_of(path, tokenizer)
    assert ids == [*tokenizer.sp_model.encode(TEXT), tokenizer.eos_token_id]
    assert tokenizer.sp_model.decode(ids) == TEXT


def test_json_lines_are_documents_and_the_cache_follows_the_file(tokenizer, tmp_path):
    path = tmp_path / "a.jsonl"
    for texts in (["two", "of\nfour"], ["changed"]):
        path.write_text("\n\n".join(json.dumps({"text": text}) for text in [*texts, " ", None]))
        expected = [i for text in texts for i in [*tokenizer.sp_model.encode(text), tokenizer.eos_token_id]]
        assert ids_of(path, tokenizer) == expected


def test_a_long_record_and_blank_space_come_in_chunks(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXT}))
    chunks = list(Text(str(tmp_path / "a.jsonl")).chunks())
    assert "".join(chunk.text for chunk in chunks) == TEXT
    assert [chunk.ends_document for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    (tmp_path / "a.txt").write_text("\n" * 10**6 + "a")
    assert max(len(chunk.text) for chunk in Text(str(tmp_path)).chunks()) <= 1 << 15


@pytest.mark.parametrize("kind", ["mmap", "lazy", "npy"])
def test_preprocessed_data_by_folder_prefix_or_file(kind, tmp_path):
    prefix = tmp_path / "data"
    if kind == "npy":
        npy(prefix, range(101))
    else:
        builder = indexed_dataset.make_builder(f"{prefix}.bin", kind, np.int32)
        for document in (range(40), range(40, 101)):
            builder.add_item(list(document))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
    for name in (tmp_path, prefix, *tmp_path.iterdir()):
        parts = Corpus(str(name)).split("8,1,1", 10, None, 101, tmp_path)
        assert [inputs(part) for part in parts] == [
            list(range(80)),
            list(range(80, 90)),
            list(range(90, 100)),
        ]
        assert parts[2][0]["labels"].tolist() == list(range(91, 101))
    data = next(path for path in tmp_path.iterdir() if path.suffix in (".bin", ".npy"))
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(ASPError, match="Cannot read the token ids"):
        Corpus(str(prefix))


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 100])
def test_each_epoch_is_a_new_permutation(size, tmp_path):
    train, _, _ = Corpus(npy(tmp_path / "a", range(size + 1))).split("1", 1, None, 200, tmp_path)
    order = inputs(train.shuffled(2 * size, seed=1))
    assert sorted(order[:size]) == sorted(order[size:]) == list(range(size))
    assert inputs(train.shuffled(size, seed=1)) == order[:size]
    if size > 10:
        assert order[size:] != order[:size] != inputs(train.shuffled(size, seed=2))


def test_weights_mix_the_sources(tmp_path):
    first, second = npy(tmp_path / "a", range(11)), npy(tmp_path / "b", range(100, 191))
    train, _, _ = Corpus(f"7 {first} 3 {second}").split("1", 1, None, 200, tmp_path)
    drawn = inputs(train.shuffled(300, seed=0))
    assert sum(token < 100 for token in drawn) == 210
    assert set(drawn) == {*range(10), *range(100, 190)}


def test_memory_does_not_grow_with_the_corpus(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.scripting.corpus._CHECKED_TOKENS", 1 << 10)
    monkeypatch.setattr("paddlenlp_asp.files._SAMPLE_BYTES", 1 << 13)
    peaks = []
    for copies in (3, 9):
        path = tmp_path / f"{copies}.txt"
        path.write_text(TEXT * copies, encoding="utf-8")
        tracemalloc.start()
        train, _, _ = Corpus(str(path)).split("1", 4, tokenizer, 400, tmp_path)
        assert len(train.shuffled(10**9, seed=0)[10**8]["labels"]) == 4
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "corpus is empty"),
        ("a.txt", b" \n\n", "corpus is empty"),
        ("a.txt", b"too short", "too small for its split"),
        ("a.txt", b"\x00\x01\xff", "not text"),
        ("a.png", b"", "corpus is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "Line 2 of .*a.jsonl is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"content": "a"}', "Line 2 .* no 'text', only: content"),
        ("a.json", b'{\n"text": "a",}', "not valid JSON: .* line 2"),
        ("a_ids.npy", b"\x93NUMPY\x01\x00\x02\x00{\n", "Cannot read the token ids"),
        ("a.idx", b"MMIDIDX", "Cannot read the token ids at .*a"),
    ],
)
def test_bad_corpora(name, content, message, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ASPError, match=message):
        Corpus(str(tmp_path)).split("9,1", 16, tokenizer, 400, tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*partial*"))


def test_bad_settings(tmp_path):
    corpus = Corpus(npy(tmp_path / "a", range(100)))
    with pytest.raises(ASPError, match="vocab_size is 50"):
        corpus.split("1", 4, None, 50, tmp_path)
    with pytest.raises(ASPError, match="split must be"):
        corpus.split("most", 4, None, 100, tmp_path)
    with pytest.raises(ASPError, match="No such file"):
        Corpus(str(tmp_path / "nowhere"))
