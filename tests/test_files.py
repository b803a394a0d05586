import pytest

from paddlenlp_asp import ASPError
from paddlenlp_asp.files import open_text

LEGACY = {
    "cp932": "この映画はとても面白かったです。もう一度見たいと思います。",
    "euc_jp": "この映画はとても面白かったです。もう一度見たいと思います。",
    "iso2022_jp": "この映画はとても面白かったです。もう一度見たいと思います。",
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
    assert f"Reading {path} as " in log.text and "--encoding" in log.text


def test_a_given_encoding_wins_and_is_not_logged(tmp_path, log):
    (path := tmp_path / "a.txt").write_bytes("Ąę".encode("iso8859-2"))
    with open_text(path, "latin2") as file:
        assert file.read() == "Ąę"
    assert not log.text


@pytest.mark.parametrize(("encoding", "message"), [("utf8", "not valid UTF8"), ("hex", "Unknown encoding")])
def test_a_wrong_encoding_is_named(encoding, message, tmp_path):
    (path := tmp_path / "a.txt").write_bytes("café noir".encode("cp1252"))
    with pytest.raises(ASPError, match=message), open_text(path, encoding) as file:
        file.read()


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Größe", "cp1252"), ("很好", "gbk"), ("東京", "shift_jis"), ("품질", "euc_kr"), ("хорошо", "cp1251")],
)
def test_a_short_file_is_never_guessed_at_in_silence(word, encoding, tmp_path, log):
    (path := tmp_path / "a.csv").write_bytes(f"text\na {word} film\n".encode(encoding))
    with open_text(path) as file:
        assert file.read().startswith("text\n") and "--encoding" in log.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("before", [0, 1 << 20])
def test_unicode_is_read_without_a_remark(encoding, before, tmp_path, log):
    (path := tmp_path / "a.txt").write_bytes(
        (text := "a" * before + " GIF89a是一种图像格式").encode(encoding)
    )
    with open_text(path) as file:
        assert file.read() == text and not log.text
