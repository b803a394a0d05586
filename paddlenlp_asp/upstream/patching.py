"""Wrapping upstream's functions, loudly if one has gone."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


def supply(owner: Any, name: str, value: Any) -> None:
    """Put `value` in the place of `owner.name`."""
    _existing(owner, name)
    setattr(owner, name, value)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. On an instance, other instances are untouched."""
    original = _existing(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def run_before(owner: Any, name: str, action: Callable[[], None]) -> None:
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    wrap(owner, name, around)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """`supply`, for the length of a `with` block."""
    original = _existing(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Overlay:
    """`base` with some attributes changed, to hand to one module while all others see the real thing."""

    def __init__(self, base: Any, **changed: Any) -> None:
        for name in changed:
            _existing(base, name)
        vars(self).update(changed, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._base, name, value)


def _existing(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(f"{label}.{name} is gone: paddlenlp_asp needs Paddle 3.3 and PaddleNLP 3.0.0b4.")
    return getattr(owner, name)


def calling_frames() -> Iterator[FrameType]:
    """The call stack, innermost first: the only way to objects that upstream hands to no hook."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
