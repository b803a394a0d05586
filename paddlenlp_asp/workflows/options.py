"""The types and the checks of the options that several workflows take. None of them needs Paddle."""

from collections.abc import Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import numpy as np

from ..config import ASPConfig
from ..data.text import Text, TextSource
from ..errors import ASPError, parse_choice, parse_count, parse_number
from ..files import Json, user_path
from ..models.source import Name

Words = str | Sequence[str]
Dtype = Literal["float32", "float16", "bfloat16"]
Target = Literal["cpu", "tensorrt"]


def types_in(annotation: object) -> tuple[object, ...]:
    """Return the members of a union, or any other type alone."""
    if get_origin(annotation) in (Union, UnionType):
        return get_args(annotation)
    return (annotation,)


def parse_option(name: str, value: object, annotation: object) -> object:
    """Check a choice, a number or a list of numbers against its annotation. Any other value passes."""
    kind, *other_kinds = types_in(annotation)
    if value is None and NoneType in other_kinds:
        return None
    if get_origin(kind) is Literal:
        return parse_choice(get_args(kind), name, value)
    if kind == Sequence[int]:
        return [parse_count(name, item) for item in np.array(value, object).flat]
    if kind is int:
        return parse_count(name, value)
    if kind is float:
        return parse_number(name, value)
    return value


def explicit_settings(**settings: object) -> Json:
    """Check the sparsity settings that are not None, and return them. The model's own fill in the others."""
    settings = {name: value for name, value in settings.items() if value is not None}
    ASPConfig.parse(**settings)
    return settings


def optional_text(source: TextSource | None, encoding: str | None, columns: Words | None) -> Text | None:
    """Open the text of an option, or return None if the option was left out."""
    if source is None:
        return None
    return Text(source, encoding, columns)


def check_label_column(column: str | None, eval_file: TextSource | None) -> None:
    """Raise if a column of labels is named, but no file with labels."""
    if column and eval_file is None:
        raise ASPError("--label_column is for --eval_file. The labels of --text_file are never read.")


def picture_path(name: Name | None) -> Path | None:
    """Return the file that `--plot` names, if any, after checking its format."""
    if not name:
        return None
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ASPError(f"--plot takes a .png, .svg or .pdf file, not {name!r}.")
    return user_path(name)
