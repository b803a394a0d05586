"""What makes a function a workflow: its decorator, and the result or the error that it ends with."""

import functools
import json
import shlex
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, ParamSpec

from ..errors import ASPError, printable, tell_once, warn_once
from .options import parse_option

_Parameters = ParamSpec("_Parameters")
_is_inside_workflow = ContextVar("is_inside_workflow", default=False)


class Result(SimpleNamespace):
    """What a workflow found. It prints as its command does, and has the keys of `--json` as attributes."""

    # A slot keeps the text out of `vars(result)`.
    __slots__ = ("_text",)

    def __init__(self, text: str = "", as_json: bool = False, /, **values: object) -> None:
        super().__init__(**values)
        self._text = json.dumps(values) if as_json else text

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self._text,), vars(self)


class FailedRun(ASPError):
    """The input was good, but the result is not."""

    exit_status = 1


def workflow(function: Callable[_Parameters, Result]) -> Callable[_Parameters, Result]:
    """Check a function's keywords against their annotations, and send all that it prints to stderr.

    Standard output is left for the result. The libraries' warnings are not shown.
    """

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Result:
        for name, value in options.items():
            options[name] = parse_option(name, value, function.__annotations__.get(name))
        # Each call by the user starts afresh. A workflow that another one calls repeats no message.
        if not _is_inside_workflow.get():
            warn_once.cache_clear()
            tell_once.cache_clear()
        token = _is_inside_workflow.set(True)
        try:
            with warnings.catch_warnings(), redirect_stdout(sys.stderr):
                warnings.simplefilter("ignore")
                return function(*args, **options)
        except (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            if error.filename:
                raise ASPError(f"Cannot use {error.filename}: {error.strerror}.") from error
            raise ASPError(str(error)) from error
        finally:
            _is_inside_workflow.reset(token)

    return run


def command_line(*words: object) -> str:
    """Return a command of this program that is safe to paste into a shell."""
    return printable(shlex.join(["paddlenlp-asp", *map(str, words)]))
