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
