"""A user's text, whatever its form: a file, a folder, a list or a data set. It is never held in memory."""

import copy
import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..errors import ASPError
from ..files import open_text, user_path
from ..storage.digest import digest_of_files
from ..texts import Chat, Chunk, Item, Pairing
from .chats import holds_chats, read_chats
from .columns import find_label_column, find_text_columns, select
from .folders import corpus_files
from .records import Format, Table, format_of, open_table, table_in_memory
from .tokens import TokenFile, token_files_at

TextSource = str | os.PathLike[str] | Iterable[object]
"""A path, a list of strings or of pairs, or a `datasets.Dataset`."""
BUILT_IN = "builtin:pydoc"
"""Python's own help topics: real text that every machine has."""
_CHUNK_CHARACTERS = 1 << 14


@dataclass(frozen=True)
class Part:
    """Which rows or windows of a text are read. It keeps the text to learn from apart from that to score."""

    quarters: range = range(4)
    """A row's quarter comes from a hash of its content or of its query. Windows take turns."""
    without: frozenset[str] = frozenset()
    """The keys of rows or lines that are left out."""


class Text:
    """A text that can be read any number of times. `columns` names the columns of a table that hold it."""

    def __init__(
        self, source: TextSource, encoding: str | None = None, columns: Sequence[str] | None = None
    ) -> None:
        self.encoding = encoding
        if isinstance(columns, (str, int)):
            columns = [columns]
        self.columns = list(map(str, columns or ()))
        self.part = Part()
        self.files: list[Path] = []
        self.token_files: list[TokenFile] = []
        """If the text is PaddleNLP's preprocessed token ids, it has these and no items."""
        self.tables: dict[Path | None, Table] = {}
        """The table in each file that holds one. A table in memory has the key None."""
        if isinstance(source, (str, os.PathLike)):
            self.name = os.fspath(source)
            self._open_files()
        else:
            self.tables[None] = table = table_in_memory(source)
            self.name = table.name
        if self.columns and not self.tables:
            raise ASPError(f"text_columns is for tables, and {self.name} is not one.")

    @classmethod
    def of(cls, source: "TextSource | Text", encoding: str | None, columns: Sequence[str] | None) -> "Text":
        """Open `source`, unless it is open already, as when `compress` hands over a part of its text."""
        return source if isinstance(source, Text) else cls(source, encoding, columns)

    @property
    def has_only_records(self) -> bool:
        """Whether all of the text is in tables."""
        return len(self.tables) >= max(len(self.files), 1)

    def items(self, pairing: Pairing = Pairing.SINGLE) -> Iterator[Item]:
        """Read from the start. `pairing` helps to choose the columns, as in `find_text_columns`."""
        if self.name == BUILT_IN:
            from pydoc_data.topics import topics

            yield from map(Chunk, dict.fromkeys(topics[name] for name in sorted(topics)))
        for path in self.files or self.tables:
            if path in self.tables:
                yield from self._rows(self.tables[path], pairing)
            elif path:
                with open_text(path, self.encoding) as file:
                    yield from _chunks_of(file)

    def only(self, part: Part) -> "Text":
        """Return the same text, of which `Samples` reads only `part`."""
        other = copy.copy(self)
        other.part = part
        return other

    def chunks(self) -> Iterator[Chunk]:
        """Read it as a corpus, in which a document is a text file or a record."""
        for item in self.items():
            if isinstance(item, Chat):
                raise ASPError(f'{item.where} is a chat, and has no "text".')
            yield from chunks_in(item)

    def digest(self, pairing: Pairing = Pairing.SINGLE) -> str:
        """Return a value that changes when the text does, and not when its name or its format does."""
        digest = hashlib.sha256(digest_of_files(tokens.path for tokens in self.token_files).encode())
        for item in self.items(pairing):
            digest.update(content_of(item).encode() + b"\0")
        return digest.hexdigest()[:32]

    def _open_files(self) -> None:
        if self.name == BUILT_IN:
            return
        self.token_files = token_files_at(self.name)
        if self.token_files:
            return
        path = user_path(self.name)
        if not (self.name and os.path.exists(path)):
            message = f"No such file or folder: {self.name!r}"
            if self.name.startswith("builtin:"):
                message += f". The built-in text is {BUILT_IN}."
            raise ASPError(message)
        self.files = corpus_files(path, self.encoding) if path.is_dir() else [path]
        for file in self.files:
            if format_of(file, self.encoding) not in (Format.TEXT, None):
                self.tables[file] = open_table(file, self.encoding, self.columns)

    def _rows(self, table: Table, pairing: Pairing) -> Iterator[Item]:
        if not self.columns and holds_chats(table):
            try:
                yield from read_chats(table)
            except ASPError as error:
                raise ASPError(f"{error} If these are no chats, give --text_columns.") from None
            return
        label = None
        # Without a header, a query that repeats would be taken for a label.
        if table.has_headings or pairing is not Pairing.PAIR:
            label = find_label_column(table)
        for _, cells in select(table, self.columns or find_text_columns(table, label, pairing)):
            yield tuple(filter(str.strip, cells))


def content_of(item: Item) -> str:
    """Return an item's words in one form, whatever its spaces and its Unicode form."""
    if isinstance(item, Chat):
        item = item.texts
    text = item.text if isinstance(item, Chunk) else " ".join(item)
    return " ".join(unicodedata.normalize("NFC", text).split())


def chunks_in(item: Chunk | tuple[str, ...]) -> Iterable[Chunk]:
    """Return a row as the chunks of one document, or a chunk as it is."""
    if isinstance(item, Chunk):
        return [item]
    return _chunks_of(io.StringIO(" ".join(item)))


def _chunks_of(file: TextIO) -> Iterator[Chunk]:
    """Cut one document into chunks that are small enough to tokenize at once."""
    pending = ""
    has_text = False
    while more := file.read(_CHUNK_CHARACTERS):
        has_text |= not more.isspace()
        # A document of blank space alone gives nothing, so no more than one chunk of that is kept.
        if not has_text:
            pending = ""
        pending += more
        if len(pending) > _CHUNK_CHARACTERS:
            cut = _boundary(pending)
            yield Chunk(pending[:cut], False)
            pending = pending[cut:]
    if has_text:
        yield Chunk(pending)


def _boundary(text: str) -> int:
    """Find a place to cut where tokenizers would cut anyway, best before a space between two words."""
    start = len(text) - _CHUNK_CHARACTERS // 2
    # The greedy `.*` finds the last such space.
    found = re.compile(r".*\S(?= \S)", re.DOTALL).match(text, start - 1)
    if found:
        return found.end()
    return text.rfind("\n", start) + 1 or len(text)
