"""Objects that upstream hands to no hook, found on the call stack. No other module inspects it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from traceback import walk_stack

from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer_callback import CallbackHandler

from .patching import run_after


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


def notice_add_callback(cls: type, notice: Callable[[Trainer], None]) -> None:
    """Call `notice` with each Trainer whose `add_callback` is given `cls`. Call it when a `cls` is built.

    No event tells an added callback of its Trainer before `train()` has loaded a checkpoint.
    """
    _watch_add_callback(cls, notice)
    # Given the class and not an instance, it is building the callback right now.
    for trainer in calling_objects(Trainer.add_callback):
        notice(trainer)


@functools.cache
def _watch_add_callback(cls: type, notice: Callable[[Trainer], None]) -> None:
    def notice_trainer(handler: CallbackHandler, callback: object) -> None:
        if isinstance(callback, cls):
            for trainer in calling_objects(Trainer.add_callback):
                notice(trainer)

    run_after(CallbackHandler, "add_callback", notice_trainer)
