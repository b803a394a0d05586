import pytest

from paddlenlp_asp import ASPError
from paddlenlp_asp.files import open_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("text,label\nit’s good,1\n", "cp1252"),
        ("text,label\nnaïve café,1\n", "cp1252"),
        ("text,label\n好,1\n差,0\n", "gb18030"),
        ("文本,標籤\n這部電影很好看,1\n", "gb18030"),
        ("text\tlabel\n" + "a good film\t正面\na bad film\t负面\n" * 3, "gbk"),
        ("句子\t类别\n" + "The quick brown fox jumps over the lazy dog.\t1\n" * 3, "gbk"),
        ("first line\nGIF89a是一种图像格式\n", "utf-8"),
    ],
)
def test_a_short_file_in_a_legacy_encoding(text, encoding, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    with open_text(tmp_path / "a.csv") as file:
        assert file.read() == text


def test_one_line_longer_than_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("paddlenlp_asp.files._SAMPLE_BYTES", 101)
    text = "这部电影很好看。" * 20
    (tmp_path / "a.txt").write_bytes(text.encode("gb18030"))
    with open_text(tmp_path / "a.txt") as file:
        assert file.read() == text


def test_damaged_utf_8_is_not_taken_for_a_legacy_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("it’s good\n".encode() * 9 + b"caf\xe9 noir\n")
    with pytest.raises(ASPError, match="UTF-8 text, but line 10"), open_text(tmp_path / "a.txt"):
        pass


LEGACY = {
    "cp932": "この映画はとても面白かったです。もう一度見たいと思います。",
    "euc_jp": "この映画はとても面白かったです。もう一度見たいと思います。",
    "iso2022_jp": "この映画はとても面白かったです。もう一度見たいと思います。",
    "iso8859-2": "Ten film był naprawdę świetny, chętnie obejrzę go jeszcze raz. Zażółć gęślą jaźń.",
    "cp949": "이 영화는 정말 재미있었습니다. 다시 한번 보고 싶어요.",
    "cp1250": "Ten film był naprawdę świetny, chętnie obejrzę go jeszcze raz. Zażółć gęślą jaźń.",
    "cp1251": "Этот фильм был очень интересным, я хочу посмотреть его ещё раз.",
}


@pytest.mark.parametrize("encoding", LEGACY)
def test_other_languages_are_detected_and_logged(encoding, tmp_path, log):
    text = f"text,label\n{LEGACY[encoding]},1\n"
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    with open_text(path) as file:
        assert file.read() == text
    assert f"Reading {path} as " in log.text


def test_a_given_encoding_wins_and_is_not_logged(tmp_path, log):
    (path := tmp_path / "a.txt").write_bytes("Ąę".encode("iso8859-2"))
    with open_text(path, "latin2") as file:
        assert file.read() == "Ąę"
    assert not log.text


@pytest.mark.parametrize(("encoding", "message"), [("utf8", "not valid UTF-8"), ("hex", "Unknown encoding")])
def test_a_wrong_encoding_is_named(encoding, message, tmp_path):
    (path := tmp_path / "a.txt").write_bytes("café noir".encode("cp1252"))
    with pytest.raises(ASPError, match=message), open_text(path, encoding) as file:
        file.read()
