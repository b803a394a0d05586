"""Wrapping upstream's functions, loudly if one has gone."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. On an instance, other instances are untouched."""
    original = getattr(owner, name, None)
    if not callable(original):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(f"{label}.{name} is gone: paddlenlp_asp needs Paddle 3.3 and PaddleNLP 3.0.0b4.")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def run_before(owner: Any, name: str, action: Callable[[], None]) -> None:
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    wrap(owner, name, around)


def calling_frames() -> Iterator[FrameType]:
    """The call stack, innermost first: the only way to objects that upstream hands to no hook."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
