"""The forms that a text has on its way from a file to a model. It needs no Paddle."""

from dataclasses import dataclass
from enum import Enum, auto

from .files import Json


@dataclass(frozen=True)
class Chat:
    """A conversation, as a chat template takes it."""

    messages: list[Json]
    where: str
    """Its place in its file, for errors."""
    tools: object = None
    is_pair: bool = False
    """Whether it is one question and its answer, given without roles. Those need no template."""

    @property
    def texts(self) -> tuple[str, ...]:
        """The content of each message."""
        return tuple(message["content"] or "" for message in self.messages)


@dataclass(frozen=True)
class Chunk:
    """A piece of running text."""

    text: str
    ends_document: bool = True


Item = Chunk | Chat | tuple[str, ...]
"""A tuple is a table's row: one text or a pair."""


class Pairing(Enum):
    """Whether a model takes one text or a pair, which helps to choose a table's columns."""

    SINGLE = auto()
    """A column `text` stands alone, even beside a query."""
    EITHER = auto()
    """The headings and the cells decide."""
    PAIR = auto()
    """Any two columns of text are a pair."""
