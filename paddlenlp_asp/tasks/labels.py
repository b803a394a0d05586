"""From the label in a user's file to one of the model's classes."""

import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

from ..errors import ASPError, first_few

Key = float | str


class RowError(ASPError):
    """Its message goes on from the row's place in its file, which the reader puts in front."""


def label_key(text: str) -> Key:
    """Return a key by which `1` and `1.0` are one label, as are `Café ` and `café` in any Unicode form."""
    text = "".join(char for char in text if unicodedata.category(char) != "Cf")
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return " ".join(text.split())


class Classes:
    """A model's classes. A label is a class's name, or its id unless the names are numbers themselves."""

    def __init__(self, config: Any) -> None:
        by_id = {int(index): str(name) for index, name in config.id2label.items()}
        self.names = [by_id.get(index, f"LABEL_{index}") for index in range(config.num_labels)]
        self.ids = {label_key(name): index for index, name in enumerate(self.names)}
        if not any(isinstance(key, float) for key in self.ids):
            self.ids |= {float(index): index for index in range(len(self.names))}

    def id_of(self, label: str) -> int:
        if (key := label_key(label)) not in self.ids:
            raise RowError(
                f"has the label {label[:80]!r}, and the model has {first_few(self.names, 10)}. "
                "Use those names, or their ids from 0."
            )
        return self.ids[key]


def number_in(label: str) -> float:
    if isinstance(key := label_key(label), str):
        raise RowError(f"has the label {label[:80]!r}, which is not a number.")
    return key


def items_in(label: str, separators: str = r"[,;|、]|(?<=\d) (?=\d)") -> list[str]:
    """Split a list, which is JSON, or as Python prints it, or has one of `separators` between its items."""
    with suppress(ValueError):
        if isinstance(items := json.loads(label), list):
            return list(map(str, items))
    return [item for part in re.split(separators, label.strip("[]")) if (item := part.strip(" '\""))]
