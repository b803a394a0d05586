"""Matching a label, as a user's file spells it, to one of a model's classes."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ..errors import ASPError, first_few

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig

# The kinds of label, as a config's `problem_type` names them. A tagger's config has none.
SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
TAGGING = "token_classification"
TAG_HEADINGS = ("nertags", "tags", "ner")

LabelKey = Decimal | str
# Narrower than what Python takes for a number, because `1_12` and `2e1` are codes.
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]\d\d?)?")


class LabelledRow(NamedTuple):
    """A row of a user's table."""

    texts: tuple[str, ...]
    label: str
    place: str
    """Such as `Line 2 of train.csv`."""


class RowError(ASPError):
    """A fault in one row, whose message goes on from the row's place."""


@contextmanager
def naming_row(place: str) -> Iterator[None]:
    """Put a row's place in front of the message of a `RowError`."""
    try:
        yield
    except RowError as error:
        raise ASPError(f"{place} {error}") from None


@lru_cache(maxsize=4096)
def label_key(label: str) -> LabelKey:
    """Return a key by which `1` and `1.0` are one label, as are `Café ` and `café` in any Unicode form."""
    text = "".join(char for char in label if unicodedata.category(char) != "Cf")
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    text = " ".join(text.replace("\N{MINUS SIGN}", "-").split())
    # A float would round two long ids to one.
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def number_in(label: str) -> float:
    """Return a label as a score. A comma is a decimal one, unless it may separate thousands."""
    with suppress(ValueError):
        number = float(label_key(re.sub(r"(?<=^0),|,(?!\d{3}$)(?=\d+$)", ".", label)))
        if math.isfinite(number):
            return number
    raise RowError(f"has the label {label[:80]!r}, which is not a number such as 0.5.")


def items_in(label: str, separators: str = r"[,;|、]|(?<=\d) (?=\d)") -> list[str]:
    """Split a list, which is JSON, or as Python prints it, or has one of `separators` between its items."""
    with suppress(ValueError):
        items = json.loads(label)
        if isinstance(items, list):
            return list(map(str, items))
    items = [part.strip(" '\"") for part in re.split(separators, label.strip("[]"))]
    return list(filter(None, items))


def tags_in(label: str, text: str) -> list[str]:
    """Split a list that has a tag for each word of `text`."""
    tags = items_in(label, r"[,\s]")
    if len(tags) != len(text.split()):
        raise RowError(f"has {len(text.split())} words, but {len(tags)} tags.")
    return tags


class Classes:
    """The names of a model's outputs, in their order."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.ids_by_key = {label_key(name): index for index, name in enumerate(names)}
        # Two names may have one key, as `a` and `A` do. So the exact spelling counts first.
        self._ids_by_spelling = {name: index for index, name in enumerate(names)}
        self._ids_by_number: dict[LabelKey, int] = {}

    @classmethod
    def of_config(cls, config: PretrainedConfig) -> Classes:
        """Return a trained model's classes. A label may also be an id, unless the names are numbers."""
        names = {int(index): str(name) for index, name in config.id2label.items()}
        ids = range(config.num_labels)
        classes = cls([names.get(index, f"LABEL_{index}") for index in ids])
        if all(isinstance(key, str) for key in classes.ids_by_key):
            classes._ids_by_number = {Decimal(index): index for index in ids}
        return classes

    def id_of(self, label: str) -> int:
        """Return the id of the class that a label names."""
        key = label_key(label)
        index = self._ids_by_spelling.get(label, self.ids_by_key.get(key, self._ids_by_number.get(key)))
        if index is None:
            remedy = ", or their ids from 0" if self._ids_by_number else ""
            raise RowError(
                f"has the label {label[:80]!r}, and the model has {first_few(self.names, 10)}. "
                f"Use those names{remedy}."
            )
        return index

    def ids_of(self, label: str) -> set[int]:
        """Return the ids of the classes that a label lists."""
        # The name of one class may hold a separator.
        if label_key(label) in self.ids_by_key:
            return {self.id_of(label)}
        return set(map(self.id_of, items_in(label)))
