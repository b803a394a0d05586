"""Tools for patching upstream's code. Each fails loudly if its target has gone."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def patch(owner: Any, name: str, value: Any) -> None:
    """Put `value` in the place of `owner.name`."""
    _existing(owner, name)
    setattr(owner, name, value)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`. On an instance, other instances are untouched."""
    original = _existing(owner, name)
    is_classmethod = isinstance(owner, type) and isinstance(inspect.getattr_static(owner, name), classmethod)
    original = original.__func__ if is_classmethod else original

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapper) if is_classmethod else wrapper)


def run_before(owner: Any, name: str, action: Callable[[], None]) -> None:
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    wrap(owner, name, around)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Put `value` in the place of `owner.name` for the length of a `with` block."""
    original = _existing(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Overlay:
    """A view of `base` with some attributes changed, for one module while all others see the original."""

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


def add_mixin(instance: Any, mixin: type) -> None:
    """Change the class of `instance` alone, so that the methods of `mixin` come first."""
    cls: Any = type(instance)
    methods = [name for name in vars(mixin) if not name.startswith("__")]
    if not issubclass(cls, mixin):
        # A function that the user has set on the instance would hide the mixin's, so it moves to a class.
        own = [name for name in methods if name in vars(instance) and inspect.isfunction(vars(mixin)[name])]
        moved = {name: staticmethod(vars(instance).pop(name)) for name in own}
        cls = type(cls.__name__, (cls,), moved) if moved else cls
    if any(inspect.getattr_static(cls, name, mixin) is not vars(mixin)[name] for name in methods):
        instance.__class__ = _with_mixin_first(cls, mixin)


@functools.cache
def _with_mixin_first(cls: type, mixin: type) -> type:
    # Plain inheritance cannot put the mixin ahead of a class that inherits it already.
    def mro(new: type) -> list[type]:
        return [new, mixin, *(base for base in cls.__mro__ if base is not mixin)]

    metaclass = type("MixinFirst", (type(cls),), {"mro": mro})
    return metaclass(cls.__name__, (cls,), {"__module__": cls.__module__})


def overrides_attribute(method: Callable[..., Any]) -> Any:
    """Make a method override a function that the base class stores on the instance, and receive it."""
    name = method.__name__
    return property(
        lambda self: functools.partial(method, self, vars(self)[name]),
        lambda self, function: vars(self).update({name: function}),
    )
