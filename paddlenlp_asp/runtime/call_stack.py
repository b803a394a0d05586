"""Objects that upstream hands to no hook, found on the call stack. No other module inspects it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack

from paddlenlp.trainer import Trainer, TrainingArguments


def calling_objects(method: Callable[..., object] | None = None) -> Iterator[object]:
    """Yield the `self` of each running method, innermost first, or only of the calls of `method`."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if method is None or frame.f_code is method.__code__:
            yield frame.f_locals.get("self")


def calling_trainer(args: TrainingArguments) -> Trainer:
    """Return the Trainer that is calling a callback with `args`."""
    for caller in calling_objects():
        if isinstance(caller, Trainer) and getattr(caller, "args", None) is args:
            return caller
    raise RuntimeError("ASPCallback was called by something other than a PaddleNLP Trainer.")


def callers_variable(name: str, default: object) -> object:
    """Return a local variable of the function that has called this one's caller."""
    return sys._getframe(2).f_locals.get(name, default)
