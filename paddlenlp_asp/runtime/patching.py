"""Tools for patching upstream's code. Each fails loudly if its target has gone.

| To                                    | For good                                | In a `with` block |
|---------------------------------------|-----------------------------------------|-------------------|
| Replace an attribute                  | `patch`                                 | `replaced`        |
| Change a call's arguments or result   | `wrap`                                  | `wrapped`         |
| Add to a call, and leave it as it is  | `run_before`, `run_after`, `run_inside` |                   |
| Override the methods of one object    | `add_mixin`                             |                   |

The owner of an attribute is a module, a class or an instance. On an instance, other instances are untouched.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddle import nn


def patch(owner: object, name: str, value: object) -> None:
    """Put `value` in the place of `owner.name`."""
    _existing(owner, name)
    setattr(owner, name, value)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Put `value` in the place of `owner.name` for the length of a `with` block."""
    original = _existing(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def wrap(owner: object, name: str, around: Callable[..., object]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`."""
    setattr(owner, name, _wrapper(_existing(owner, name), around))


def wrapped(owner: object, name: str, around: Callable[..., object]) -> AbstractContextManager[None]:
    """Do as `wrap` for the length of a `with` block."""
    return replaced(owner, name, _wrapper(_existing(owner, name), around))


def run_before(owner: object, name: str, action: Callable[..., None]) -> None:
    """Call `action` before each call of `owner.name`, with the same arguments."""

    def around(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    wrap(owner, name, around)


def run_after(owner: object, name: str, action: Callable[..., None]) -> None:
    """Call `action` after each call of `owner.name` that returns, with the same arguments."""

    def around(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    wrap(owner, name, around)


def run_inside(owner: object, name: str, context: Callable[..., AbstractContextManager[object]]) -> None:
    """Run each call of `owner.name` inside `context(...)`, which gets the same arguments."""

    def around(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with context(*args, **kwargs):
            return original(*args, **kwargs)

    wrap(owner, name, around)


class Overlay:
    """A view of `base` with some attributes changed, for one module while all others see the original."""

    def __init__(self, base: object, **changed: object) -> None:
        for name in changed:
            _existing(base, name)
        vars(self).update(changed, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._base, name, value)


def layers_in(model: "nn.Layer", kind: type | tuple[type, ...]) -> list["nn.Layer"]:
    """Return the layers of `model` that are of this class. `model` itself may be one."""
    return [layer for layer in model.sublayers(include_self=True) if isinstance(layer, kind)]


def _existing(owner: object, name: str) -> Any:
    """Return `owner.name`. That of a class is returned as it is stored, so a classmethod stays one."""
    if not hasattr(owner, name):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(f"{label}.{name} is gone: paddlenlp_asp needs Paddle 3.3 and PaddleNLP 3.0.0b4.")
    if isinstance(owner, type):
        return inspect.getattr_static(owner, name)
    return getattr(owner, name)


def _wrapper(original: Callable[..., object], around: Callable[..., object]) -> Any:
    """Return a function of the same kind as `original`, which calls `around(original, ...)`."""
    if isinstance(original, (classmethod, staticmethod)):
        return type(original)(_wrapper(original.__func__, around))

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs)

    return wrapper


def add_mixin(instance: object, mixin: type) -> None:
    """Change the class of `instance` alone, so that the methods of `mixin` come first.

    This is how `ASPCallback` works. A callback's events do not reach a Trainer's loss, saves or resume, so it
    gives the live Trainer a new class, in which `ASPTrainerMixin` overrides those methods. The mixin's
    `super()` calls then lead to the Trainer's former class.
    """
    cls: type = type(instance)
    methods = [name for name in vars(mixin) if not name.startswith("__")]
    if not issubclass(cls, mixin):
        # A function that the user has set on the instance would hide the mixin's, so it moves to a class.
        moved = {}
        for name in methods:
            if name in vars(instance) and inspect.isfunction(vars(mixin)[name]):
                moved[name] = staticmethod(vars(instance).pop(name))
        if moved:
            cls = type(cls.__name__, (cls,), moved)
    # A class that inherits the mixin, and overrides none of its methods, can stay.
    if any(inspect.getattr_static(cls, name, mixin) is not vars(mixin)[name] for name in methods):
        instance.__class__ = _with_mixin_first(cls, mixin)


@functools.cache
def _with_mixin_first(cls: type, mixin: type) -> type:
    """Return a subclass of `cls`, of the same name, that looks for each method in `mixin` first.

    `class New(mixin, cls)` would do for most classes. But a user's subclass of `ASPTrainer` inherits the
    mixin already, and Python refuses to put a class ahead of its own subclass. The mixin must still come
    first, or an override that never calls `super()` would skip it:

        as inherited:  MyTrainer, ASPTrainer, ASPTrainerMixin, Trainer
        as needed:     ASPTrainerMixin, MyTrainer, ASPTrainer, Trainer

    Python gets that order from the `mro` method of a class's metaclass, and `super()` follows it. So the new
    class gets a metaclass of its own, whose `mro` moves the mixin to the front. The mixin comes only once, so
    none of its methods runs twice.
    """

    def mro(new: type) -> list[type]:
        return [new, mixin, *(base for base in cls.__mro__ if base is not mixin)]

    metaclass = type("MixinFirst", (type(cls),), {"mro": mro})
    return metaclass(cls.__name__, (cls,), {"__module__": cls.__module__})
