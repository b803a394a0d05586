import pytest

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
