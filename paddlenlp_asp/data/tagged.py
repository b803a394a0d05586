"""Files in the style of CoNLL: a line for each word and its tag, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import median_low

from ..errors import ASPError, tell_once
from ..files import Json, open_text
from .delimited import first_lines

_ENTITY_TAG = re.compile(r"O|[BIESLUMW][-_]\S+|\S+-[BIESLUMW]")
_WORD_NUMBER = re.compile(r"[\d.-]+")
# A line that is no word: the start of a document, or a header such as `token label`.
_NO_WORD = re.compile(r"-DOCSTART-|(?i:(word|token)s?\s.*\b(ner_?)?(tag|label)s?\s*$)")

Column = tuple[str, ...]


def holds_tagged_words(lines: list[str]) -> bool:
    """Return whether the first lines of a file have a column of entity tags."""
    return any(map(_has_only_tags, _columns_in(lines)))


def read_sentences(path: Path, encoding: str | None) -> Iterator[tuple[int, Json]]:
    """Yield the number of each sentence's first line, and its `tokens`, `tags` and `text`."""
    columns = _columns_in(first_lines(path, encoding))
    word_column, tag_column = _layout(columns, path)
    words: list[str] = []
    tags: list[str] = []
    with open_text(path, encoding) as file:
        for number, line in enumerate(chain(file, [""]), 1):
            cells = _cells_in(line)
            if not cells:
                if words:
                    yield number - len(words), with_text({"tokens": words, "tags": tags})
                words = []
                tags = []
                continue
            has_usual_width = len(cells) == len(columns)
            tag = cells[tag_column] if has_usual_width else cells[-1]
            # A sentence may also start with the word `#` or a hashtag, but that has a tag.
            has_tag = has_usual_width and (_ENTITY_TAG.fullmatch(tag) or tag in columns[tag_column])
            if line.startswith("#") and not (words or has_tag):
                continue
            if not has_usual_width and (len(cells) < word_column + 2 or tag_column < len(columns) - 1):
                raise ASPError(
                    f"Line {number} of {path} has {len(cells)} columns, and the others have {len(columns)}."
                )
            if 0 < word_column < tag_column and not cells[0].isdecimal():
                # CoNLL-U gives `del` the number `1-2`, above the lines of its words `de` and `el`.
                continue
            words.append(cells[word_column])
            tags.append(tag)


def with_text(record: Json) -> Json:
    """Give a record that has only a list of words, as a tagger's data does, their text too."""
    words = record.get("tokens") or record.get("words")
    if "text" in record or not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        return record
    return record | {"text": " ".join("".join(word.split()) or "_" for word in words)}


def _layout(columns: list[Column], path: Path) -> tuple[int, int]:
    """Return the index of the column of words, and that of the column of tags."""
    if len(columns) < 2:
        raise ASPError(f"{path} is no CoNLL file: each line needs a word and its tag.")
    if _has_only_tags(columns[0]):
        return 1, 0
    if len(columns) == 2:
        return 0, 1
    is_numbered = all(map(_WORD_NUMBER.fullmatch, columns[0]))
    word_column = int(is_numbered)
    others = range(word_column + 1, len(columns))
    candidates = [index for index in others if _share_of_tags(columns[index]) > 0.5]
    if not candidates:
        if is_numbered and len(others) > 1:
            raise ASPError(f"No column of {path} has entity tags. Keep only the words and their tags in it.")
        candidates = [others[-1]]
    # CoNLL-2003 has its chunks before its entities. Numbered files have nested entities or notes after them.
    tag_column = candidates[0] if is_numbered else candidates[-1]
    tell_once(f"In {path}, the word is in column {word_column + 1}, and its tag in column {tag_column + 1}.")
    return word_column, tag_column


def _columns_in(lines: list[str]) -> list[Column]:
    """Return the columns that most of these lines have, without the lines that may be comments."""
    rows = [_cells_in(line) for line in lines if not (line.startswith("#") or _NO_WORD.match(line))]
    width = median_low(map(len, rows or [[]]))
    return list(islice(zip_longest(*rows, fillvalue=""), width))


def _cells_in(line: str) -> list[str]:
    """Split a line. One that ends a sentence has no cells."""
    if line.isspace() or _NO_WORD.match(line):
        return []
    if "\t" in line.strip():
        return [cell.strip() for cell in line.rstrip().split("\t")]
    cells = line.split()
    # Files that tag each character also tag the spaces.
    return ["", *cells] if len(cells) == 1 and line[0].isspace() else cells


def _has_only_tags(column: Column) -> bool:
    # Without an `O`, they could be a table's ids, such as `S-12`.
    return "O" in column and len(column) > 1 and _share_of_tags(column) == 1


def _share_of_tags(column: Column) -> float:
    return len(list(filter(_ENTITY_TAG.fullmatch, column))) / len(column)
